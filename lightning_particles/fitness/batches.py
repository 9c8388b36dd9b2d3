"""The fixed batches on which the fitness is measured."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from lightning_particles.data.indexed import IndexedBatches, obstacle
from lightning_particles.data.ranks import as_only_rank, digest_of
from lightning_particles.data.sample import Sample, batch_limit, sample_indexed, sample_stream
from lightning_particles.data.streams import as_one_loader, keyed_pass, unsharded
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import CombinedLoader, Trainer, extract_batch_size, sized_len
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import fresh

# A validation loader without a length is read this far. One that Lightning never runs may be endless.
_LONGEST_STREAM = 10_000


@dataclass(frozen=True)
class FitnessBatch:
    """`loader` is None unless there are several validation loaders. `fold` is the one that holds it out, if any."""

    data: Any
    index: int = 0
    loader: int | None = None
    size: int = 1
    fold: int = 0


def validation_batches(trainer: Trainer, loaders: Any, count: int | None) -> list[FitnessBatch]:
    """Up to `count` batches that stand for each loader. Their draws follow from PyTorch's global generator."""
    seed = _drawn_seed()
    batches = []
    for position, part in _parts(trainer, loaders):
        with as_only_rank(trainer):
            sample = part.sample(seed, count)
        if sample.gap and trainer.is_global_zero:
            console.info(
                f"The fitness batches of the validation loader {sample.gap}. If they do not stand for all the data, "
                "raise fitness_batches."
            )
        batches += [_prepared(trainer, batch, index, position) for index, batch in sample.batches]
    return batches


def every_validation_batch(trainer: Trainer, loaders: Any) -> Iterator[FitnessBatch]:
    """The batches that Lightning's validation would run, each loaded when it is asked for.

    Loading reseeds the global generators, from a number that this draws from PyTorch's.
    """
    seed = _drawn_seed()
    return (
        _prepared(trainer, batch, index, position)
        for position, part in _parts(trainer, loaders)
        for index, batch in enumerate(part.read(seed))
    )


def prepared(trainer: Trainer, items: Iterable[Any], loader: int | None = None) -> list[FitnessBatch]:
    """Move batches to the device."""
    return [_prepared(trainer, item, index, loader) for index, item in enumerate(items)]


def digest(batches: list[FitnessBatch]) -> str:
    return digest_of([batch.data for batch in batches])


class _Part:
    """What validation goes through under one `dataloader_idx`: a loader, or several that are read side by side."""

    def __init__(self, trainer: Trainer, loader: Any) -> None:
        self._trainer = trainer
        self._loader = loader
        self._combined = as_one_loader(loader)
        leaves = self._combined.flattened
        if any(isinstance(leaf, Iterator) for leaf in leaves):
            raise TypeError("The validation loader is an iterator, which scoring would use up; pass a DataLoader.")
        limits = [batch_limit(sized_len(leaf), trainer.limit_val_batches) for leaf in leaves]
        self._combined.limits = [math.inf if limit is None else limit for limit in limits]
        self._limit = None if None in limits else max(limit or 0 for limit in limits)

    def read(self, seed: int) -> Iterator[Any]:
        if obstacle(self._loader):
            return self._in_order(seed)
        steps = IndexedBatches(self._loader, seed).steps(0, range(self._limit or 0), None)
        return (batches.shared for batches in unsharded(self._trainer, steps))

    def sample(self, seed: int, count: int | None) -> Sample:
        if obstacle(self._loader):
            return sample_stream(lambda: self._in_order(seed), self._loader, count, self._limit or _LONGEST_STREAM)
        return sample_indexed(IndexedBatches(self._loader, seed), self._limit or 0, count, None)

    def _in_order(self, seed: int) -> Iterator[Any]:
        return islice(keyed_pass(self._trainer, self._combined, seed, 0), self._limit)


def _parts(trainer: Trainer, loaders: Any) -> list[tuple[int | None, _Part]]:
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders, "sequential")
    if not lightning.is_sequential(combined):
        return [(None, _Part(trainer, combined))]
    flat = combined.flattened
    return [(position if len(flat) > 1 else None, _Part(trainer, loader)) for position, loader in enumerate(flat)]


def _drawn_seed() -> int:
    return int(torch.randint(2**62, ()))


def _prepared(trainer: Trainer, item: Any, index: int, loader: int | None) -> FitnessBatch:
    """Transfer hooks see a validating Trainer, so that they do not augment."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        data = lightning.transfer_batch(trainer, fresh(item), loader or 0)
    finally:
        trainer.state.stage = stage
    return FitnessBatch(data, index, loader, _size(data))


def _size(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:  # a batch without tensors
        return 1
