"""The optimizers that the user configured, and the stand-ins that Lightning drives in their place."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_particles.replica.attributes import same
from lightning_particles.runtime import lightning, pytorch
from lightning_particles.runtime.lightning import LightningModule, LRSchedulerConfig

Settings = list[dict[str, Any]]
_NOT_SETTINGS = ("params", "param_names")


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


@dataclass
class Optimization:
    """What one module's `configure_optimizers` returned."""

    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[LRSchedulerConfig] = field(default_factory=list)

    @classmethod
    def of(cls, module: LightningModule) -> Optimization:
        optimization = cls(*lightning.configured_optimizers(module))
        for optimizer in optimization.optimizers:
            pytorch.mark_stepped(optimizer)
        return optimization

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def settings(self) -> Settings:
        """A snapshot of the rates and other settings of every parameter group."""
        return [settings_of(group) for group in self.groups]

    def update(self, settings: Settings) -> None:
        # Not strict: a hook may add a group to the particles' optimizers, which the one on display then lacks.
        for group, values in zip(self.groups, settings, strict=False):
            for key, value in values.items():
                # Schedulers fill a tensor rate in place, so optimizers must not share one.
                group[key] = value.clone() if isinstance(value, Tensor) else value

    def schedule_state(self) -> dict[str, Any]:
        """A copy of everything except the per-parameter state."""
        schedulers = [config.scheduler.state_dict() for config in self.schedulers]
        return copy.deepcopy({"settings": self.settings(), "schedulers": schedulers})

    def load_schedule_state(self, state: Mapping[str, Any]) -> None:
        for config, saved in zip(self.schedulers, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(copy.deepcopy(saved))
        self.update(state["settings"])


def edits(before: Settings, after: Settings) -> Settings:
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


class OptimizerFacade(Optimizer):
    """Shows Lightning and its callbacks real parameter groups. The particles step inside the closure."""

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        self.param_groups, self.defaults, self.state = groups, defaults, defaultdict(dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError(
            "A callback cannot add a parameter group to a swarm, because each particle has its own optimizer; "
            "add it in a hook of the model, through self.optimizers()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerFacade, ([], {})


def facade_for(optimizers: Sequence[Optimizer]) -> OptimizerFacade:
    """One facade over these optimizers, under their class name, which `LearningRateMonitor` logs."""
    name = "+".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers)) or "NoOptimizer"
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return type(name, (OptimizerFacade,), {})(groups, dict(optimizers[0].defaults) if len(optimizers) == 1 else {})


@dataclass(eq=False)
class SchedulerFacade:
    """Stands for one scheduler of one species. Its state is saved with the particles."""

    optimizer: Optimizer
    species: str
    position: int

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
