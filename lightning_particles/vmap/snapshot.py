"""The Python state of the module on which a step runs for all particles."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.attributes import holders, layers, own_items, refill, same
from lightning_particles.replica.packing import ABSENT, SERVICES
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime import graph, pytorch
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.vmap.edits import storage_of
from lightning_particles.vmap.reasons import NotVectorizable

_DEPTH = 50
# All particles share these, or they cannot change.
_NOT_STATE = (*SERVICES, TrainerProxy, Enum, PurePath, type)
# A new value of an attribute: the prefix of its holder, its key, and the value.
Cached = tuple[str, str, Any]


class Snapshot:
    """Notices when a step changes Python state, and undoes it.

    Attributes:
        has_objects: Whether it watches objects other than layers, which callbacks may hold and edit too.
    """

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, list[Any], list[Any]]] = []
        self._tensors: list[tuple[str, Tensor, int, Tensor]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._fields: list[tuple[str, Any, str, Any]] = []
        self.has_objects = False
        self._generators: list[tuple[str, Callable[[], Any], Callable[[Any], Any], Any]] = []
        # Most tables of hooks and of tensors' attributes are empty, and `any` checks all those at once.
        self._empty: list[dict[Any, Any]] = []
        self._empty_paths: list[str] = []
        self._seen = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
        for name, tensor in named_tensors(module):
            self._watch_table(f"{name}.", vars(tensor))
        self._module = module
        self._attributes = [(prefix, table, dict(table)) for prefix, table in holders(module).items()]
        for name, layer in layers(module):
            self._watch_layer(f"{name}." if name else "", layer, _DEPTH)
        for name, part in module.named_modules():
            if isinstance(part, Metric):
                settings = {key: each for key, each in vars(part).items() if type(each) in SCALARS and key[0] != "_"}
                self._fields += [(f"{name}.{key}", part, key, each) for key, each in settings.items()]

    def changed(self) -> str | None:
        """The path of something that is no longer as it was."""
        if any(self._empty):
            tables = zip(self._empty_paths, self._empty, strict=True)
            return next(_joined(path, next(iter(table))) for path, table in tables if table)
        for path, container, keys, items in self._containers:
            now = container.values() if isinstance(container, dict) else container
            if len(now) != len(items) or not all(map(operator.is_, now, items)) or (keys and keys != list(container)):
                if not isinstance(container, dict):
                    return _joined(path, "")
                old = dict(zip(keys, items, strict=True))
                return _joined(path, next((key for key in container if old.get(key, ABSENT) is not container[key]), ""))
        for path, owner, key, value in self._fields:
            if getattr(owner, key, ABSENT) is not value:
                return path
        for path, read, _, state in self._generators:
            if not same(read(), state):
                return path
        for path, tensor, version, _ in self._tensors:
            if pytorch.version(tensor) != version:
                return path
        return next((path for path, array, saved in self._arrays if not same(array, saved)), None)

    def only_cached(self) -> list[Cached]:
        """The attributes that the step set, if it only cached tensors or settled what was left open. Otherwise none."""
        changes = []
        for prefix, table, before in self._attributes:
            changes += [(prefix, table, before, key) for key in table if before.get(key, ABSENT) is not table[key]]
        owned = {storage_of(tensor) for _, tensor in named_tensors(self._module)}
        cached = [(prefix, key, table[key]) for prefix, table, _, key in changes]
        parts = [each for *_, value in cached for each in (value if type(value) is tuple else [value])]
        tensors = [each for each in parts if type(each) not in SCALARS]
        if not all(
            type(each) is Tensor and not each.requires_grad and storage_of(each) not in owned for each in tensors
        ):
            return []
        if not tensors and not all(_is_open(key, before.get(key)) for _, _, before, key in changes):
            return []
        # Anything else that changed shows once these are taken back.
        for _, table, before, key in changes:
            if key in before:
                table[key] = before[key]
            else:
                del table[key]
        if self.changed() is not None:
            return []
        for (_, table, _, key), (*_, value) in zip(changes, cached, strict=True):
            table[key] = value
        return cached

    def restore(self) -> None:
        for table in self._empty:
            table.clear()
        for _, owner, key, value in self._fields:
            if value is not ABSENT:
                object.__setattr__(owner, key, value)
            elif hasattr(owner, key):
                object.__delattr__(owner, key)
        for _, _, write, state in self._generators:
            write(state)
        for _, container, keys, items in self._containers:
            refill(container, dict(zip(keys, items, strict=True)) if isinstance(container, dict) else items)
        for _, tensor, version, saved in self._tensors:
            if pytorch.version(tensor) != version:
                tensor.detach().copy_(saved)
        for _, array, saved_array in self._arrays:
            array[...] = saved_array

    def _watch_layer(self, prefix: str, layer: nn.Module, depth: int) -> None:
        for table in (vars(layer), *pytorch.tensor_tables(layer), pytorch.children_table(layer)):
            self._watch_table(prefix, table)
        for table in (*pytorch.forward_hooks(layer), *pytorch.backward_hooks(layer)):
            self._watch_table(f"{prefix.rstrip('.')}'s hooks", table)
        self._watch_all(((prefix + key, value) for key, value in own_items(vars(layer))), depth)

    def _watch_table(self, path: str, table: dict[Any, Any]) -> None:
        if table:
            self._containers.append((path, table, list(table), list(table.values())))
        else:
            self._empty.append(table)
            self._empty_paths.append(path)

    def _watch_all(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        for path, value in named:
            if type(value) not in SCALARS and id(value) not in self._seen:
                if not depth:
                    raise NotVectorizable(f"self.{path[:60]} is nested too deeply to be watched")
                self._seen.add(id(value))
                self._watch(path, value, depth - 1)

    def _watch(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((path, value, pytorch.version(value), value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._arrays.append((path, value, value.copy()))
        elif access := graph.generator_state(value):
            read, write = access
            self._generators.append((path, read, write, read()))
        elif isinstance(value, nn.Module):
            self._watch_layer(f"{path}.", value, depth)
        elif isinstance(value, dict):
            self._watch_items(f"{path}.", value, depth)
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value, [], list(value)))
            self._watch_all(((path, item) for item in value), depth)
        elif not isinstance(value, _NOT_STATE) and not hasattr(value, "__code__"):
            self._watch_object(path, value, depth)

    def _watch_items(self, prefix: str, table: dict[Any, Any], depth: int) -> None:
        self._watch_table(prefix, table)
        self._watch_all(((f"{prefix}{key}", item) for key, item in table.items()), depth)

    def _watch_object(self, path: str, value: Any, depth: int) -> None:
        slots = [name for name, _ in graph.declared_slots(type(value))]
        if type(value).__dictoffset__:
            self._watch_items(f"{path}.", graph.attributes(value), depth)
        elif isinstance(value, Iterator) and not slots:
            raise NotVectorizable(
                f"self.{path} is an iterator, of which each particle needs its own; count in a buffer"
            )
        elif not slots:
            return
        self.has_objects = True
        self._fields += [(f"{path}.{name}", value, name, getattr(value, name, ABSENT)) for name in slots]
        self._watch_all(((f"{path}.{name}", each) for name, each in graph.slots(value)), depth)


class PartialSnapshot(Snapshot):
    """It leaves out what cannot be watched, such as an iterator."""

    def _watch(self, path: str, value: Any, depth: int) -> None:
        with suppress(NotVectorizable):
            super()._watch(path, value, depth)

    def rebound(self) -> Iterator[str]:
        """The paths of the attributes that were set."""
        for prefix, table, before in self._attributes:
            yield from (prefix + key for key in table if key not in before or before[key] is not table[key])


def share(cached: Sequence[Cached], others: Sequence[nn.Module]) -> None:
    """Each of the other particles would have set the same."""
    for tables in map(holders, others):
        for prefix, key, value in cached:
            tables[prefix][key] = copy.deepcopy(value)


def _is_open(key: str, value: Any) -> bool:
    """Whether it awaits a first use. A number that changes is likely to do so in every step."""
    return value is None or (type(value) is bool and key != "training")


def _joined(path: str, key: Any) -> str:
    return path if path.endswith("'s hooks") else f"{path}{key}".rstrip(".")
