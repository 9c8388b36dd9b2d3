"""The optimizers and schedulers that the user configured."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_particles.replica.attributes import same
from lightning_particles.runtime import lightning, pytorch
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import LightningModule, LRSchedulerConfig
from lightning_particles.runtime.trees import on_cpu

GroupSettings = list[dict[str, Any]]
_NOT_SETTINGS = ("params", "param_names")


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


@dataclass
class Optimization:
    """What one module's `configure_optimizers` returned."""

    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[LRSchedulerConfig] = field(default_factory=list)
    module: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, module: LightningModule) -> Optimization:
        optimization = cls(*lightning.configured_optimizers(module), module)
        for optimizer in optimization.optimizers:
            pytorch.mark_stepped(optimizer)
        return optimization

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def is_custom(self) -> bool:
        """Whether an optimizer is not PyTorch's, and so may hold more than moments, such as weights for evaluation."""
        return not all(type(each).__module__.startswith(FRAMEWORKS) for each in self.optimizers)

    def trained_names(self, module: LightningModule) -> set[str]:
        """The module's parameters that gradient steps move."""
        optimized = {id(each) for group in self.groups for each in group["params"]}
        return {name for name, each in module.named_parameters() if id(each) in optimized and each.requires_grad}

    def settings(self) -> GroupSettings:
        """A snapshot of the rates and other settings of every parameter group."""
        return [settings_of(group) for group in self.groups]

    def update(self, settings: GroupSettings) -> None:
        # Not strict: a hook may add a group to the particles' optimizers, which the one on display then lacks.
        for group, values in zip(self.groups, settings, strict=False):
            for key, value in values.items():
                # Schedulers fill a tensor rate in place, so optimizers must not share one.
                device = getattr(group.get(key), "device", None)
                group[key] = value.to(device or value.device, copy=True) if isinstance(value, Tensor) else value

    def schedule_state(self) -> dict[str, Any]:
        """A copy of everything except the per-parameter state. It is on the CPU, since it travels between ranks."""
        schedulers = [config.scheduler.state_dict() for config in self.schedulers]
        return copy.deepcopy(on_cpu({"settings": self.settings(), "schedulers": schedulers}))

    def load_schedule_state(self, state: Mapping[str, Any]) -> None:
        # Not strict, as in Lightning: a callback may put in its scheduler only after a resume.
        for config, saved in zip(self.schedulers, state["schedulers"], strict=False):
            config.scheduler.load_state_dict(copy.deepcopy(saved))
        self.update(state["settings"])


def edits(before: GroupSettings, after: GroupSettings) -> GroupSettings:
    """For each group, the settings that changed."""
    return [
        {key: value for key, value in new.items() if key not in old or not same(old[key], value)}
        for old, new in zip(before, after, strict=False)
    ]


def rebuilt(optimizer: Optimizer, tensors: Mapping[int, Tensor]) -> Optimizer:
    """A fresh optimizer with the same groups and settings, over the tensors that replace its parameters by id."""
    groups = [
        {**settings_of(group), "params": [tensors[id(each)] for each in group["params"] if id(each) in tensors]}
        for group in optimizer.param_groups
    ]
    accepted = inspect.signature(type(optimizer)).parameters
    return type(optimizer)(groups, **{key: value for key, value in optimizer.defaults.items() if key in accepted})


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], copy: bool = True) -> None:
    """Without a copy, two optimizers may share their moments. The groups stay the dicts that others hold."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(on_cpu(saved, copy))
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        rates = {key: each.device for key, each in group.items() if isinstance(each, Tensor)}
        group.update(loaded, **{key: torch.as_tensor(loaded[key], device=device) for key, device in rates.items()})
    optimizer.param_groups = groups
