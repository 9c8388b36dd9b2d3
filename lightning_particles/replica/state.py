"""All the state of one copy of the user's module. Nothing else moves state between copies."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.hooks import load_own_checkpoint, own_checkpoint
from lightning_particles.replica.metrics import MetricStates, read_metrics, write_metrics
from lightning_particles.replica.optimizers import Optimization, load_optimizer
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.runtime.trees import on_cpu

# Deeper than a scheduler's or a metric's state nests.
same_deep = partial(attributes.same, depth=8)


@dataclass(frozen=True)
class State:
    """The same on every backend and rank. Its fields are keys of the checkpoint. Those left empty are not written.

    Attributes:
        tensors: Parameters and buffers by name.
        attributes: The Python attributes that differ from the model's start, by dotted path.
        metrics: The states of its metric objects.
        module: What the module saves for itself: extra state, persistent metrics, `on_save_checkpoint` entries.
        trainable: The parameters that require gradients.
        gradients: Those that are being accumulated.
        optimizers: Their state dicts.
        schedule: The optimizers' settings, and the schedulers' state.
    """

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    module: Mapping[str, Any] | None = None
    metrics: MetricStates = field(default_factory=dict)
    trainable: list[str] | None = None
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    optimizers: list[dict[str, Any]] | None = None
    schedule: dict[str, Any] | None = None

    @classmethod
    def read(cls, module: LightningModule, start: Mapping[str, Any], optimization: Optimization) -> State:
        """What another copy needs to act as this one, beside its tensors. `start` has the model's first attributes."""
        return cls(
            attributes=attributes.changes(module, start),
            metrics=read_metrics(module),
            trainable=[name for name, each in module.named_parameters() if each.requires_grad],
            schedule=optimization.schedule_state(),
        )

    def for_training(self, module: LightningModule, optimization: Optimization, accumulating: bool) -> State:
        """With all else that training goes on from. Tensors are views."""
        parameters = module.named_parameters() if accumulating else ()
        gradients = {name: each.grad for name, each in parameters if each.grad is not None}
        optimizers = [optimizer.state_dict() for optimizer in optimization.optimizers]
        own = own_checkpoint(module, optimization)
        return replace(self, module=own, gradients=gradients, optimizers=optimizers)

    def difference(self, module: LightningModule) -> State:
        """What is otherwise in the module now, given that this was read from it with an empty `start`.

        `steps/optimizer_sync.py` watches the schedule.
        """
        now = State.read(module, self.attributes, Optimization())
        tensors = {name: each.detach() for name, each in named_tensors(module) if name in self.tensors}
        return State(
            on_cpu(_unlike(tensors, self.tensors), copy=True),
            attributes.without_modes(now.attributes),
            metrics=_unlike(now.metrics, self.metrics),
            trainable=None if now.trainable == self.trainable else now.trainable,
        )

    def __bool__(self) -> bool:
        return any(vars(self).values()) or self.trainable is not None

    def write(
        self, module: LightningModule, optimization: Optimization | None = None, own: Collection[int] = ()
    ) -> None:
        """Copy this into a module, and into its optimizers if they are given. For `own`, see `attributes.assign`."""
        with torch.inference_mode(False), torch.no_grad():
            if self.tensors:
                for name, tensor in named_tensors(module):
                    if name in self.tensors:
                        tensor.copy_(self.tensors[name])
            attributes.assign(module, self.attributes, module.device, own)
            if self.module is not None:
                load_own_checkpoint(module, self.module, optimization)
            write_metrics(module, self.metrics)
            if self.trainable is not None:
                for name, parameter in module.named_parameters():
                    parameter.requires_grad_(name in self.trainable)
            if optimization is not None:
                self._write_training(module, optimization)

    def _write_training(self, module: LightningModule, optimization: Optimization) -> None:
        if self.optimizers is not None:
            for name, parameter in module.named_parameters():
                gradient = self.gradients.get(name)
                parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
            for optimizer, saved in zip(optimization.optimizers, self.optimizers, strict=True):
                load_optimizer(optimizer, saved)
        if self.schedule is not None:
            optimization.load_schedule_state(self.schedule)


def _unlike(now: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if not same_deep(value, earlier.get(key))}
