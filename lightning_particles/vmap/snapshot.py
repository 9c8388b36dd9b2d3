"""The Python state of the module on which a step runs for all particles."""

import copy
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.attributes import DEPTH, is_record, layers, own_items, refill, same
from lightning_particles.replica.packing import ABSENT
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.vmap.edits import storage_of


class Snapshot:
    """Notices when a step changes Python state, and undoes it."""

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, list[Any], list[Any]]] = []
        self._tensors: list[tuple[str, Tensor, int, Tensor]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[str, Callable[[], Any], Callable[[Any], Any], Any]] = []
        # Most tables of hooks and of tensors' attributes are empty, and `any` checks all those at once.
        self._empty: list[dict[Any, Any]] = []
        self._empty_paths: list[str] = []
        self._seen = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
        for name, tensor in named_tensors(module):
            self._watch_table(f"{name}.", vars(tensor))
        self._module = module
        self._attributes = [(name, vars(layer), dict(vars(layer))) for name, layer in layers(module)]
        for name, layer in layers(module):
            self._watch_layer(f"{name}." if name else "", layer, DEPTH)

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
        for path, read, _, state in self._generators:
            if not same(read(), state):
                return path
        for path, tensor, version, _ in self._tensors:
            if pytorch.version(tensor) != version:
                return path
        return next((path for path, array, saved in self._arrays if not same(array, saved)), None)

    def share_caches(self, others: Sequence[nn.Module]) -> bool:
        """If the step only cached tensors in attributes, give the other particles copies, and return True."""
        changes = []
        for prefix, table, before in self._attributes:
            changes += [(prefix, table, before, key) for key in table if before.get(key, ABSENT) is not table[key]]
        values = [table[key] for _, table, _, key in changes]
        tensors = [each for value in values for each in (value if type(value) is tuple else [value])]
        tensors = [each for each in tensors if type(each) not in SCALARS]
        owned = {storage_of(tensor) for _, tensor in named_tensors(self._module)}
        if not tensors or not all(
            type(each) is Tensor and not each.requires_grad and storage_of(each) not in owned for each in tensors
        ):
            return False
        # Anything else that changed shows once these are taken back.
        for _, table, before, key in changes:
            if key in before:
                table[key] = before[key]
            else:
                del table[key]
        if self.changed() is not None:
            return False
        for (prefix, table, _, key), value in zip(changes, values, strict=True):
            table[key] = value
            for other in others:
                vars(other.get_submodule(prefix))[key] = copy.deepcopy(value)
        return True

    def restore(self) -> None:
        for table in self._empty:
            table.clear()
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
        if not depth:
            return
        for path, value in named:
            if type(value) not in SCALARS and id(value) not in self._seen:
                self._seen.add(id(value))
                self._watch(path, value, depth - 1)

    def _watch(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((path, value, pytorch.version(value), value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._arrays.append((path, value, value.copy()))
        elif access := state_access(value):
            read, write = access
            self._generators.append((path, read, write, read()))
        elif isinstance(value, nn.Module):
            self._watch_layer(f"{path}.", value, depth)
        elif isinstance(value, dict) or is_record(value):
            table = value if isinstance(value, dict) else vars(value)
            self._watch_table(f"{path}.", table)
            self._watch_all(((f"{path}.{key}", item) for key, item in table.items()), depth)
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value, [], list(value)))
            self._watch_all(((path, item) for item in value), depth)


def _joined(path: str, key: Any) -> str:
    return path if path.endswith("'s hooks") else f"{path}{key}".rstrip(".")


def state_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to read and write the state of a random generator."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return None
