"""Searched values, in the form in which the steps apply them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.optim import LBFGS, Optimizer


@dataclass(frozen=True)
class Tuning:
    """Each list has one value for each particle.

    Attributes:
        rate_factors: What multiplies the scheduled learning rate, which leaves any scheduler in charge of its shape.
        settings: Other settings of the optimizer, such as the weight decay.
        attributes: Attributes of the module, by dotted path.
    """

    rate_factors: list[float] | None = None
    settings: dict[str, list[float]] = field(default_factory=dict)
    attributes: dict[str, list[float]] = field(default_factory=dict)

    def of(self, rows: slice) -> "Tuning":
        settings, tuned = (
            {key: values[rows] for key, values in each.items()} for each in (self.settings, self.attributes)
        )
        return Tuning(self.rate_factors and self.rate_factors[rows], settings, tuned)

    def attributes_of(self, row: int) -> dict[str, float]:
        return {path: values[row] for path, values in self.attributes.items()}

    @contextmanager
    def applied(self, optimizer: Optimizer, row: int) -> Iterator[Callable[[], None]]:
        """Yield a function that puts one particle's values into its optimizer until the block ends."""
        earlier: list[tuple[dict[str, Any], str, Any]] = []

        def apply() -> None:
            if earlier:
                return
            groups = optimizer.param_groups
            changes = [(each, key, values[row]) for key, values in self.settings.items() for each in users(groups, key)]
            if self.rate_factors:
                changes += [(each, "lr", each["lr"] * self.rate_factors[row]) for each in groups if "lr" in each]
            for group, key, value in changes:
                earlier.append((group, key, group[key]))
                group[key] = value

        if isinstance(optimizer, LBFGS):  # it reads its settings before it calls the closure
            apply()
        try:
            yield apply
        finally:
            for group, key, value in earlier:
                group[key] = value


def users(groups: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """The groups that a searched setting reaches. One that opts out with 0, as biases do for decay, stays out."""
    return [group for group in groups if group.get(key)] or [group for group in groups if key in group]
