"""The Python state of a module: whatever it keeps beside parameters, buffers and metrics."""

import logging
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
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
_SCALARS = (bool, int, float, str, type(None))
_DEPTH = 4


def plain(value: Any) -> Any:
    """A CPU copy that `torch.load(weights_only=True)` accepts. Raises TypeError if there is none."""
    kind = type(value)
    if kind in _SCALARS:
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


def same(a: Any, b: Any, depth: int = _DEPTH) -> bool:
    """Whether two attribute values are equal, as far as that can be told."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        b = b.to(a.device)
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, (*_SCALARS, set, np.generic)) and isinstance(b, (*_SCALARS, set, np.generic)):
        return bool(a == b or (a != a and b != b))
    if type(a) is not type(b):
        return False
    if depth and isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key], depth - 1) for key in a)
    if depth and isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(same(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    return not (depth and _is_record(a)) or same(vars(a), vars(b), depth - 1)


def holders(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The dicts that hold the module's attributes, by dotted prefix: its layers', `hparams`, and helper objects'."""
    found: dict[str, dict[str, Any]] = {}
    seen: set[int] = set()

    def visit(prefix: str, holder: dict[str, Any], depth: int) -> None:
        found[prefix] = holder
        for key, value in _own_items(holder) if depth else ():
            if type(value) not in _SCALARS and id(value) not in seen:
                seen.add(id(value))
                if key == lightning.HPARAMS and isinstance(value, dict):
                    visit(f"{prefix}hparams.", value, 0)
                elif _is_record(value):
                    visit(f"{prefix}{key}.", vars(value), depth - 1)

    for name, layer in _layers(module):
        visit(f"{name}." if name else "", vars(layer), _DEPTH)
    return found


def values(module: nn.Module) -> dict[str, Any]:
    """Every attribute by dotted path. These are the live objects."""
    tables = holders(module)
    inner = {id(holder) for holder in tables.values()}
    return {
        prefix + key: value
        for prefix, holder in tables.items()
        for key, value in _own_items(holder)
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


class Snapshot:
    """Notices when a step changes Python state, and undoes it."""

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, list[Any], list[Any]]] = []
        self._tensors: list[tuple[str, Tensor, int, Tensor]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._seen = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
        for name, layer in _layers(module):
            self._watch_layer(f"{name}." if name else "", layer, _DEPTH)

    def changed(self) -> str | None:
        """The path of something that is no longer as it was."""
        for path, container, keys, items in self._containers:
            now = container.values() if isinstance(container, dict) else container
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                old = dict(zip(keys, items, strict=False))
                names = container if isinstance(container, dict) else ()
                return path + next((str(key) for key in names if old.get(key, self) is not container[key]), "")
        for path, tensor, version, _ in self._tensors:
            if pytorch.version(tensor) != version:
                return path
        return next((path for path, array, saved in self._arrays if not same(array, saved)), None)

    def restore(self) -> None:
        for _, container, keys, items in self._containers:
            container.clear()
            if isinstance(container, dict):
                container.update(dict(zip(keys, items, strict=True)))
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)
        for _, tensor, version, saved in self._tensors:
            if pytorch.version(tensor) != version:
                tensor.detach().copy_(saved)
        for _, array, saved_array in self._arrays:
            array[...] = saved_array

    def _watch_layer(self, prefix: str, layer: nn.Module, depth: int) -> None:
        for table in (vars(layer), *pytorch.tensor_tables(layer)):
            self._containers.append((prefix, table, list(table), list(table.values())))
        self._watch_all(((prefix + key, value) for key, value in _own_items(vars(layer))), depth)

    def _watch_all(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        for path, value in named:
            if depth and type(value) not in _SCALARS and id(value) not in self._seen:
                self._seen.add(id(value))
                self._watch(path, value, depth - 1)

    def _watch(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((path, value, pytorch.version(value), value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._arrays.append((path, value, value.copy()))
        elif isinstance(value, nn.Module):
            self._watch_layer(f"{path}.", value, depth)
        elif isinstance(value, dict) or _is_record(value):
            table = value if isinstance(value, dict) else vars(value)
            self._containers.append((f"{path}.", table, list(table), list(table.values())))
            self._watch_all(((f"{path}.{key}", item) for key, item in table.items()), depth)
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value, [], list(value)))
            self._watch_all(((path, item) for item in value), depth)


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in module.named_modules():
        if not isinstance(part, Metric | MetricCollection) and not is_compile_wrapper(type(part)):
            yield name, part


def _own_items(holder: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    skipped = _SKIPPED if "_modules" in holder else ()
    return ((key, value) for key, value in holder.items() if isinstance(key, str) and key not in skipped)


def _is_record(value: Any) -> bool:
    """Whether this is an ordinary helper object, whose fields are part of the model's state."""
    if isinstance(value, (*_FOREIGN, nn.Module, Mapping, list)) or not hasattr(value, "__dict__"):
        return False
    return not hasattr(value, "__code__") and not hasattr(value, "__wrapped__")
