"""The batches of a cross-validation: each particle trains on its fold's rows, and all take equally many steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_particles.data.batches import Batches
from lightning_particles.data.folds import Partition
from lightning_particles.data.indexed import WORKER_OPTIONS, IndexedBatches, obstacle
from lightning_particles.data.loader import KeyedLoader
from lightning_particles.data.orders import sampler_of
from lightning_particles.data.sample import spread
from lightning_particles.data.split import Split
from lightning_particles.data.streams import unsharded
from lightning_particles.population.keys import derive
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.trees import tensors_in

_SAMPLERS = (SequentialSampler, RandomSampler, WeightedRandomSampler)
_SOME_ROWS = 8
# Limits on a batch of held-out rows that is larger than those of training.
_LARGEST_MULTIPLE, _MOST_ROWS, _MOST_BYTES = 16, 512, 1 << 18


class Stream(NamedTuple):
    """The particles of a fold that have the same `number` get the same batches."""

    fold: int
    number: int


def check_loader(loader: Any) -> None:
    """Refuse a loader that cannot be rebuilt over some of its rows."""
    dataset = getattr(loader, "dataset", None)
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if not isinstance(loader, DataLoader) or not is_indexed or type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"folds needs a training loader whose data set can be indexed, but {obstacle(loader) or 'it has no length'}"
            "; pass one DataLoader over a data set with __getitem__ and __len__."
        )
    if not len(loader.dataset):  # type: ignore[arg-type]
        raise ValueError("The training data set is empty, so it has no rows for folds; give it data.")
    batcher = loader.batch_sampler
    sampler: Any = batcher.sampler if type(batcher) is BatchSampler else batcher
    covered = getattr(sampler, "weights", getattr(sampler, "data_source", ()))
    if type(sampler) not in _SAMPLERS or len(covered) != len(loader.dataset):  # type: ignore[arg-type]
        what = "batch_size=None" if sampler is None else f"the {type(sampler).__name__}"
        raise ValueError(
            f"folds cannot apply {what} of the training loader to each fold's rows; use batch_size with shuffle=True, "
            "shuffle=False or a WeightedRandomSampler over the whole data set. To use some rows only, pass a Subset."
        )


def over_rows(loader: DataLoader, rows: Tensor, batch_size: int | None = None) -> DataLoader:
    """A loader like this one that gives those rows in order."""
    batch_size = batch_size or sampler_of(loader).batch_size
    options: dict[str, Any] = {"batch_size": batch_size, "collate_fn": loader.collate_fn}
    if not loader.num_workers:
        return DataLoader(Subset(loader.dataset, rows.tolist()), **options)
    # A worker_init_fn expects to find the user's own data set.
    options |= {name: getattr(loader, name) for name in WORKER_OPTIONS} | {"persistent_workers": False}
    return DataLoader(loader.dataset, sampler=rows.tolist(), **options)


def some_rows(loader: DataLoader) -> list[Any]:
    """A few from all over the data set, in batches. It reseeds the global generators."""
    rows = torch.tensor(spread(len(loader.dataset), _SOME_ROWS))  # type: ignore[arg-type]
    return [each.shared for each in IndexedBatches(over_rows(loader, rows), 0).epoch(0, 0, None)]


def held_out_batch_size(loader: DataLoader, sample: list[Any]) -> int:
    """The loader's, or a multiple if its batches are so small that calls would cost more than their arithmetic."""
    size = sampler_of(loader).batch_size
    sampled_bytes = sum(each.nbytes for each in tensors_in(sample) if not each.is_sparse)
    rows = min(_MOST_ROWS, _MOST_BYTES * _SOME_ROWS // sampled_bytes) if sampled_bytes else 0
    return size * min(max(rows // size, 1), _LARGEST_MULTIPLE)


class _Orders:
    """Each stream's rows for an epoch."""

    has_table = True

    def __init__(self, rows: Sequence[Tensor], batch_size: int) -> None:
        self._batches = torch.stack(list(rows)).split(batch_size, 1)

    def table(self, step: int) -> Tensor:
        return self._batches[step]

    def at(self, step: int) -> list[Any]:
        return self._batches[step].tolist()


def _order(sampler: Any, rows: Tensor, key: int, length: int) -> Tensor:
    """A fold that has fewer rows than that starts over."""
    generator = torch.Generator().manual_seed(key)
    passes = [_one_pass(sampler, rows, generator)]
    passes += [_one_pass(sampler, rows, generator) for _ in range((length - 1) // len(passes[0]))]
    return rows[torch.cat(passes)[:length]].int()


def _draws(sampler: Any, rows: Tensor) -> int:
    """A fold's share of those of the sampler."""
    whole = len(sampler.weights if type(sampler) is WeightedRandomSampler else sampler.data_source)
    return math.ceil(len(sampler) * len(rows) / whole)


def _one_pass(sampler: Any, rows: Tensor, generator: torch.Generator) -> Tensor:
    """The places among these rows that the sampler would give, had it been made for them."""
    if type(sampler) is SequentialSampler:
        return torch.arange(len(rows))
    if type(sampler) is WeightedRandomSampler:
        weights = sampler.weights[rows]
        count = _draws(sampler, rows) if sampler.replacement else min(_draws(sampler, rows), int((weights > 0).sum()))
        return torch.multinomial(weights, count, sampler.replacement, generator=generator)
    if sampler.replacement:
        return torch.randint(len(rows), (len(rows),), generator=generator)
    return torch.randperm(len(rows), generator=generator)


class FoldBatches(IndexedBatches):
    """Its streams are `Stream`s. Without any, it serves the first fold.

    Attributes:
        length: The batches of an epoch.
    """

    def __init__(self, loader: DataLoader, seed: int, partition: Partition, split: Split | None = None) -> None:
        super().__init__(loader, seed, split)
        batcher = sampler_of(loader)
        self._train_rows = [train for train, _ in partition.pairs]
        longest = max(_draws(batcher.sampler, rows) for rows in self._train_rows)
        self._draws = math.ceil(longest / (split.total if split else 1))
        self.length = len(BatchSampler(range(self._draws), batcher.batch_size, batcher.drop_last))
        if not self.length:
            raise ValueError(
                f"A fold gives each particle at most {self._draws} training rows, which is too few for batch_size="
                f"{batcher.batch_size} with drop_last=True; lower batch_size."
            )

    def epoch(self, epoch: int, start: int, streams: Any) -> Iterator[Batches]:
        return self.steps(epoch, range(start, self.length), streams)

    def _orders(self, keys: Sequence[int], epoch: int, streams: Any) -> _Orders:
        batcher, split, streams = sampler_of(self.loader), self._split, streams or [Stream(0, 0)]

        @cache
        def order(fold: int, key: int, shares: int = 1) -> Tensor:
            return _order(batcher.sampler, self._train_rows[fold], key, shares * self._draws)

        if split is None:
            return _Orders([order(each.fold, key) for each, key in zip(streams, keys, strict=True)], batcher.batch_size)
        shares, key = split.shares([each.number for each in streams], epoch), derive(self.seed, "data", epoch)
        pairs = zip(streams, shares, strict=True)
        rows = [order(each.fold, derive(key, each.fold), split.total)[share :: split.total] for each, share in pairs]
        return _Orders(rows, batcher.batch_size)


class FoldLoader(KeyedLoader):
    """Has the user's loader, of all rows, as its `loader`.

    Args:
        streams: Gives those of this rank's particles. They change when architectures are pruned.
        batches: The swarm's argument. It applies within each fold, and so does `split`.
    """

    _indexed: Any

    def __init__(
        self, partition: Partition, streams: Callable[[], Any], batches: str, split: Split | None, **others: Any
    ) -> None:
        super().__init__(streams=None, **others)
        self._indexed = FoldBatches(self.loader, self._seed, partition, split)
        self._partition, self._length = partition, self._indexed.length
        self._current_streams = streams
        self._batches = batches
        self._epoch = 0
        self._source: Iterator[Batches] = iter(())

    def __len__(self) -> int:
        return self._length

    def of_fold(self, fold: int) -> "OneFold":
        return OneFold(self, self._partition.pairs[fold][0])

    def has_own_batches(self) -> bool:
        shuffles = type(sampler_of(self.loader).sampler) is not SequentialSampler
        return self._batches == "split" or (self._batches == "own" and shuffles)

    def take(self, batch: Any, batch_idx: int) -> Batches:
        if self._streams is not self._current_streams():  # this batch was fetched for particles of other folds
            self._begin_at(batch_idx)
            self._waiting = {batch_idx: self._ready_to_copy(next(self._source))}
            batch = self._transferred(self._waiting[batch_idx], self._streams or (), batch_idx).of(0)
        return super().take(batch, batch_idx)

    def close(self) -> None:
        super().close()
        self._current_streams, self._source = tuple, iter(())

    def _served(self, indexed: IndexedBatches, epoch: int, start: int) -> Iterator[Batches]:
        if not self._compared:
            self._compare(indexed)
        self._epoch = epoch
        self._begin_at(start)
        return (next(self._source) for _ in range(start, len(self)))

    def _begin_at(self, batch_idx: int) -> None:
        self._streams = self._current_streams()
        self._source = unsharded(self._trainer, self._indexed.epoch(self._epoch, batch_idx, self._streams))


class OneFold:
    """What the model finds as `trainer.train_dataloader`. It has the training rows of its own fold, in order."""

    def __init__(self, loader: FoldLoader, rows: Tensor) -> None:
        self._loader, self._rows = loader, rows

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own() if name in ("sampler", "batch_sampler") else self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._own())

    @property
    def dataset(self) -> Subset:
        return Subset(self._loader.dataset, self._own_rows().tolist())

    def _own(self) -> DataLoader:
        return over_rows(self._loader.loader, self._own_rows())

    def _own_rows(self) -> Tensor:
        if pytorch.transform_level() is not None:
            raise RuntimeError("the rows of trainer.train_dataloader differ from fold to fold")
        return self._rows
