"""A search as it applies to one group of particles."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_particles.replica.items import split
from lightning_particles.search.architectures import sliced_hypercube
from lightning_particles.search.bindings import Effect
from lightning_particles.search.distributions import Distribution
from lightning_particles.search.history import signature
from lightning_particles.search.values import Setting, Tuning


class SearchSpace:
    """The names that evolve have a position from 0 to 1 in each particle.

    Args:
        fixed: The group's values of the names that shape the model.
        assigned: The attributes that were set for those, which no constructor brings back.

    Attributes:
        search: The names that evolve.
        paths: For those of them that training reads from the module, where it does.
    """

    def __init__(
        self,
        search: Mapping[str, Distribution],
        effects: Mapping[str, Effect],
        fixed: Mapping[str, Any],
        assigned: Mapping[str, Any],
    ) -> None:
        self.names, self.effects, self.fixed, self._assigned = list(search), effects, dict(fixed), assigned
        self.ranges = search
        self.search = {name: each for name, each in search.items() if name not in fixed}
        self.paths = {name: effects[name].paths for name in self.search if not effects[name].settings}
        self.paths = {name: paths for name, paths in self.paths.items() if paths}
        self._bases = {name: effects[name].base for name in self.search if effects[name].settings}
        # The attributes, and the containers, in which particles differ.
        self.holders = {split(path)[0] for name in self.search for path in effects[name].paths}

    @property
    def settings(self) -> dict[str, str]:
        """The name that sets each setting of the optimizer. A second one is under `lr#2`, and so on."""
        found: dict[str, str] = {}
        for name in self._bases:
            for key in dict.fromkeys(each.key for each in self.effects[name].settings):
                count = sum(each.partition("#")[0] == key for each in found)
                found[f"{key}#{count + 1}" if count else key] = name
        return found

    @cached_property
    def signature(self) -> str:
        """Positions mean the same only where this is the same."""
        return signature(self.search)

    def at_base(self) -> dict[str, Any]:
        """The attributes with which the optimizers must be built."""
        return {path: base for name, base in self._bases.items() for path in self.effects[name].paths}

    def starts(self, islands: Sequence[int], key: int) -> Tensor:
        return sliced_hypercube(list(self.search), islands, key)

    def clamp(self, positions: Tensor) -> Tensor:
        floors = [self.effects[name].floor for name in self.search]
        positions.clamp_(0, 1)
        return positions.clamp_(min=positions.new_tensor(floors)) if any(floors) else positions

    def tuning(self, positions: Tensor) -> Tuning:
        return self.tuning_for(self.columns(positions))

    def tuning_for(self, columns: Mapping[str, list[Any]]) -> Tuning:
        tuning = Tuning()
        for name, values in columns.items():
            effect = self.effects[name]
            (tuning.attributes if name in self.paths else tuning.reported).update(dict.fromkeys(effect.paths, values))
            for setting in effect.settings:
                tuning.settings[setting] = self._combined(tuning, setting, values, effect.base)
        return tuning

    def values(self, position: Tensor | None) -> dict[str, Any]:
        """One particle's values of all names."""
        own = (
            {}
            if position is None or not self.search
            else {name: each[0] for name, each in self.columns(position[None]).items()}
        )
        return {name: (self.fixed | own)[name] for name in self.names}

    def attributes(self, position: Tensor | None) -> dict[str, Any]:
        """What a copy of that particle for the user has, beside what training changed."""
        values = self.values(position)
        return dict(self._assigned) | {path: values[name] for name in self.search for path in self.effects[name].paths}

    @staticmethod
    def _combined(tuning: Tuning, setting: Setting, values: list[float], base: Any) -> list[float]:
        if setting.key != "lr":
            return values
        earlier = tuning.settings.get(setting, [1.0] * len(values))
        return [factor * value / base for factor, value in zip(earlier, values, strict=True)]

    def columns(self, positions: Tensor) -> dict[str, list[Any]]:
        columns = self.clamp(torch.nan_to_num(positions, 0.5)).mT.tolist()
        return {name: list(map(each.at, at)) for (name, each), at in zip(self.search.items(), columns, strict=True)}
