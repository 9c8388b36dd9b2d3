"""All that can be seen of a module and its optimizers, as flat tables that compare between two builds."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.runtime import graph, pytorch
from lightning_particles.runtime.graph import SCALARS

# The keys of a table. The first item says what the rest leads to.
Key = tuple[Any, ...]
ATTRIBUTE = "attribute"
LAYER = "layer"
TENSOR = "tensor"
GROUP = "group"
OPTIMIZER = "optimizer"
SCHEDULER = "scheduler"
# The steps at which a scheduler's function is looked at.
_STEPS = (0, *(round(1.5**power) for power in range(32)))


@dataclass(frozen=True)
class Described:
    """Stands for a function or another object that has no equality of its own."""

    text: str


def snapshot(module: Any, optimization: Optimization) -> dict[Key, Any]:
    shapes = {name: tuple(tensor.shape) for name, tensor in named_tensors(module)}
    sums = checksums(module, list(shapes)).tolist()  # Sums let the model be freed before the next is built.
    found: dict[Key, Any] = {(TENSOR, name): (shapes[name], each) for name, each in zip(shapes, sums, strict=True)}
    for name, layer in module.named_modules():
        hooks = [_comparable(hook) for table in pytorch.forward_hooks(layer) for hook in table.values()]
        found[LAYER, name] = type(layer).__qualname__, *hooks, *(each.requires_grad for each in layer.parameters(False))
    values = attributes.without_modes(attributes.values(module))
    # Other code finds a metric's settings through the metric alone.
    ours = {id(layer) for _, layer in attributes.layers(module)}
    values |= {name: _settings(layer) for name, layer in module.named_modules() if id(layer) not in ours}
    found |= {(ATTRIBUTE, path): value for path, value in _leaves(values, opens=attributes.is_record)}
    for position, optimizer in enumerate(optimization.optimizers):
        found[OPTIMIZER, position] = (
            type(optimizer).__qualname__,
            *(len(each["params"]) for each in optimizer.param_groups),
        )
        for place, group in enumerate(optimizer.param_groups):
            found |= {(GROUP, position, place, path): value for path, value in _leaves(settings_of(group))}
    for position, config in enumerate(optimization.schedulers):
        state = vars(config) | {"scheduler": _scheduler_state(config.scheduler)}
        found |= {(SCHEDULER, position, path): value for path, value in _leaves(state, depth=8)}
    return found


def differing(one: Mapping[Key, Any], other: Mapping[Key, Any]) -> set[Key]:
    return {
        key
        for key in one.keys() | other.keys()
        if key not in one or key not in other or not _same(one[key], other[key])
    }


def _same(one: Any, other: Any) -> bool:
    return attributes.same(one, other) and isinstance(one, bool) == isinstance(other, bool)


def _leaves(values: Mapping[str, Any], **options: Any) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from ((path, _comparable(each)) for path, each, leaf in items.walk(name, value, **options) if leaf)


def _settings(metric: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(metric).items() if type(value) in SCALARS and key[0] != "_"}


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """With the values of its functions, which read the model whenever they are called."""

    def observed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [observed(each) for each in value]
        if hasattr(value, "optimizer") and hasattr(value, "step"):
            return _scheduler_state(value)
        if callable(value) and not isinstance(value, nn.Module | type):
            values = [_comparable(value)]  # what it holds may matter only in a later epoch
            with suppress(Exception):  # past the last step, or no function of the step
                values.extend(float(value(step)) for step in _STEPS)
            return values
        return value

    return {key: observed(value) for key, value in vars(scheduler).items() if key != "optimizer" and key != "step"}


def _comparable(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return None  # a second reference, as a recurrent layer keeps
    if type(value) in SCALARS or isinstance(value, Tensor | list | tuple | dict | set) or hasattr(value, "shape"):
        return value
    text = repr(value)
    if isinstance(value, FunctionType):
        held = [each for _, _, each in graph.closure(value)] + list(value.__defaults__ or ())
        text += repr([value.__code__.co_firstlineno, *(each for each in held if type(each) in SCALARS)])
    return Described(re.sub(r" at 0x\w+", "", text))
