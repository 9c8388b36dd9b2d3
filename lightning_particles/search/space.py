"""A search as it applies to one group of particles."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_particles.replica.items import split
from lightning_particles.search.architectures import sliced_hypercube
from lightning_particles.search.bindings import Binding
from lightning_particles.search.distributions import Distribution
from lightning_particles.search.history import signature
from lightning_particles.search.values import SearchedValues, Setting


class SearchSpace:
    """The names that evolve have a position from 0 to 1 in each particle.

    Args:
        fixed: The group's values of the names that set the architecture.
        assigned: The attributes that were set for those, which no constructor brings back.

    Attributes:
        ranges: All the searched names.
        search: The names that evolve.
        paths: For those of them that training reads from the module, where it does.
    """

    def __init__(
        self,
        search: Mapping[str, Distribution],
        bindings: Mapping[str, Binding],
        fixed: Mapping[str, Any],
        assigned: Mapping[str, Any],
    ) -> None:
        self.names = list(search)
        self.bindings = bindings
        self.fixed = dict(fixed)
        self._assigned = assigned
        self.ranges = search
        self.search = {name: each for name, each in search.items() if name not in fixed}
        self.paths = {
            name: bindings[name].paths for name in self.search if bindings[name].paths and not bindings[name].settings
        }
        self._bases = {name: bindings[name].base for name in self.search if bindings[name].settings}
        # The attributes, and the containers, in which particles differ.
        self.holders = {split(path)[0] for name in self.search for path in bindings[name].paths}

    @property
    def settings(self) -> dict[str, str]:
        """The name that sets each setting of the optimizer. A second one is under `lr#2`, and so on."""
        found: dict[str, str] = {}
        for name in self._bases:
            for key in dict.fromkeys(each.key for each in self.bindings[name].settings):
                count = sum(each.partition("#")[0] == key for each in found)
                found[f"{key}#{count + 1}" if count else key] = name
        return found

    @cached_property
    def signature(self) -> str:
        """Positions mean the same only where this is the same."""
        return signature(self.search)

    def at_base(self) -> dict[str, Any]:
        """The attributes with which the optimizers must be built."""
        return {path: base for name, base in self._bases.items() for path in self.bindings[name].paths}

    def starts(self, islands: Sequence[int], key: int) -> Tensor:
        return sliced_hypercube(list(self.search), islands, key)

    def clamp(self, positions: Tensor) -> Tensor:
        floors = [self.bindings[name].floor for name in self.search]
        positions.clamp_(0, 1)
        if any(floors):
            positions.clamp_(min=positions.new_tensor(floors))
        return positions

    def write(self, positions: Tensor, name: str, values: Sequence[float]) -> None:
        """Give each row the position of its value. A name with a few fixed choices keeps what it has."""
        found = [self.search[name].position_of(value) for value in values]
        if None not in found:
            positions[:, list(self.search).index(name)] = positions.new_tensor(found)

    def values_at(self, positions: Tensor) -> SearchedValues:
        return self.values_for(self.columns(positions))

    def values_for(self, columns: Mapping[str, list[Any]]) -> SearchedValues:
        searched = SearchedValues()
        for name, values in columns.items():
            binding = self.bindings[name]
            target = searched.attributes if name in self.paths else searched.reported
            target.update(dict.fromkeys(binding.paths, values))
            for setting in binding.settings:
                searched.settings[setting] = self._combined(searched, setting, values, binding.base)
        return searched

    def values(self, position: Tensor | None) -> dict[str, Any]:
        """One particle's values of all names."""
        values = dict(self.fixed)
        if position is not None and self.search:
            values |= {name: column[0] for name, column in self.columns(position[None]).items()}
        return {name: values[name] for name in self.names}

    def attributes(self, position: Tensor | None) -> dict[str, Any]:
        """What a copy of that particle for the user has, beside what training changed."""
        values = self.values(position)
        return dict(self._assigned) | {path: values[name] for name in self.search for path in self.bindings[name].paths}

    @staticmethod
    def _combined(searched: SearchedValues, setting: Setting, values: list[float], base: Any) -> list[float]:
        if setting.key != "lr":
            return values
        earlier = searched.settings.get(setting, [1.0] * len(values))
        return [factor * value / base for factor, value in zip(earlier, values, strict=True)]

    def columns(self, positions: Tensor) -> dict[str, list[Any]]:
        columns = self.clamp(torch.nan_to_num(positions, 0.5)).mT.tolist()
        return {name: list(map(each.at, at)) for (name, each), at in zip(self.search.items(), columns, strict=True)}
