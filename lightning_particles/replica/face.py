"""The copy of a model that Lightning sees."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_particles.particles import Species, share_table
from lightning_particles.particles.species import describe, difference
from lightning_particles.population.candidate import Candidate
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.seat import plain_copy
from lightning_particles.replica.state import State
from lightning_particles.replica.table import SwarmSpecies, check_structure
from lightning_particles.runtime.lightning import LightningModule, overrides


class Face:
    """A group's one registered module. It takes no steps: it validates, tests and predicts with a candidate's weights.

    Attributes:
        vectorized: Whether the group's particles ran together in the latest fit.
    """

    def __init__(self, name: str, model: LightningModule) -> None:
        self.name = name
        self.module: Any = plain_copy(model)
        self.table = SwarmSpecies.from_module(model)
        self.table.modules = weakref.ref(self.module), weakref.ref(model)
        self.vectorized: bool | None = None
        self._start: Mapping[str, Any] | None = None
        self._shown: Candidate | None = None
        self._touched: set[str] = set()
        share_table(self.module, self.table)

    @property
    def optimization(self) -> Optimization:
        """During a fit: the optimizers whose settings Lightning and callbacks see."""
        return self.module.trainer.optimization

    @property
    def builds_late(self) -> bool:
        return overrides(self.module, "setup") or overrides(self.module, "configure_model")

    def trained_names(self) -> set[str]:
        """The parameters that gradient steps move."""
        optimized = {id(each) for group in self.optimization.groups for each in group["params"]}
        return {name for name, each in self.module.named_parameters() if id(each) in optimized and each.requires_grad}

    def follow_structure(self) -> None:
        """Extend the table to layers that `setup` or `configure_model` built."""
        if difference(self.table, describe(self.module)):
            new = Species.from_module(self.module)
            old = dict(zip(self.table.names, self.table.configs, strict=True))
            new.configs = [old.get(name, config) for name, config in zip(new.names, new.configs, strict=True)]
            vars(self.table).update(vars(new))
            share_table(self.module, self.table)

    def start(self) -> Mapping[str, Any]:
        """The attributes before any training, against which candidates record theirs."""
        if self._start is None:
            self._start = State.difference(self.module, {}).attributes
        return self._start

    def show(self, candidate: Candidate | None) -> None:
        if candidate is not None and candidate is not self._shown:
            State(candidate.tensors, self.attributes_for(candidate.attributes)).write(self.module)
            self._shown, self._touched = candidate, set(candidate.attributes)

    def changes(self) -> State:
        """What the face's own hooks changed since a candidate was shown."""
        expected = {**self.start(), **(self._shown.attributes if self._shown else {})}
        changes = attributes.without_modes(State.difference(self.module, expected).attributes)
        self._touched |= changes.keys()
        return State(attributes=changes)

    def forget_shown(self) -> None:
        self._shown = None

    def attributes_for(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """What to assign to the face, or a copy of it, to give it these changes and no others."""
        start = self.start()
        return attributes.without_modes({path: start[path] for path in self._touched & start.keys()} | dict(changes))

    def copy(self, tensors: Mapping[str, Tensor], changes: Mapping[str, Any], own: Any = None) -> Any:
        """An independent plain module, in eval mode."""
        module = plain_copy(self.module)
        State(tensors, self.attributes_for(changes), own).write(module)
        return module.eval()

    def summary(self) -> dict[str, Any]:
        return {
            "parameters": {name: list(shape) for name, shape in zip(self.table.names, self.table.shapes, strict=True)},
            "configs": [config.to_dict() for config in self.table.configs],
            "dtype": self.module.dtype,
            "vectorized": self.vectorized,
        }

    def load_summary(self, summary: Mapping[str, Any]) -> None:
        self.follow_structure()
        check_structure(self.module, summary["parameters"], self.name)
        for config, saved in zip(self.table.configs, summary["configs"], strict=True):
            config.load_dict(saved)
        self.vectorized, self._shown = summary["vectorized"], None

    def hyperparameters(self) -> dict[str, Any] | None:
        """What the model's `save_hyperparameters` kept, or None if that is not plain data."""
        try:
            return attributes.plain(dict(self.module.hparams))
        except TypeError:
            return None
