"""The Python state of a module: whatever it keeps beside parameters, buffers and metrics."""

import logging
import operator
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_particles.particles.internals import is_compile_wrapper
from lightning_particles.particles.species import ROOT_IDS, TABLE
from lightning_particles.runtime import lightning, pytorch
from lightning_particles.runtime.lightning import LightningDataModule, Logger, Trainer

_SKIPPED = (lightning.FRAMEWORK_ATTRIBUTES - {"training"}) | {"log", TABLE, ROOT_IDS}
_FOREIGN = (
    *(Tensor, Dataset, DataLoader, LightningDataModule, Trainer, Logger, logging.Logger),
    *(Optimizer, LRScheduler, ModuleType, Enum, type),
)
SCALARS = (bool, int, float, str, type(None))
DEPTH = 4


def plain(value: Any) -> Any:
    """A CPU copy that `torch.load(weights_only=True)` accepts. Raises TypeError if there is none."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is Tensor and not pytorch.is_batched(value):
        return value.detach().to("cpu", copy=True)
    if kind in (list, tuple, set):
        return kind(plain(item) for item in value)
    if kind is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"{kind.__name__} is not plain data")


def same(a: Any, b: Any, depth: int = DEPTH) -> bool:
    """Whether two attribute values are equal, as far as that can be told."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        b = b.to(a.device)
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, (*SCALARS, set, np.generic)) and isinstance(b, (*SCALARS, set, np.generic)):
        return bool(a == b or (a != a and b != b))
    if type(a) is not type(b):
        return False
    if depth and isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key], depth - 1) for key in a)
    if depth and isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(same(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    return not (depth and is_record(a)) or same(vars(a), vars(b), depth - 1)


def holders(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The dicts that hold the module's attributes, by dotted prefix: its layers', `hparams`, and helper objects'."""
    found: dict[str, dict[str, Any]] = {}
    seen: set[int] = set()

    def visit(prefix: str, holder: dict[str, Any], depth: int) -> None:
        found[prefix] = holder
        for key, value in own_items(holder) if depth else ():
            if type(value) not in SCALARS and id(value) not in seen:
                seen.add(id(value))
                if key == lightning.HPARAMS and isinstance(value, dict):
                    visit(f"{prefix}hparams.", value, 0)
                elif is_record(value):
                    visit(f"{prefix}{key}.", vars(value), depth - 1)

    for name, layer in layers(module):
        visit(f"{name}." if name else "", vars(layer), DEPTH)
    return found


def values(module: nn.Module) -> dict[str, Any]:
    """Every attribute by dotted path. These are the live objects."""
    tables = holders(module)
    inner = {id(holder) for holder in tables.values()}
    return {
        prefix + key: value
        for prefix, holder in tables.items()
        for key, value in own_items(holder)
        if id(value) not in inner and id(getattr(value, "__dict__", None)) not in inner
    }


def changes(module: nn.Module, baseline: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the plain attributes that differ from the baseline; of all of them, for an empty baseline."""
    changed = {}
    for path, value in values(module).items():
        if path not in baseline or not same(value, baseline[path]):
            try:
                changed[path] = plain(value)
            except TypeError:
                continue
    return changed


def without_modes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the train/eval flags, which belong to the stage and not to the weights."""
    return {path: value for path, value in attributes.items() if path.rpartition(".")[2] != "training"}


def assign(module: nn.Module, attributes: Mapping[str, Any], device: torch.device) -> None:
    """Set copies of plain attributes. A tensor goes where the one that it replaces was, else to `device`."""
    tables = holders(module) if attributes else {}
    for path, value in attributes.items():
        prefix, dot, key = path.rpartition(".")
        holder = tables.get(prefix + dot)
        if holder is not None and not (key in holder and same(holder[key], value)):
            target = holder[key].device if isinstance(holder.get(key), Tensor) else device
            holder[key] = pytorch.tree_map_only(Tensor, operator.methodcaller("to", target), plain(value))


def first_difference(modules: list[Any], ignored: Collection[str]) -> str | None:
    """The path of an attribute on which these copies of one model disagree."""
    first = values(modules[0])
    for module in modules[1:]:
        other = values(module)
        for path in first.keys() | other.keys():
            if path not in ignored and not (path in first and path in other and same(first[path], other[path])):
                return path
    return None


def layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in module.named_modules():
        if not isinstance(part, Metric | MetricCollection) and not is_compile_wrapper(type(part)):
            yield name, part


def own_items(holder: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    skipped = _SKIPPED if "_modules" in holder else ()
    return ((key, value) for key, value in holder.items() if isinstance(key, str) and key not in skipped)


def is_record(value: Any) -> bool:
    """Whether this is an ordinary helper object, whose fields are part of the model's state."""
    if isinstance(value, (*_FOREIGN, nn.Module, Mapping, list)) or not hasattr(value, "__dict__"):
        return False
    return not hasattr(value, "__code__") and not hasattr(value, "__wrapped__")
