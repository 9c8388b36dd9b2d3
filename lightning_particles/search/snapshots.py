"""All that can be seen of a module and its optimizers, as flat tables that compare between two builds."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_particles.data.ranks import digest_of
from lightning_particles.particles.internals import gradient_hooks
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime import graph, pytorch
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.runtime.namespaces import LOGGERS, TRAINERS

# The keys of a table. The first item says what the rest leads to.
Key = tuple[Any, ...]
ATTRIBUTE = "attribute"
LAYER = "layer"
TENSOR = "tensor"
BUFFER = "buffer"
GROUP = "group"
OPTIMIZER = "optimizer"
SCHEDULER = "scheduler"
COMMON = "common to all particles"
# In a description, for whatever leads to the model that is being described.
THE_MODEL = "<the model>"
# A buffer of up to this many numbers may be filled from a searched value. The entries of a larger array are not read.
_SMALL_BUFFER, _SMALL_ARRAY = 1024, 1 << 16
# How much of an object a description takes in.
_DEPTH, _WIDTH, _MOST_PARTS = 6, 64, 4096
_NAMED_ONLY = (type, ModuleType, Enum, Logger, Optimizer, *LOGGERS)
# The steps at which a scheduler's function is looked at.
_STEPS = (0, *(round(1.5**power) for power in range(32)))


@dataclass(frozen=True)
class Described:
    """Stands for a function or another object that has no equality of its own."""

    text: str


def snapshot(module: Any, optimization: Optimization) -> dict[Key, Any]:
    small = {
        name: each.detach().to("cpu", copy=True)
        for name, each in module.named_buffers()
        if each.is_floating_point() and each.numel() <= _SMALL_BUFFER
    }
    shapes = {name: tuple(tensor.shape) for name, tensor in named_tensors(module)}
    names = [name for name in shapes if name not in small]
    sums = dict(zip(names, checksums(module, names).tolist(), strict=True))  # The model can then be freed.
    found: dict[Key, Any] = {(TENSOR, name): (shape, sums.get(name)) for name, shape in shapes.items()}
    found |= {(BUFFER, name): each for name, each in small.items()}
    own = _parts_of(module)
    for name, layer in module.named_modules():
        tables = (*pytorch.forward_hooks(layer), *pytorch.backward_hooks(layer))
        hooks = [_comparable(hook, own) for table in tables for hook in table.values()]
        for each in layer.parameters(False):
            hooks += [each.requires_grad, *(_comparable(hook, own) for hook in hooks_of(each))]
        found[LAYER, name] = type(layer).__qualname__, *hooks
    values = attributes.without_modes(attributes.values(module))
    # Other code finds a metric's settings through the metric alone.
    ours = {id(layer) for _, layer in attributes.layers(module)}
    values |= {name: _settings(layer) for name, layer in module.named_modules() if id(layer) not in ours}
    found |= {(ATTRIBUTE, path): value for path, value in _leaves(values, own, opens=attributes.is_record)}
    for position, optimizer in enumerate(optimization.optimizers):
        found[OPTIMIZER, position] = (
            type(optimizer).__qualname__,
            *(len(each["params"]) for each in optimizer.param_groups),
        )
        for place, group in enumerate(optimizer.param_groups):
            found |= {(GROUP, position, place, path): value for path, value in _leaves(settings_of(group), own)}
    for position, config in enumerate(optimization.schedulers):
        state = vars(config) | {"scheduler": _scheduler_state(config.scheduler, own)}
        found |= {(SCHEDULER, position, path): value for path, value in _leaves(state, own, depth=8)}
    return found


def hooks_of(tensor: Tensor) -> list[Any]:
    return [hook for hooks in gradient_hooks(tensor).values() for hook in hooks]


def describe(value: Any, module: Any) -> str:
    """A text that differs between two builds of the module if something that the value holds does."""
    return _describe(value, _parts_of(module))


def differing(one: Mapping[Key, Any], other: Mapping[Key, Any]) -> set[Key]:
    return {
        key
        for key in one.keys() | other.keys()
        if key not in one or key not in other or not _same(one[key], other[key])
    }


def _same(one: Any, other: Any) -> bool:
    return attributes.same(one, other) and isinstance(one, bool) == isinstance(other, bool)


def _leaves(values: Mapping[str, Any], own: Collection[int], **options: Any) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from ((path, _comparable(each, own)) for path, each, leaf in items.walk(name, value, **options) if leaf)


def _settings(metric: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(metric).items() if type(value) in SCALARS and key[0] != "_"}


def _scheduler_state(scheduler: Any, own: Collection[int]) -> dict[str, Any]:
    """With the values of its functions, which read the model whenever they are called."""

    def observed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [observed(each) for each in value]
        if hasattr(value, "optimizer") and hasattr(value, "step"):
            return _scheduler_state(value, own)
        if callable(value) and not isinstance(value, nn.Module | type):
            values = [_comparable(value, own)]  # what it holds may matter only in a later epoch
            with suppress(Exception):  # past the last step, or no function of the step
                values.extend(float(value(step)) for step in _STEPS)
            return values
        return value

    return {key: observed(value) for key, value in vars(scheduler).items() if key != "optimizer" and key != "step"}


def _comparable(value: Any, own: Collection[int]) -> Any:
    if isinstance(value, nn.Parameter):
        return None  # a second reference, as a recurrent layer keeps
    is_plain = isinstance(value, Tensor | np.ndarray | np.generic | list | tuple | dict | set | Described)
    return value if is_plain or type(value) in SCALARS else Described(_describe(value, own))


def _parts_of(module: Any) -> set[int]:
    """The ids of the objects that have entries of their own in a snapshot."""
    return set(
        map(id, (*module.modules(), *module.parameters(), *module.buffers(), *attributes.holders(module).values()))
    )


def _describe(root: Any, own: Collection[int]) -> str:
    parts: list[str] = []
    seen: dict[int, Any] = {}
    waiting = [(root, 0)]
    while waiting and len(parts) < _MOST_PARTS:
        value, depth = waiting.pop()
        if type(value) in SCALARS:
            parts.append(repr(value))
        elif id(value) in own or id(graph.attributes(value)) in own or isinstance(value, (TrainerProxy, *TRAINERS)):
            parts.append(THE_MODEL)
        elif isinstance(value, Tensor | np.ndarray):
            is_small = np.prod(value.shape) <= _SMALL_ARRAY
            parts.append(digest_of(value) if is_small else repr(tuple(value.shape)))
        elif isinstance(value, _NAMED_ONLY):
            parts.append(repr(value) if isinstance(value, type | Enum) else type(value).__qualname__)
        elif id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            children = graph.children(value, _WIDTH)
            if isinstance(value, FunctionType):
                parts.append(f"{value.__qualname__}:{value.__code__.co_firstlineno}")
            elif isinstance(value, list | tuple | dict | set):
                parts.append(f"{len(value)} items")
            else:  # one that shows nothing may be written in C
                parts.append(type(value).__qualname__ if children else re.sub(r" at 0x\w+", "", repr(value)))
            waiting += [(child, depth + 1) for _, _, child in children]
    return " ".join(parts)
