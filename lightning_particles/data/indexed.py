"""A DataLoader over an indexable data set, taken apart so that any particle's batch can be fetched by its key."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive, keyed, seed_all

_CPU = torch.device("cpu")
Order = Sequence[Any]  # one epoch's batches, each a sequence of indices


def obstacle(loader: Any) -> str | None:
    """Why this loader cannot be rebuilt, or None."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is no single DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its data set is iterable"
    if type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} has its own __iter__"
    if not hasattr(_sampler(loader), "__len__") or (loader.batch_size and not hasattr(loader.sampler, "__len__")):
        return "its sampler has no length"
    if not _is_stock(loader) and _listed(loader, 0, 0) != _listed(loader, 0, 0):
        return "its sampler keeps a random state of its own"
    return None


def shuffles(loader: DataLoader) -> bool:
    if _is_stock(loader):
        return type(loader.sampler) is RandomSampler
    first = _listed(loader, 0, 0)
    return any(_listed(loader, key, 0) != first for key in range(1, 5))


class IndexedBatches:
    """Serves an epoch for some streams: one for each local particle, or one for all."""

    def __init__(self, loader: DataLoader, seed: int) -> None:
        self._loader, self._seed = loader, seed
        self._in_memory = _in_memory(loader)
        self._requests = _Requests()
        self._workers: DataLoader | None = None

    def epoch(self, epoch: int, start: int, streams: Sequence[int] | None) -> Iterator[Batches]:
        keys = [derive(self._seed, "data", epoch, stream) for stream in streams or [-1]]
        steps = range(start, len(self._loader))
        if self._in_memory is not None:
            tensors, positions = self._in_memory
            table = torch.stack([self._permutation(key) for key in keys])
            chunks = _Chunks(table if positions is None else positions[table], self._loader.batch_size or 1)
            for step in steps:
                indices = chunks[step].reshape(-1)
                rows = [each.index_select(0, indices.to(each.device)) for each in tensors]
                yield (
                    Batches(stacked=[each.unflatten(0, (len(keys), -1)) for each in rows]) if streams else Batches(rows)
                )
            return
        orders = [self._order(key, epoch) for key in keys]
        # A sampler that buckets by length can give streams a different count; a short one starts over.
        self._requests.items = (
            (derive(key, step), _as_list(order[step % len(order)]))
            for step in steps
            for key, order in zip(keys, orders, strict=True)
        )
        fetched = iter(self._fetcher())
        for _ in steps:
            batches = [next(fetched) for _ in keys]
            yield Batches(separate=batches) if streams else Batches(batches[0])

    def _order(self, key: int, epoch: int) -> Order:
        loader = self._loader
        if not _is_stock(loader):
            return _listed(loader, key, epoch)
        return _Chunks(self._permutation(key), loader.batch_size or 1)

    def _permutation(self, key: int) -> Tensor:
        size, shuffled = len(self._loader.dataset), shuffles(self._loader)  # type: ignore[arg-type]
        return torch.randperm(size, generator=torch.Generator().manual_seed(key)) if shuffled else torch.arange(size)

    def _fetcher(self) -> Iterable[Any]:
        """One set of workers serves all particles."""
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(_KeyedFetch(self._loader).__getitem__, self._requests)
        if self._workers is None:
            names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
            options = {name: getattr(self._loader, name) for name in (*names, "prefetch_factor", "persistent_workers")}
            self._workers = DataLoader(
                _KeyedFetch(self._loader),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                generator=torch.Generator().manual_seed(self._seed),
                **options,
            )
        return self._workers


class _Chunks(Sequence[Tensor]):
    """The batches along the last axis of some indices."""

    def __init__(self, indices: Tensor, size: int) -> None:
        self._indices, self._size = indices, size

    def __len__(self) -> int:
        return -(-self._indices.shape[-1] // self._size)

    def __getitem__(self, step: Any) -> Any:
        return self._indices[..., step * self._size : (step + 1) * self._size]


class _Requests:
    """A sampler that is given each epoch's items."""

    items: Any = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _KeyedFetch:
    """Fetches and collates one batch under its key, so that augmentation does not depend on the worker."""

    def __init__(self, loader: DataLoader) -> None:
        self._dataset, self._collate, self._batched = (
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
        )

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn reaches the data set through get_worker_info().dataset.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in ("_dataset", "_collate", "_batched")
        object.__setattr__(self, name, value) if own else setattr(self._dataset, name, value)

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        key, indices = request
        seed_all(key, _CPU)
        if not self._batched:
            return self._collate(self._dataset[indices])
        together = getattr(self._dataset, "__getitems__", None)
        return self._collate(together(indices) if together else [self._dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch


def _as_list(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, Tensor) else indices


def _sampler(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _is_stock(loader: DataLoader) -> bool:
    """Whether the loader was made with `batch_size` and `shuffle` alone."""
    sampler: Any = loader.sampler
    if type(loader.batch_sampler) is not BatchSampler or loader.batch_size is None:
        return False
    if type(sampler) is RandomSampler and sampler.replacement:
        return False
    return type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]


def _listed(loader: DataLoader, key: int, epoch: int) -> list[Any]:
    """One pass of the user's own sampler, with all the randomness that can be reached set by the key."""
    outer = _sampler(loader)
    with keyed(key, _CPU):
        for sampler in (outer, getattr(outer, "sampler", None)):
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(key)
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        return [item.tolist() if hasattr(item, "tolist") else item for item in outer]


def _in_memory(loader: DataLoader) -> tuple[tuple[Tensor, ...], Tensor | None] | None:
    """The tensors of a plain TensorDataset, which can be indexed for all particles at once, and a subset's rows."""
    dataset, positions = loader.dataset, None
    while type(dataset) is Subset:
        indices = torch.as_tensor(dataset.indices, dtype=torch.int64) % len(dataset.dataset)  # type: ignore[arg-type]
        dataset, positions = dataset.dataset, indices if positions is None else indices[positions]
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate and _is_stock(loader):
        return dataset.tensors, positions
    return None
