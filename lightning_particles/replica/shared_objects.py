"""What all copies of a module share, such as the data module: their edits to it must count once."""

import logging
import math
import operator
from collections import deque
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.parts import storage_of
from lightning_particles.runtime import graph, pytorch
from lightning_particles.runtime.namespaces import LOGGERS, TRAINERS

# Up to this many items, a container or an array is backed up. Of a larger one, only growth can be undone.
_SMALL = 4096
# The items of a longer container are not looked into.
_WIDTH = 64
_DEPTH = 4


class OfOneCopy:
    """What derives from this belongs to one copy of the module, whoever holds it."""


_FOREIGN = (OfOneCopy, type, ModuleType, FunctionType, nn.Module, *TRAINERS, *LOGGERS, logging.Logger)
Place = tuple[Any, ...]
Edits = dict[Place, Any]


class SharedObjects:
    """A record of the containers and arrays that some roots reach, each under the keys that lead to it.

    The tensors of `model` are left out.
    """

    def __init__(self, roots: Mapping[str, Any], model: nn.Module | None = None) -> None:
        self._model = model
        self.objects: dict[Place, Any] = {}
        self._backups: dict[Place, Any] = {}
        self._seen: set[int] = set()
        self._visit((), roots.items(), _DEPTH)

    def undo(self) -> tuple[Edits, Place | None]:
        """Put everything back. Return what it had become, and the place of an edit that cannot be undone."""
        edits: Edits = {}
        stuck = None
        for place, backup in self._backups.items():
            body = _body(self.objects[place])
            if isinstance(backup, int):
                if _mark(body) == backup:
                    continue
                if isinstance(body, Tensor | dict | set) or len(body) < backup:
                    stuck = place
                else:
                    appended = [body.pop() for _ in range(len(body) - backup)]
                    edits[place] = _Tail(reversed(appended))
            elif not _alike(body, backup):
                edits[place] = _delta(body, backup) if isinstance(body, dict) else _copy(body)
                _fill(body, backup)
        return edits, stuck

    def apply(self, edits: Edits) -> None:
        for place, content in edits.items():
            body = _body(self.objects[place])
            if isinstance(body, dict):
                _fill(body, {key: value for key, value in (body | content).items() if value is not ABSENT})
            elif isinstance(content, _Tail):
                body.extend(content)
            else:
                _fill(body, content)

    @cached_property
    def _storages(self) -> set[int]:
        return set() if self._model is None else {storage_of(each) for _, each in named_tensors(self._model)} - {0}

    def _visit(self, above: Place, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for key, item in items:
            if type(item) in graph.SCALARS or id(item) in self._seen or isinstance(item, _FOREIGN):
                continue
            if isinstance(item, Tensor) and storage_of(item) in self._storages:
                continue
            self._seen.add(id(item))
            place = (*above, key)
            self.objects[place] = item
            body = _body(item)
            if isinstance(body, Tensor | np.ndarray):
                if math.prod(body.shape) <= _SMALL:
                    self._backups[place] = _copy(body)
                elif isinstance(body, Tensor):
                    self._backups[place] = _mark(body)
            elif isinstance(body, dict | list | deque | set | tuple):
                if not isinstance(body, tuple):
                    self._backups[place] = _copy(body) if len(body) <= _SMALL else _mark(body)
                if depth and len(body) <= _WIDTH and not isinstance(body, set):
                    self._visit(place, graph.items(body), depth - 1)


class _Tail(list[Any]):
    """What was appended to a long sequence."""


def _body(item: Any) -> Any:
    """Where an object keeps its content: in itself, or in its `__dict__`."""
    contains = isinstance(item, Tensor | np.ndarray | dict | list | deque | set | tuple)
    return item if contains else getattr(item, "__dict__", None)


def _mark(body: Any) -> int:
    """A number that tells of edits to something too large to copy."""
    return pytorch.version(body) if isinstance(body, Tensor) else len(body)


def _copy(body: Any) -> Any:
    if isinstance(body, Tensor):
        return body.detach().clone()
    return dict(body) if isinstance(body, dict) else copy(body)


def _alike(body: Any, backup: Any) -> bool:
    if isinstance(body, Tensor | np.ndarray | set):
        return attributes.same(body, backup)
    if isinstance(body, dict):
        body, backup = body.values(), backup.values()
    return len(body) == len(backup) and all(map(operator.is_, body, backup))


def _delta(now: dict[Any, Any], then: dict[Any, Any]) -> dict[Any, Any]:
    return {key: now.get(key, ABSENT) for key in then | now if now.get(key, ABSENT) is not then.get(key, ABSENT)}


def _fill(body: Any, content: Any) -> None:
    if isinstance(body, Tensor | np.ndarray):
        with torch.no_grad():
            body[...] = content
    else:
        attributes.refill(body, content)
