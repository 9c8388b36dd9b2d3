"""What a swarm knows about one species between fits, the same on every rank."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles import ParamConfig, Species, share_table
from lightning_particles.particles.species import describe, difference
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.seat import overrides, plain_copy
from lightning_particles.replica.state import on_cpu
from lightning_particles.runtime.lightning import LightningModule


class EditsConfigs:
    """Routes `set_param_config` through `apply_param_config`, which checks an edit and can undo it."""

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        """Set switches and tags on the parameters under `name`. A switch left at None stays as it is."""
        changes = vars(ParamConfig(operational, clone, **tags))
        self.apply_param_config(lambda _, config: vars(config).update(changes), name)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        raise NotImplementedError


class SwarmSpecies(EditsConfigs, Species):
    """A species' table, as `swarm.species[name]` gives it. While a fit runs, it refuses changes to the storage."""

    roles: dict[str, Role] | None = None
    # The face and the user's own model, whose parameters `get_param_id` knows.
    modules: tuple[weakref.ref[nn.Module], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "modules"}

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        def checked(param_id: int, config: ParamConfig) -> None:
            fn(param_id, config)
            if self.roles is not None:
                check_roles(self, self.roles)

        Species.apply_param_config(self, checked if callable(fn) else fn, name)

    def get_param_id(self, parameter: nn.Parameter | str) -> int:
        """The id of a parameter, given by its name, or as an object of the swarm's or of the model that was passed."""
        if isinstance(parameter, str):
            found = self.select(parameter)
        else:
            modules = filter(None, (reference() for reference in self.modules))
            found = [i for each in modules for i, own in enumerate(each.parameters()) if own is parameter][:1]
        if len(found) != 1:
            raise ValueError("parameter must be one parameter of this species' model, or the full name of one.")
        return found[0]


class Lineage:
    """The face is the species' one registered module. It validates, tests and predicts with a candidate's weights.

    Attributes:
        best: The best candidate of the scheduled scorings.
        leader: The best of the latest scoring. That may be one off the schedule, for a checkpoint or an early stop,
            which must not steer a resumed run; so it is kept apart from `best`.
        vectorized: The path of the latest fit.
    """

    def __init__(self, name: str, model: LightningModule) -> None:
        self.name = name
        self.face: Any = plain_copy(model)
        self.table = SwarmSpecies.from_module(model)
        self.table.modules = weakref.ref(self.face), weakref.ref(model)
        self.best: Candidate | None = None
        self.leader: Candidate | None = None
        self.vectorized: bool | None = None
        self.baseline: dict[str, Any] | None = None
        self._shown: Candidate | None = None
        self._touched: set[str] = set()
        share_table(self.face, self.table)

    @property
    def result(self) -> Candidate | None:
        return min(filter(None, (self.best, self.leader)), key=lambda candidate: candidate.cost, default=None)

    @property
    def builds_late(self) -> bool:
        return overrides(self.face, "setup") or overrides(self.face, "configure_model")

    def follow_structure(self) -> None:
        """Extend the table to layers that `setup` or `configure_model` built."""
        if difference(self.table, describe(self.face)):
            new = Species.from_module(self.face)
            old = dict(zip(self.table.names, self.table.configs, strict=True))
            new.configs = [old.get(name, config) for name, config in zip(new.names, new.configs, strict=True)]
            vars(self.table).update(vars(new))
            share_table(self.face, self.table)

    def start_state(self) -> dict[str, Any]:
        """The face's attributes before any training, against which candidates record theirs."""
        if self.baseline is None:
            self.baseline = attributes.changes(self.face, {})
        return self.baseline

    def show(self, candidate: Candidate | None) -> None:
        """Load a candidate into the face."""
        if candidate is not None and candidate is not self._shown:
            self._load(self.face, candidate.tensors, candidate.attributes)
            self._shown, self._touched = candidate, set(candidate.attributes)

    def face_changes(self) -> dict[str, Any]:
        """What the face's own hooks changed since a candidate was shown."""
        expected = self.start_state() | (self._shown.attributes if self._shown else {})
        changes = attributes.without_modes(attributes.changes(self.face, expected))
        self._touched |= changes.keys()
        return changes

    def forget_shown(self) -> None:
        self._shown = None

    def attributes_for(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """What to assign to the face, or a copy of it, to give it these changes and no others."""
        baseline = self.start_state()
        return attributes.without_modes(
            {path: baseline[path] for path in self._touched & baseline.keys()} | dict(changes)
        )

    def module(self, tensors: Mapping[str, Tensor], changes: Mapping[str, Any]) -> Any:
        """An independent plain module, in eval mode."""
        module = plain_copy(self.face)
        self._load(module, tensors, changes)
        return module.eval()

    def summary(self) -> dict[str, Any]:
        """Plain data. The face's frozen weights are not in it; they are in the state dict around it."""
        return {
            "parameters": {name: list(shape) for name, shape in zip(self.table.names, self.table.shapes, strict=True)},
            "configs": [config.to_dict() for config in self.table.configs],
            "dtype": self.face.dtype,
            "best": _saved(self.best),
            "leader": _saved(self.leader),
            "vectorized": self.vectorized,
        }

    def hyperparameters(self) -> dict[str, Any] | None:
        """What the model's `save_hyperparameters` kept, or None if that is not plain data."""
        try:
            return attributes.plain(dict(self.face.hparams))
        except TypeError:
            return None

    def load_summary(self, summary: Mapping[str, Any]) -> None:
        self.follow_structure()
        check_structure(self.face, summary["parameters"], self.name)
        for config, saved in zip(self.table.configs, summary["configs"], strict=True):
            config.load_dict(saved)
        self.best, self.leader = (
            summary[key] and Candidate(**on_cpu(summary[key], copy=True)) for key in ("best", "leader")
        )
        self.vectorized, self._shown = summary["vectorized"], None

    def _load(self, module: Any, tensors: Mapping[str, Tensor], changes: Mapping[str, Any]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for name, tensor in named_tensors(module):
                if name in tensors:
                    tensor.copy_(tensors[name])
            attributes.assign(module, self.attributes_for(changes), module.device)


def check_structure(module: nn.Module, saved: Mapping[str, list[int]], species: str) -> None:
    here = describe(module)
    there = Species(list(saved), [torch.Size(shape) for shape in saved.values()], [])
    here.aliases = {}
    if problem := difference(there, here, "the checkpoint", type(module).__name__):
        raise ValueError(
            f"The checkpoint's species {species!r} is another model: {problem}; pass the one it was made for."
        )


def build_layers(module: LightningModule, saved: Mapping[str, list[int]]) -> None:
    """Outside a Trainer nobody has called the hooks in which a model may build its layers."""
    for hook, arguments in (("configure_model", ()), ("setup", ("fit",)), ("configure_model", ())):
        if saved.keys() - dict(module.named_parameters()).keys() and overrides(module, hook):
            try:
                getattr(module, hook)(*arguments)
            except Exception as error:
                error.add_note(f"Raised by {hook}, which was called to build the layers that the checkpoint holds.")
                if hook == "setup" or not overrides(module, "setup"):
                    raise


def _saved(candidate: Candidate | None) -> dict[str, Any] | None:
    if candidate is None:
        return None
    return on_cpu({field.name: copy.copy(getattr(candidate, field.name)) for field in fields(candidate)})
