"""The Python state of the module on which a step runs for all particles."""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_particles.replica.attributes import DEPTH, SCALARS, is_record, layers, own_items, same
from lightning_particles.runtime import pytorch


class Snapshot:
    """Notices when a step changes Python state, and undoes it."""

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, list[Any], list[Any]]] = []
        self._tensors: list[tuple[str, Tensor, int, Tensor]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._seen = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
        for name, layer in layers(module):
            self._watch_layer(f"{name}." if name else "", layer, DEPTH)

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
        self._watch_all(((prefix + key, value) for key, value in own_items(vars(layer))), depth)

    def _watch_all(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        for path, value in named:
            if depth and type(value) not in SCALARS and id(value) not in self._seen:
                self._seen.add(id(value))
                self._watch(path, value, depth - 1)

    def _watch(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((path, value, pytorch.version(value), value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._arrays.append((path, value, value.copy()))
        elif isinstance(value, nn.Module):
            self._watch_layer(f"{path}.", value, depth)
        elif isinstance(value, dict) or is_record(value):
            table = value if isinstance(value, dict) else vars(value)
            self._containers.append((f"{path}.", table, list(table), list(table.values())))
            self._watch_all(((f"{path}.{key}", item) for key, item in table.items()), depth)
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value, [], list(value)))
            self._watch_all(((path, item) for item in value), depth)
