"""Searched values, in the form in which the steps apply them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_particles.replica.items import split, with_item

ParamGroup = dict[str, Any]
# The settings of a group that scale with its rate.
RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_NAMES_A_RATE = re.compile(r"(?<![a-z])(lr|learning.?rate)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    """A setting of the optimizer, such as `eps` or `betas[0]`.

    Attributes:
        groups: The parameter groups that it reaches, each as the places of its optimizer and of itself. None is all
            that use it, except those that are `spared`.
        reaches_new_groups: Whether it also reaches the groups that a hook adds, which are in neither set.
    """

    key: str
    groups: frozenset[tuple[int, int]] | None = None
    spared: frozenset[tuple[int, int]] = frozenset()
    reaches_new_groups: bool = False

    def reached(self, optimizers: Sequence[Optimizer]) -> Iterator[ParamGroup]:
        key = split(self.key)[0]
        for position, optimizer in enumerate(optimizers):
            # A group that opts out with 0, as biases do for decay, stays out.
            opting = key != "lr" and any(group.get(key) for group in optimizer.param_groups)
            for place, group in enumerate(optimizer.param_groups):
                is_named = self.groups is not None and (position, place) in self.groups
                uses_it = key in group and (not opting or group[key]) and (position, place) not in self.spared
                if is_named or (uses_it and (self.groups is None or self.reaches_new_groups)):
                    yield group


@dataclass(frozen=True)
class SearchedValues:
    """Each list has one value for each particle.

    Attributes:
        settings: Those of the optimizer. For `lr` they multiply the scheduled rate, so a scheduler keeps its shape.
        attributes: Attributes of the module, by path.
        reported: Attributes that only a copy for the user gets. Code that sets the rate from one, as a warm-up does,
            would otherwise apply the searched value twice.
        buffers: Buffers of the module, by name.
    """

    settings: dict[Setting, list[float]] = field(default_factory=dict)
    attributes: dict[str, list[Any]] = field(default_factory=dict)
    reported: dict[str, list[Any]] = field(default_factory=dict)
    buffers: dict[str, list[Tensor]] = field(default_factory=dict)

    def of(self, rows: slice | Sequence[int]) -> "SearchedValues":
        def taken(table: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
            return {
                key: values[rows] if isinstance(rows, slice) else [values[row] for row in rows]
                for key, values in table.items()
            }

        return SearchedValues(taken(self.settings), taken(self.attributes), taken(self.reported), taken(self.buffers))

    def with_settings(self, settings: dict[Setting, list[float]]) -> "SearchedValues":
        return replace(self, settings=self.settings | settings)

    def in_module(self, row: int) -> dict[str, Any]:
        """The attributes and buffers with which one particle trains."""
        return self.attributes_of(row) | {name: values[row] for name, values in self.buffers.items()}

    def attributes_of(self, row: int) -> dict[str, Any]:
        return {path: values[row] for path, values in self.attributes.items()}

    def reported_of(self, row: int) -> dict[str, Any]:
        return {path: values[row] for path, values in self.reported.items()}

    def columns(self, optimizers: Sequence[Optimizer], group: ParamGroup) -> dict[str, list[float]]:
        """What is searched in one group of these optimizers."""
        found: dict[str, list[float]] = {}
        for setting, values in self.settings.items():
            if any(each is group for each in setting.reached(optimizers)):
                factors = found.get("lr") if setting.key == "lr" else None
                if factors:  # several names scale this group's rate
                    found[setting.key] = [factor * value for factor, value in zip(factors, values, strict=True)]
                else:
                    found[setting.key] = values
        return found

    def used(self, optimizers: Sequence[Optimizer], group: ParamGroup, row: int) -> ParamGroup:
        """The searched settings with which one particle steps this group."""
        changes: ParamGroup = {}
        for path, values in self.columns(optimizers, group).items():
            key, items = split(path)
            value = group[key] * values[row] if key == "lr" else values[row]
            changes[key] = with_item(changes.get(key, group[key]), items, value)
        return changes

    def logged_rates(self, optimizers: Sequence[Optimizer], name: str, value: Any) -> list[float] | None:
        """If the model logs the rate that it finds in its optimizer or its attributes: each particle's real one."""
        if self.settings and type(value) is float and _NAMES_A_RATE.search(name):
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                if any(value == group.get(key) for key in RATES):
                    return [value * factor for factor in self.columns(optimizers, group).get("lr", ())] or None
        return None

    @contextmanager
    def applied(
        self, optimizers: Sequence[Optimizer], row: int, stepping: Optimizer | None = None
    ) -> Iterator[Callable[[], None]]:
        """Yield a function that puts one particle's values into its optimizers until the block ends."""
        earlier: list[tuple[ParamGroup, ParamGroup]] = []

        def apply() -> None:
            if earlier or not self.settings:  # they are applied already, or there are none
                return
            groups = [group for each in optimizers for group in each.param_groups]
            updates = [self.used(optimizers, group, row) for group in groups]
            for group, changes in zip(groups, updates, strict=True):
                earlier.append((group, {key: group[key] for key in changes}))
                group.update(changes)

        if isinstance(stepping, LBFGS):  # it reads its settings before it calls the closure
            apply()
        try:
            yield apply
        finally:
            for group, values in earlier:
                group.update(values)
