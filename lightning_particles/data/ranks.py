"""Which rank the code that loads data finds itself on. As a rule it is the only one, since ranks split particles."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_particles.population.world import World
from lightning_particles.replica.slots import placed
from lightning_particles.replica.trainer_proxy import loading
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.runtime.patches import alone, world_of_one

_ONLY_RANK = {
    **dict.fromkeys(("global_rank", "local_rank", "node_rank"), 0),
    **dict.fromkeys(("world_size", "num_devices", "num_nodes", "num_processes"), 1),
    "distributed_sampler_kwargs": {"num_replicas": 1, "rank": 0},
}


class _Overlay:
    """A Trainer or a strategy with some other values. `is_global_zero` stays true to the rank, as it guards writes."""

    def __init__(self, real: Any, **own: Any) -> None:
        # `__setattr__` would pass these on to the real object.
        vars(self).update(own, _real=real)

    def __getattr__(self, name: str) -> Any:
        if name == "_real":
            raise AttributeError(name)
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)


@contextmanager
def as_only_rank(trainer: Trainer) -> Iterator[None]:
    """Code that would shard its data by rank finds that there is one."""
    with ExitStack() as stack:

        def swap(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if trainer.world_size > 1:
            stack.enter_context(alone(trainer))
            stack.enter_context(loading())
            stack.enter_context(world_of_one())
            datamodule = trainer.datamodule  # type: ignore[attr-defined]
            if datamodule is not None:
                strategy = _Overlay(trainer.strategy, **_ONLY_RANK)
                swap(datamodule, "trainer", _Overlay(trainer, strategy=strategy, **_ONLY_RANK))
        yield


def as_real_rank(trainer: Trainer, modules: Iterable[LightningModule]) -> AbstractContextManager[None]:
    """These main models find the job's rank and size, so that a stream can shard itself as it does under DDP."""
    real = {name: getattr(trainer, name) for name in (*_ONLY_RANK, "strategy") if hasattr(trainer, name)}
    return placed(((vars(each), lightning.TRAINER), _Overlay(each.trainer, **real)) for each in modules)


@contextmanager
def evaluating_on_all_data(trainer: Trainer) -> Iterator[None]:
    """What evaluation logs is not reduced over the ranks, so it too needs all the data on each."""
    sources = lightning.evaluation_sources(trainer) if trainer.world_size > 1 else []
    whole = as_only_rank(trainer)
    with placed(((vars(each), "dataloader"), whole(partial(type(each).dataloader, each))) for each in sources):
        yield


def refuse_sharded(loaders: list[Any]) -> None:
    for loader in loaders:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler) if isinstance(loader, DataLoader) else None
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "The training loader has a DistributedSampler, but particle_ddp splits the particles and every "
                "particle needs all the data; use shuffle=True in its place, and batches='split' to divide the data."
            )


def refuse_different(world: World, summary: Any) -> None:
    """Collective. The summary is of the training data."""
    if any(other != summary for other in world.gather_objects(summary)):
        raise RuntimeError(
            "The ranks have different training data, but particle_ddp splits the particles and every particle needs "
            "the same data. Do not shard it by rank in setup or in the script, and call seed_everything before "
            "splitting or generating it."
        )


def digest_of(batches: Any) -> str:
    hasher = hashlib.blake2b(digest_size=16)

    def feed(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense().cpu().reshape(-1).contiguous()
            hasher.update(repr(leaf.shape).encode() + dense.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray):
            hasher.update(repr(leaf.shape).encode() + (b"" if leaf.dtype.hasobject else leaf.tobytes()))
        else:
            hasher.update(repr(leaf).encode())

    apply_to_collection(batches, (Tensor, np.ndarray, str, int, float), feed, allow_frozen=True)
    return hasher.hexdigest()
