"""A search as it applies to one group of particles."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_particles.replica.items import split
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.search.architectures import sliced_hypercube
from lightning_particles.search.bindings import Binding
from lightning_particles.search.distributions import Distribution, has_labels
from lightning_particles.search.history import signature
from lightning_particles.search.starts import Start, position_for
from lightning_particles.search.values import SearchedValues, Setting


class SearchSpace:
    """The names that evolve have a position from 0 to 1 in each particle.

    Args:
        fixed: The group's values of the names that set the architecture.
        assigned: The attributes that were set for those, which no constructor brings back.
        given: The values with which some of the group's teams start.

    Attributes:
        ranges: All the searched names.
        search: The names that evolve.
        read: Those of them that training finds in the module.
        follows_schedule: Whether the factors of the rates change when a scheduler steps.
    """

    def __init__(
        self,
        search: Mapping[str, Distribution],
        bindings: Mapping[str, Binding],
        fixed: Mapping[str, Any],
        assigned: Mapping[str, Any],
        given: Sequence[Start] = (),
    ) -> None:
        self.names = list(search)
        self.bindings = bindings
        self.fixed = dict(fixed)
        self._assigned = {path: value for path, value in assigned.items() if not has_labels(value)}
        self.given = given
        self.ranges = search
        self.search = {name: each for name, each in search.items() if name not in fixed}
        own = {name: bindings[name] for name in self.search}
        self.read = [
            name
            for name, each in own.items()
            if (each.attributes or each.buffers) and (each.is_read or not each.settings)
        ]
        self._bases = {name: each.base for name, each in own.items() if each.settings}
        # The attributes, and the containers, in which particles differ.
        self.holders = {split(path)[0] for each in own.values() for path in each.attributes}
        self.follows_schedule = any(each.unscaled for each in own.values())
        # A position has few digits, but a value that was given must come back as it was.
        self._exact: dict[str, dict[float, Any]] = {name: {} for name in self.search}
        for start in given:
            for name in self.search.keys() & start.values.keys():
                self._exact[name][position_for(search[name], start.values[name])] = start.values[name]

    @property
    def settings(self) -> dict[str, str]:
        """The name that sets each setting of the optimizer. A second one is under `lr#2`, and so on."""
        found: dict[str, str] = {}
        for name in self._bases:
            for key in dict.fromkeys(each.key for each in self.bindings[name].settings):
                count = sum(each.partition("#")[0] == key for each in found)
                found[f"{key}#{count + 1}" if count else key] = name
        return found

    @property
    def overridden(self) -> list[Setting]:
        """The settings in which an edit would not act as in a plain fit. It does in a rate that is only scaled."""
        found = []
        for each in (self.bindings[name] for name in self.search):
            found += [own for own in (*each.settings, *each.derived) if isinstance(own, Setting) and own.key != "lr"]
            found += [Setting("lr", frozenset({place})) for _, place in each.unscaled.offsets | each.unscaled.floors]
        return found

    @cached_property
    def signature(self) -> str:
        """Positions mean the same only where this is the same."""
        return signature(self.search)

    def at_base(self) -> dict[str, Any]:
        """The attributes with which the optimizers must be built."""
        searched = self.values_for({name: [base] for name, base in self._bases.items()})
        return searched.attributes_of(0) | searched.reported_of(0)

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

    def was_asked_for(self, name: str, value: Any) -> bool:
        """Whether the user put this value into `start`."""
        return any(each.is_explicit and each.values.get(name) == value for each in self.given)

    def values_at(self, positions: Tensor) -> SearchedValues:
        return self.values_for(self.columns(positions))

    def values_for(self, columns: Mapping[str, list[Any]]) -> SearchedValues:
        searched = SearchedValues()
        for name, values in columns.items():
            binding = self.bindings[name]
            attributes = searched.attributes if name in self.read else searched.reported
            for path in binding.paths:
                (searched.reported if path in binding.unread else attributes)[path] = values
            for setting in binding.settings:
                searched.settings[setting] = self._combined(searched, setting, values, binding.base)
            targets: list[Any] = [(searched.buffers, *pair) for pair in binding.buffers.items()]
            for target, curve in binding.derived.items():
                targets.append((searched.settings if isinstance(target, Setting) else attributes, target, curve))
            for table, target, curve in targets:
                own = list(map(curve, values))
                if target in table:  # another name changes it too, as in `decay / rate`
                    usual = curve(binding.reference)
                    own = [first * each / usual for first, each in zip(table[target], own, strict=True)]
                table[target] = own
        return searched

    def lift_floors(self, optimization: Optimization) -> None:
        for name in self.search:
            self.bindings[name].unscaled.lift_floors(optimization)

    def scheduled(self, searched: SearchedValues, optimization: Optimization) -> SearchedValues:
        """The values for optimizers whose schedulers stand where these do."""
        corrected = searched
        for name, base in self._bases.items():
            if unscaled := self.bindings[name].unscaled:
                corrected = corrected.with_settings(unscaled.corrections(searched, optimization, base))
        return corrected

    def values(self, position: Tensor | None) -> dict[str, Any]:
        """One particle's values of all names."""
        values = dict(self.fixed)
        if position is not None and self.search:
            values |= {name: column[0] for name, column in self.columns(position[None]).items()}
        return {name: values[name] for name in self.names}

    def attributes(self, position: Tensor | None) -> dict[str, Any]:
        """What a copy of that particle for the user has, beside what training changed."""
        if position is None:
            return dict(self._assigned)
        searched = self.values_at(position[None])
        return self._assigned | searched.attributes_of(0) | searched.reported_of(0)

    def buffers(self, position: Tensor | None, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Likewise, the buffers that searched values fill."""
        filled = {} if position is None else self.values_at(position[None]).buffers
        return {name: own[0].to(like[name]) for name, own in filled.items() if name in like}

    @staticmethod
    def _combined(searched: SearchedValues, setting: Setting, values: list[float], base: Any) -> list[float]:
        if setting.key != "lr":
            return values
        earlier = searched.settings.get(setting, [1.0] * len(values))
        return [factor * value / base for factor, value in zip(earlier, values, strict=True)]

    def columns(self, positions: Tensor) -> dict[str, list[Any]]:
        columns = self.clamp(torch.nan_to_num(positions, 0.5)).mT.tolist()
        return {
            name: [self._exact[name].get(position, each.at(position)) for position in column]
            for (name, each), column in zip(self.search.items(), columns, strict=True)
        }
