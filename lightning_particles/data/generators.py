"""The random generators that a data set, a sampler or a collate function keeps for itself."""

import pickle
import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_particles.population.keys import derive
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime import graph
from lightning_particles.runtime.namespaces import TRAINERS

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (str, bytes, int, float, type(None), Tensor, np.ndarray, ModuleType, Logger, random.SystemRandom)
# A walk through these would reach the whole fit.
_TRAINERS = (*TRAINERS, TrainerProxy)
# A longer container is taken to hold data, and is judged by its first item.
_LONG = 64
_DEEPEST = 40


class Generators:
    """All that can be reached from some objects, through attributes, containers, closures and globals."""

    def __init__(self, *roots: Any) -> None:
        self._found: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._visit(roots, 0)
        del self._seen
        # Those that were seeded alike, as for an image and its mask, must go on drawing alike.
        places: dict[bytes, int] = {}
        self._places = [places.setdefault(_fingerprint(each), place) for place, each in enumerate(self._found)]

    def keyed(self, key: int) -> "KeyedGenerators":
        return KeyedGenerators(self._found, [derive(key, "own generator", place) for place in self._places])

    def _visit(self, parts: Iterable[Any], depth: int) -> None:
        for part in parts:
            if isinstance(part, _OPAQUE + _TRAINERS) or id(part) in self._seen or depth > _DEEPEST:
                continue
            self._seen[id(part)] = part
            if isinstance(part, _KINDS):
                self._found.append(part)
                continue
            if isinstance(part, list | tuple | dict):
                self._visit_items(part.values() if isinstance(part, dict) else part, depth + 1)
            self._visit(_children(part), depth + 1)

    def _visit_items(self, items: Any, depth: int) -> None:
        before = len(self._found)
        head = list(islice(items, 1))
        self._visit(head, depth)
        if len(items) <= _LONG or len(self._found) > before or isinstance(head[0], Dataset) or callable(head[0]):
            self._visit(items, depth)


class KeyedGenerators:
    """Inside its block the generators follow the keys, and outside it they are as their owner left them.

    A later block goes on where the one before it ended.
    """

    def __init__(self, generators: Sequence[Any], keys: Sequence[int]) -> None:
        self._generators = generators
        self._keys = keys
        # The states that are not in use: the owner's inside the block, and ours outside it.
        self._other: list[Any] | None = None

    def __enter__(self) -> None:
        if self._other is not None:
            self._swap()
            return
        self._other = [_state(each) for each in self._generators]
        for generator, key in zip(self._generators, self._keys, strict=True):
            _seed(generator, key)

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        states = self._other or []
        self._other = [_state(each) for each in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            _set_state(generator, state)


def _children(part: Any) -> list[Any]:
    """Where to look besides a container's items. A generator's seed follows from its place in this order."""
    if isinstance(part, type):
        members = [each for base in part.__mro__ for each in vars(base).values()]
        named = [value for each in members if isinstance(each, FunctionType) for value in _global_generators(each)]
        return [each for each in members if isinstance(each, _KINDS)] + named
    if isinstance(part, FunctionType | MethodType | partial):
        found = [child for _, _, child in graph.captured(part)]
        return found + _global_generators(part) if isinstance(part, FunctionType) else found
    return [*graph.attributes(part).values(), *(child for _, child in graph.slots(part)), type(part)]


def _global_generators(function: FunctionType) -> list[Any]:
    """The generators that a function names. Following its other globals would reach the whole program."""
    return [each for each in graph.named_globals(function).values() if isinstance(each, _KINDS)]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        bit_generator = getattr(np.random, _state(generator)["bit_generator"])
        _set_state(generator, bit_generator(key).state)


def _fingerprint(generator: Any) -> bytes:
    state = _state(generator)
    return pickle.dumps(state.numpy() if isinstance(state, Tensor) else state)
