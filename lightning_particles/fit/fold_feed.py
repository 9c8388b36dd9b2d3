"""The feed of a cross-validation, in which one loader gives the training, fitness and validation batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_particles.data.fold_loader import (
    FoldLoader,
    Stream,
    check_loader,
    held_out_batch_size,
    over_rows,
    some_rows,
)
from lightning_particles.data.folds import Folds, Pairs, Partition
from lightning_particles.data.indexed import IndexedBatches
from lightning_particles.data.ranks import as_only_rank, digest_of
from lightning_particles.data.sample import batch_limit, sample_indexed
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.batches import FitnessBatch, prepared
from lightning_particles.population.keys import derive, keyed
from lightning_particles.replica import attributes
from lightning_particles.runtime.lightning import LightningModule, rank_zero_warn


class FoldFeed(Feed):
    """Its methods are collective until it has read the user's loader."""

    def __init__(self, swarm: LightningModule, module: LightningModule, settings: Settings, seed: int) -> None:
        super().__init__(swarm, module, settings, seed)
        assert settings.folds is not None
        self._folds: Folds = settings.folds
        self._streams: list[Stream] = []
        self._whole: DataLoader | None = None
        self._held_out_batch_size = 0
        self._is_unused = False  # whether a sanity check has read the user's loader, and training has not yet

    def assign(self, results: Sequence[IslandResult]) -> None:
        streams: list[Stream] = []
        counted = [0] * self._folds.count
        for result in results:
            fold = result.fold or 0
            for _ in range(result.count):
                streams.append(Stream(fold, 0 if self._settings.batches == "shared" else counted[fold]))
                counted[fold] += 1
        self._streams = [streams[index] for shard in self.shards.values() for index in shard.indices]

    def new_feed(self) -> FoldLoader:
        if not self._is_unused:
            self._read()
        self._is_unused = False
        self.loader = FoldLoader(
            self._partition,
            lambda: self._streams,
            self._settings.batches,
            self.split,
            trainer=self.trainer,
            loader=self._whole,
            seed=self.seed,
            position=self._start,
            transforms=self._transforms(),
            sample_size=None,
        )
        return self.loader

    def held_out(self, fold: int) -> DataLoader:
        if self._whole is None:
            self._read()
            self._is_unused = True
        assert self._whole is not None
        return over_rows(self._whole, self._partition.pairs[fold][1], self._held_out_batch_size)

    def _fitness_batches(self) -> tuple[list[FitnessBatch], str]:
        trainer, batches = self.trainer, []
        for fold in range(self._folds.count):
            loader = self.held_out(fold)
            source = IndexedBatches(loader, derive(self.seed, "held out", fold))
            length = batch_limit(len(loader), trainer.limit_val_batches or 1.0) or 0
            with attributes.unchanged(self._module):
                with as_only_rank(trainer):
                    sample = sample_indexed(source, length, self._settings.fitness_batches, None)
                batches += [replace(each, fold=fold) for each in prepared(trainer, dict(sample.batches).values())]
        return batches, "held-out"

    def _from_all_ranks(self, own: list[FitnessBatch]) -> list[FitnessBatch]:
        raise RuntimeError(
            "The ranks have different data, but folds numbers the rows of one data set. Give every rank all of it, and "
            "call seed_everything before shuffling or generating it."
        )

    @property
    def _partition(self) -> Partition:
        assert self._folds.partition is not None
        return self._folds.partition

    def _read(self) -> None:
        loader = self._users_loader()
        check_loader(loader)
        if self._whole is None:
            self._settle_folds(loader)
        _check_size(loader, self._partition)
        self._whole = self._folds.source = loader

    def _settle_folds(self, loader: Any) -> None:
        """Make them, or check that those of an earlier fit suit this one."""
        folds = self._folds
        with as_only_rank(self.trainer), keyed(0, self.world.device):
            sample = some_rows(loader)
        self._held_out_batch_size = held_out_batch_size(loader, sample)
        if folds.partition is None:
            key = derive(self.seed, "folds")
            folds.partition = Partition(self._pairs(loader, key), len(loader.dataset), key, digest_of(sample))
            return
        check_same_data(loader, sample, folds.partition)
        if folds.is_explicit and not _same(self._pairs(loader, folds.partition.key), folds.partition.pairs):
            rank_zero_warn(
                "folds now gives other rows than those on which the particles have trained, so the earlier folds "
                "stay. For other folds, make a new SwarmModule."
            )

    def _pairs(self, loader: DataLoader, key: int) -> Pairs:
        """Every rank splits, and so meets any error. A splitter may have a generator of its own, so rank 0's count."""
        with as_only_rank(self.trainer):
            pairs = self._folds.pairs_for(loader.dataset, key)
        return self.world.share_object(pairs, 0)


def check_same_data(loader: DataLoader, sample: list[Any], partition: Partition) -> None:
    """`sample` is what `some_rows` gives."""
    _check_size(loader, partition)
    if digest_of(sample) != partition.digest:
        rank_zero_warn(
            "The training data set gives other values than when its folds were made. If its rows are in another order, "
            "the folds no longer hold out what they did; seed whatever shuffles or splits the data."
        )


def _check_size(loader: Any, partition: Partition) -> None:
    if len(loader.dataset) != partition.size:
        raise ValueError(
            f"The folds were made for a data set of {partition.size} rows, but this one has {len(loader.dataset)}; "
            "pass the same data, or make a new SwarmModule."
        )


def _same(pairs: Pairs, others: Pairs) -> bool:
    flat, other_flat = ([rows for pair in each for rows in pair] for each in (pairs, others))
    return all(torch.equal(one, other.cpu()) for one, other in zip(flat, other_flat, strict=True))
