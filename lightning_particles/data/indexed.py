"""A DataLoader over an indexable data set, taken apart so that any particle's batch can be fetched by its key."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from lightning_particles.data.batches import Batches
from lightning_particles.data.generators import Generators
from lightning_particles.data.orders import ListedOrders, is_stock, orders, sampler_of
from lightning_particles.data.split import Split, SplitOrders
from lightning_particles.population.keys import derive, seed_all

_CPU = torch.device("cpu")
WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def obstacle(loader: Any) -> str | None:
    """Why this loader cannot be rebuilt, or None."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is no single DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its data set is iterable"
    if type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} has its own __iter__"
    if not hasattr(sampler_of(loader), "__len__") or (loader.batch_size and not hasattr(loader.sampler, "__len__")):
        return "its sampler has no length"
    if not is_stock(loader) and ListedOrders(loader, [0], 0) != ListedOrders(loader, [0], 0):
        return "its sampler keeps a state of its own"
    return None


class IndexedBatches:
    """Serves an epoch for some streams: one for each local particle, or one for all.

    Nothing but persistent workers outlives an epoch, so each finds the loader as the user has left it.
    """

    def __init__(self, loader: DataLoader, seed: int, split: Split | None = None) -> None:
        self.loader = loader
        self.seed = seed
        self._split = split
        self._requests = _Requests()
        self._workers: DataLoader | None = None

    def epoch(self, epoch: int, start: int, streams: Sequence[int] | None) -> Iterator[Batches]:
        length = self._split.steps(self.loader) if self._split and streams else len(self.loader)
        return self.steps(epoch, range(start, length), streams)

    def steps(self, epoch: int, steps: Sequence[int], streams: Sequence[int] | None) -> Iterator[Batches]:
        keys = self._keys(epoch, streams)
        order = self._orders(keys, epoch, streams)
        memory = _InMemory(self.loader)
        if order.has_table and memory.applies():
            for done, step in enumerate(steps):
                if not memory.applies():  # The user has changed the data set in the middle of the epoch.
                    steps = steps[done:]
                    break
                rows = memory.rows(order.table(step).reshape(-1))
                if streams:
                    yield Batches(stacked=[each.unflatten(0, (len(keys), -1)) for each in rows])
                else:
                    yield Batches(rows)
            else:
                return
        fetched = self._fetch(
            ((derive(key, step), indices) for step in steps for key, indices in zip(keys, order.at(step), strict=True)),
            len(keys),
        )
        for _ in steps:
            batches = [next(fetched) for _ in keys]
            yield Batches(separate=batches) if streams else Batches(batches[0])

    def regrouped(self, groups: Sequence[Sequence[tuple[int, int]]]) -> list[Any]:
        """New batches from rows of the first shared epoch, each given by its step and its place in that batch."""
        (key,) = self._keys(0, None)
        order = orders(self.loader, [key], 0)
        indices = {step: order.at(step)[0] for step in sorted({step for group in groups for step, _ in group})}
        requests = [[indices[step][row] for step, row in group] for group in groups]
        return list(self._fetch((derive(key, "regrouped", place), each) for place, each in enumerate(requests)))

    def _orders(self, keys: Sequence[int], epoch: int, streams: Sequence[int] | None) -> Any:
        if self._split and streams:
            return SplitOrders(self.loader, self._split, streams, self.seed, epoch)
        return orders(self.loader, keys, epoch)

    def _keys(self, epoch: int, streams: Sequence[int] | None) -> list[int]:
        return [derive(self.seed, "data", epoch, stream) for stream in streams or [-1]]

    def _fetch(self, requests: Iterable[tuple[int, Any]], per_step: int = 1) -> Iterator[Any]:
        """One set of workers serves all particles. It loads as many steps ahead as it would for one model."""
        loader = self.loader
        if not loader.num_workers and not loader.pin_memory:
            return map(_KeyedFetch(loader).__getitem__, requests)
        options = {name: getattr(loader, name) for name in WORKER_OPTIONS}
        options["prefetch_factor"] = loader.prefetch_factor and loader.prefetch_factor * per_step
        is_short = self._workers is not None and (self._workers.prefetch_factor or 0) < (
            options["prefetch_factor"] or 0
        )
        if self._workers is None or is_short or not loader.persistent_workers:
            self._workers = DataLoader(
                _KeyedFetch(loader),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                generator=torch.Generator().manual_seed(self.seed),
                **options,
            )
        self._requests.items = requests
        return iter(self._workers)


class _Requests:
    """A sampler that is given each epoch's items."""

    items: Any = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _KeyedFetch:
    """Fetches and collates one batch under its key, so that augmentation does not depend on the worker."""

    _dataset: Any
    _collate: Any
    _batched: bool
    _generators: Generators | None

    def __init__(self, loader: DataLoader) -> None:
        batched = loader.batch_sampler is not None
        # `__setattr__` would pass these on to the data set.
        vars(self).update(_dataset=loader.dataset, _collate=loader.collate_fn, _batched=batched, _generators=None)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn reaches the data set through get_worker_info().dataset.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        key, indices = request
        # Looked for only now, since a worker has copies of them, and its worker_init_fn may have made others.
        generators = self._generators or Generators(self._dataset, self._collate)
        vars(self)["_generators"] = generators
        seed_all(key, _CPU)
        with generators.keyed(key):
            if not self._batched:
                return self._collate(self._dataset[indices])
            together = getattr(self._dataset, "__getitems__", None)
            return self._collate(together(indices) if together else [self._dataset[index] for index in indices])


class _InMemory:
    """A plain TensorDataset, or subsets of one, which can be indexed for all particles at once."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._collate = loader.collate_fn
        self._converted: dict[int, tuple[Any, Tensor]] = {}

    def applies(self) -> bool:
        dataset = self._loader.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        plain = type(dataset) is TensorDataset and all(isinstance(each, Tensor) for each in dataset.tensors)
        return plain and self._collate is default_collate

    def rows(self, indices: Tensor) -> list[Tensor]:
        dataset: Any = self._loader.dataset
        while type(dataset) is Subset:
            indices = self._through(dataset, indices)
            dataset = dataset.dataset
        return [each.index_select(0, indices.to(each.device, non_blocking=each.is_cuda)) for each in dataset.tensors]

    def _through(self, subset: Any, places: Tensor) -> Tensor:
        """The indices in a subset's data set of some places in the subset."""
        known = self._converted.get(id(subset))
        chosen = subset.indices
        if known is None or known[0] is not chosen:
            # A range of millions would become as many Python integers on its way to a tensor.
            ranged = isinstance(chosen, range)
            table = torch.arange(chosen.start, chosen.stop, chosen.step) if ranged else torch.as_tensor(chosen)
            known = chosen, table.long()
            self._converted[id(subset)] = known
        indices = known[1][places]
        return indices.where(indices >= 0, indices + len(subset.dataset))


def _unchanged(batch: Any) -> Any:
    return batch
