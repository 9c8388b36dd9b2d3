"""Loaders that can only be read in turn."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import torch

from lightning_particles.data.generators import Generators
from lightning_particles.data.ranks import as_only_rank
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import CombinedLoader, Trainer

_CPU = torch.device("cpu")
_END = object()
# Decides which rank the loading code finds itself on.
RankView = Callable[[Trainer], AbstractContextManager[Any]]


def keeps_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def as_one_loader(loader: Any) -> CombinedLoader:
    """Unlike the constructor, this does not take a list of batches for several loaders."""
    if isinstance(loader, CombinedLoader):
        return copy.copy(loader)  # Lightning's limits and iterator stay with the original
    combined = CombinedLoader(range(0), "max_size_cycle")
    combined.flattened = [loader]
    return combined


def keyed_pass(
    trainer: Trainer, combined: CombinedLoader, seed: int, epoch: int, first: int = 0, view: RankView = as_only_rank
) -> Iterator[Any]:
    """One pass, whose draws follow from the seed and the epoch. Its first batch has the index `first`."""
    key = derive(seed, "data", epoch)
    seed_all(key, _CPU)
    for loader in combined.flattened:
        lightning.set_sampler_epoch(loader, epoch)
        lightning.seed_workers_as_rank_zero(loader)
    # A loader that saves its state looks after its own generators.
    own = Generators(*(loader for loader in combined.flattened if not keeps_state(loader))).keyed(key)
    with view(trainer), own:
        iterator = iter(combined)
    for batch_idx in count(first):
        seed_all(derive(seed, "data", epoch, batch_idx), _CPU)
        with view(trainer), own:
            item: Any = next(iterator, _END)
        if item is _END:
            return
        yield item[0]


def unsharded(trainer: Trainer, items: Iterator[Any]) -> Iterator[Any]:
    """The same items, each made as on the only rank."""
    if trainer.world_size == 1:
        yield from items
        return
    while True:
        with as_only_rank(trainer):
            item = next(items, _END)
        if item is _END:
            return
        yield item
