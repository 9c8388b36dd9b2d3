"""The order in which each stream goes through an epoch."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning_particles.data.generators import Generators
from lightning_particles.population.keys import derive, keyed

_CPU = torch.device("cpu")
# Up to this many rows, a stream holds its whole permutation.
_TABLE_ROWS = 1 << 16
# The indices that are computed at a time for longer data, over all streams.
_BLOCK = 1 << 15
_ROUNDS = 6


def sampler_of(loader: DataLoader) -> Any:
    """What yields the loader's requests: batches of indices, or single ones if it does not batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def is_stock(loader: DataLoader) -> bool:
    """Whether the loader's batches are those that `batch_size` and `shuffle` give."""
    if type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def shuffles(loader: DataLoader, epoch: int) -> bool:
    if is_stock(loader):
        return type(sampler_of(loader).sampler) is RandomSampler
    first = ListedOrders(loader, [0], epoch)
    return any(ListedOrders(loader, [key], epoch) != first for key in range(1, 5))


def orders(loader: DataLoader, keys: Sequence[int], epoch: int) -> "StockOrders | ListedOrders":
    return StockOrders(loader, keys) if is_stock(loader) else ListedOrders(loader, keys, epoch)


class StockOrders:
    """A permutation for each key, or the rows in turn. Its memory does not grow with the data."""

    has_table = True

    def __init__(self, loader: DataLoader, keys: Sequence[int]) -> None:
        batcher = sampler_of(loader)
        self._keys = keys
        self._rows = len(batcher.sampler)
        self._batch_size = batcher.batch_size
        self._shuffled = shuffles(loader, 0)
        # The block holds each stream's indices from the place `_first` on.
        self._first = 0
        self._block = torch.empty(len(keys), 0, dtype=torch.int64)
        if self._shuffled and self._rows <= _TABLE_ROWS:
            self._block = torch.empty(len(keys), self._rows, dtype=torch.int32)
            for row, key in zip(self._block, keys, strict=True):
                torch.randperm(self._rows, generator=torch.Generator().manual_seed(key), out=row)
        elif self._shuffled:
            self._round_keys = np.array([[derive(key, index) for key in keys] for index in range(_ROUNDS)], np.uint64)

    def table(self, step: int) -> Tensor:
        """The indices of one step, as `[streams, batch size]`."""
        start = step * self._batch_size
        stop = min(start + self._batch_size, self._rows)
        if start < self._first or stop > self._first + self._block.shape[1]:
            places = np.arange(start, min(max(stop, start + _BLOCK // len(self._keys)), self._rows))
            block = _permuted(places, self._rows, self._round_keys) if self._shuffled else places
            self._first = start
            self._block = torch.from_numpy(block).expand(len(self._keys), -1)
        return self._block[:, start - self._first : stop - self._first]

    def at(self, step: int) -> list[Any]:
        return self.table(step).tolist()


class ListedOrders:
    """A pass of the user's own sampler for each key, with all the randomness that can be reached set by that key."""

    has_table = False

    def __init__(self, loader: DataLoader, keys: Sequence[int], epoch: int) -> None:
        outer = sampler_of(loader)
        generators = Generators(outer)
        self._passes = []
        for key in keys:
            with keyed(key, _CPU), generators.keyed(key):
                for sampler in (outer, getattr(outer, "sampler", None)):
                    if set_epoch := getattr(sampler, "set_epoch", None):
                        set_epoch(epoch)
                self._passes.append([_packed(request) for request in outer])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedOrders) and self._passes == other._passes

    def at(self, step: int) -> list[Any]:
        # A sampler that buckets by length can give streams a different count; a short one starts over.
        requests = [each[step % len(each)] for each in self._passes]
        return [each.tolist() if isinstance(each, array) else each for each in requests]


def _packed(request: Any) -> Any:
    """A list of Python's integers takes nine times the memory."""
    if hasattr(request, "tolist"):
        request = request.tolist()
    if type(request) is list and all(type(index) is int and 0 <= index < 1 << 32 for index in request):
        return array("I", request)
    return request


def _permuted(places: np.ndarray, size: int, round_keys: np.ndarray) -> np.ndarray:
    """Where a keyed bijection of `range(size)` sends some places, for each column of the keys.

    A Feistel network permutes the next power of two, and is applied again to whatever lands beyond the size.
    """
    bits = (size - 1).bit_length()
    streams = round_keys.shape[1]
    values = _feistel(np.tile(places.astype(np.uint64), (streams, 1)), bits, round_keys[:, :, None]).reshape(-1)
    beyond = np.flatnonzero(values >= size)
    while len(beyond):
        again = _feistel(values[beyond], bits, round_keys[:, beyond // len(places)])
        values[beyond] = again
        beyond = beyond[again >= size]
    return values.view(np.int64).reshape(streams, -1)


def _feistel(values: np.ndarray, bits: int, round_keys: np.ndarray) -> np.ndarray:
    low_bits = bits // 2
    halves = [(values >> np.uint64(low_bits), bits - low_bits), (values & np.uint64((1 << low_bits) - 1), low_bits)]
    for index, key in enumerate(round_keys):
        target, width = halves[index % 2]
        source, _ = halves[1 - index % 2]
        mixed = (source ^ key) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        target ^= mixed >> np.uint64(64 - width)
    return halves[0][0] << np.uint64(low_bits) | halves[1][0]
