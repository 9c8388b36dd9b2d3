"""Optimizers for a main model, which are looked at and edited but never step."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.graph import SCALARS


def structure_of(optimization: Optimization) -> list[Any]:
    """What loading a state cannot change: the classes, the sizes of the groups, and when the schedulers step."""
    return [
        *((type(each), *(len(group["params"]) for group in each.param_groups)) for each in optimization.optimizers),
        *((type(each.scheduler), each.interval, each.frequency, each.monitor) for each in optimization.schedulers),
    ]


def identity_of(optimization: Optimization) -> list[Any]:
    """Changes when an optimizer or scheduler is replaced, even by one of its kind, or is given code or attributes."""
    found: list[Any] = [*optimization.optimizers, *(each.scheduler for each in optimization.schedulers)]
    for optimizer in optimization.optimizers:
        found += [*pytorch.step_code(optimizer), *optimizer.defaults.values()]
        found += [each for key, each in vars(optimizer).items() if type(each) in SCALARS and key != "_opt_called"]
    return found


def copy_for(target: nn.Module, optimization: Optimization) -> Optimization:
    """The optimizers without their state, and the schedulers, over the parameters of another copy of the module."""
    source = optimization.module or target
    theirs = dict(target.named_parameters())
    memo: dict[int, Any] = {id(each): theirs.get(name, each) for name, each in source.named_parameters()}
    memo[id(source)] = target
    for optimizer in optimization.optimizers:
        memo[id(optimizer)] = _without_state(optimizer, memo)
    schedulers = [replace(each, scheduler=copy.deepcopy(each.scheduler, memo)) for each in optimization.schedulers]
    return Optimization([memo[id(each)] for each in optimization.optimizers], schedulers, target)


def _without_state(optimizer: Optimizer, parameters: dict[int, Any]) -> Optimizer:
    new = object.__new__(type(optimizer))
    vars(new).update(
        {key: copy.copy(each) if type(each) in (dict, OrderedDict) else each for key, each in vars(optimizer).items()}
    )
    if "step" in vars(new):  # a scheduler has wrapped it, and checks that it stays so
        vars(new)["step"] = partial(type(new).step, new)
        vars(new.step).update(vars(optimizer.step))
    vars(new)["state"] = defaultdict(dict)
    vars(new)["param_groups"] = [
        copy.deepcopy(settings_of(group)) | {"params": [parameters.get(id(each), each) for each in group["params"]]}
        for group in optimizer.param_groups
    ]
    pytorch.mark_stepped(new)
    return new


class WatchedState(defaultdict[Any, Any]):
    """Takes the place of `optimizer.state`, and tells of its first use."""

    def __init__(self, on_use: Callable[[], object] | None = None) -> None:
        super().__init__(dict)
        self.on_use = on_use

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


def _announced(name: str) -> Callable[..., Any]:
    def method(self: WatchedState, *args: Any, **kwargs: Any) -> Any:
        on_use, self.on_use = self.on_use, None
        if on_use:
            on_use()
        return getattr(defaultdict, name)(self, *args, **kwargs)

    return method


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__len__"),
    *("get", "keys", "values", "items", "clear", "pop", "setdefault", "update"),
):
    setattr(WatchedState, _name, _announced(_name))
