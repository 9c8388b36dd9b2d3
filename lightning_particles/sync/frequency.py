"""How often a main model has to follow its particles for the sake of the training data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.surroundings import reach, repoint
from lightning_particles.runtime import graph
from lightning_particles.runtime.lightning import rank_zero_warn

# The items of a longer container in a loader are data.
LOADER_WIDTH = 32


@dataclass(frozen=True)
class SyncFrequency:
    """Following costs time and traffic. A loader that finds the model through the Trainer shows that when it runs.

    Attributes:
        each_epoch: The loader may use the main model between epochs.
        each_batch: It reads attributes in each batch.
        reads_weights: It, or a transfer hook, reads anything in each batch.
        acts: It may also edit anything in each batch, and its edits hold for all particles.
    """

    each_epoch: bool = False
    each_batch: bool = False
    reads_weights: bool = False
    acts: bool = False

    def __or__(self, other: "SyncFrequency") -> "SyncFrequency":
        return SyncFrequency(*map(max, astuple(self), astuple(other)))


READS = SyncFrequency(each_epoch=True, each_batch=True, reads_weights=True)
ACTS = READS | SyncFrequency(acts=True)


def find_frequency(trainer: Any, main: MainModel, loader: Any, world: World) -> SyncFrequency:
    """From the parts of the model that the loader and the data module hold. This is collective."""
    parts = {id(each) for each in (trainer.lightning_module, *_parts(main.module).values())}
    held = [value for _, _, value in reach([loader, trainer.datamodule], LOADER_WIDTH) if id(value) in parts]
    streams = any(isinstance(value, IterableDataset | Iterator) for _, _, value in reach([loader], LOADER_WIDTH))
    shares = any(not isinstance(each, Tensor | np.ndarray) for each in held)
    # Workers take their copy of the process at the start of an epoch.
    may_ask = trainer.datamodule is not None and getattr(loader, "num_workers", 1) > 0
    own = SyncFrequency(bool(held or may_ask or trainer.reload_dataloaders_every_n_epochs), shares)
    if (shares and streams) or any(isinstance(each, nn.Module | nn.Parameter) for each in held):
        own = ACTS
    for each in world.gather_objects(own):
        own |= each
    return own


def holds_parts(edges: Iterable[graph.Edge], modules: Iterable[Any]) -> bool:
    parts = {id(part) for module in modules for part in _parts(module).values()}
    return any(id(value) in parts for _, _, value in edges)


def point_at_main(edges: Iterable[graph.Edge], main: MainModel) -> list[Callable[[], None]]:
    """Give the main model's parts to what holds those of the user's own model, which never trains. Return the undo."""
    ours = _parts(main.module)
    theirs = (item for original in main.table.originals() for item in _parts(original).items())
    twins = {id(each): ours[path] for path, each in theirs if path in ours}
    undo, stuck = repoint(edges, lambda part: twins.get(id(part)))
    for key in stuck:
        rank_zero_warn(
            f"A loader or callback reaches the {type(main.module).__name__} that was passed to SwarmModule through "
            f"{key!r}, but only copies of that model train. Give it swarm.{main.name} in its place."
        )
    return undo


def _parts(module: nn.Module) -> dict[str, Any]:
    """All of a module that training can change in place."""
    return {**attributes.helpers(module), **dict(module.named_modules()), **dict(named_tensors(module))}
