"""All the state of one copy of the user's module, as plain data. Nothing else moves state between copies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime.lightning import TRAINER, LightningModule, overrides
from lightning_particles.runtime.trees import on_cpu


@dataclass(frozen=True)
class State:
    """It is the same on every path and rank. Its fields are keys of the checkpoint. Those left empty are not written.

    Attributes:
        tensors: Parameters and buffers by name.
        attributes: The plain Python attributes that differ from the model's start, by dotted path.
        module: What the module saves for itself: extra state, persistent metrics, `on_save_checkpoint` entries.
        trainable: The parameters that require gradients.
        gradients: Those that are being accumulated.
        optimizers: Their state dicts.
        schedule: The optimizers' settings, and the schedulers' state.
    """

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    module: Mapping[str, Any] | None = None
    trainable: list[str] | None = None
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    optimizers: list[dict[str, Any]] | None = None
    schedule: dict[str, Any] | None = None

    @classmethod
    def read(
        cls, module: LightningModule, start: Mapping[str, Any], optimization: Optimization, accumulating: bool = False
    ) -> State:
        """Tensors are views. `start` has the attributes that the model began with."""
        parameters = dict(module.named_parameters())
        return cls(
            {name: tensor.detach() for name, tensor in named_tensors(module)},
            cls.difference(module, start).attributes,
            own_checkpoint(module),
            [name for name, each in parameters.items() if each.requires_grad],
            {name: each.grad for name, each in parameters.items() if accumulating and each.grad is not None},
            [optimizer.state_dict() for optimizer in optimization.optimizers],
            optimization.schedule_state(),
        )

    @classmethod
    def difference(cls, module: LightningModule, earlier: Mapping[str, Any]) -> State:
        """The module's attributes that are no longer these."""
        return cls(attributes=attributes.changes(module, earlier))

    def write(self, module: LightningModule, optimization: Optimization | None = None) -> None:
        """Copy this into a module. With `optimization`, also all that training goes on from."""
        with torch.inference_mode(False), torch.no_grad():
            for name, tensor in named_tensors(module) if self.tensors else ():
                if name in self.tensors:
                    tensor.copy_(self.tensors[name])
            attributes.assign(module, self.attributes, module.device)
            if self.module is not None:
                _load_own_checkpoint(module, self.module)
            if optimization is not None:
                self._write_training(module, optimization)

    def _write_training(self, module: LightningModule, optimization: Optimization) -> None:
        assert self.trainable is not None and self.optimizers is not None and self.schedule is not None
        for name, parameter in module.named_parameters():
            if name in self.tensors:
                parameter.requires_grad_(name in self.trainable)
            gradient = self.gradients.get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
        for optimizer, saved in zip(optimization.optimizers, self.optimizers, strict=True):
            optimizer.load_state_dict(on_cpu(saved, copy=True))
        optimization.load_schedule_state(self.schedule)


def own_checkpoint(module: LightningModule) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    tensors = {id(tensor) for _, tensor in named_tensors(module)}
    extra = {key: value for key, value in state.items() if id(value) not in tensors}
    entries = {}
    if overrides(module, "on_save_checkpoint"):
        given = _checkpoint_for_hooks(module)
        known = set(given)
        module.on_save_checkpoint(given)
        entries = {key: value for key, value in given.items() if key not in known}
    return {"extra_state": extra, "entries": entries}


def _load_own_checkpoint(module: LightningModule, saved: Mapping[str, Any]) -> None:
    saved = on_cpu(dict(saved), copy=True)
    if overrides(module, "on_load_checkpoint"):
        module.on_load_checkpoint(_checkpoint_for_hooks(module) | saved["entries"])
    if saved["extra_state"]:
        module.load_state_dict(saved["extra_state"], strict=False)


def _checkpoint_for_hooks(module: LightningModule) -> dict[str, Any]:
    trainer = vars(module)[TRAINER]
    epoch, step = (trainer.current_epoch, trainer.global_step) if trainer else (0, 0)
    return {"state_dict": module.state_dict(), "epoch": epoch, "global_step": step}
