"""The loader that Lightning iterates in place of the user's."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_particles.data.batches import Batches
from lightning_particles.data.indexed import IndexedBatches, obstacle, shuffles
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica.attributes import same
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import CombinedLoader, Trainer, is_overridden, sized_len
from lightning_particles.runtime.process import alone, console
from lightning_particles.runtime.trees import fresh

# The length of an epoch when there is no data.
STEPS_WITHOUT_DATA = 100
_CPU = torch.device("cpu")
_END = object()


class Feed:
    """Yields an ordinary batch to Lightning and its callbacks, and keeps each particle's own for `take`.

    Other attributes, such as `dataset`, are the user's loader's.

    Args:
        streams: The global indices of this rank's particles, or None if they share their batches.
        position: Gives the epoch, and the batch at which to begin it.
        transforms: Whether a transfer hook is overridden, which must then see each particle's batch by itself.
        sample_size: How many batches `sample` gives; None for all.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: Any,
        seed: int,
        streams: Sequence[int] | None,
        position: Callable[[], tuple[int, int]],
        transforms: bool,
        sample_size: int | None,
    ) -> None:
        self.loader = loader
        self._trainer, self._seed, self._position, self._transforms = trainer, seed, position, transforms
        self._combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader, "max_size_cycle")
        _refuse_sharded(self._combined.flattened)
        self._sample_size, leaves = sample_size, self._combined.flattened
        self._heads = [list(islice(leaf, sample_size or 0)) if isinstance(leaf, Iterator) else leaf for leaf in leaves]
        self._combined.flattened = [
            leaf if head is leaf else chain(fresh(head), leaf) for head, leaf in zip(self._heads, leaves, strict=True)
        ]
        self._obstacle = obstacle(loader)
        self._indexed = None if self._obstacle else IndexedBatches(loader, seed)
        self._streams = streams if self._indexed and streams and shuffles(loader) else None
        self._waiting: dict[int, Batches] = {}
        self._restored = False
        self._editors = [
            type(each).__name__
            for each in trainer.callbacks  # type: ignore[attr-defined]
            if is_overridden("on_train_batch_start", each) and not type(each).__module__.startswith("lightning.")
        ]
        if streams and self._obstacle and trainer.is_global_zero:
            console.info(f"All particles share the batches of the training loader, because {self._obstacle}.")

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        length = lightning.combined_length(self._combined)
        if length is None:
            raise TypeError("The training loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first batch: Lightning calls iter() before it resumes.
        epoch, start = self._position()
        source = self._indexed.epoch(epoch, start, self._streams) if self._indexed else self._replayed(epoch, start)
        for batch_idx, batches in enumerate(source, start):
            # Transfer hooks and callbacks come next, and must draw the same numbers on every rank.
            seed_all(derive(self._seed, "batch", epoch, batch_idx), self._trainer.strategy.root_device)
            if self._streams:
                self._waiting = {batch_idx: batches}
            yield fresh(batches.of(0)) if self._streams and (self._transforms or self._editors) else batches.of(0)

    def take(self, batch: Any, batch_idx: int) -> Batches:
        """The batches of this step, on the device. `batch` is the one that Lightning transferred."""
        if not self._streams:
            return Batches(batch)
        batches = self._transferred(self._waiting[batch_idx], self._streams, batch_idx)
        if self._editors and not self._transforms and not same(batch, batches.of(0)):
            raise RuntimeError(
                f"{' or '.join(self._editors)} edited the batch, but each particle has another; use batches='shared', "
                "or edit it in the model's on_after_batch_transfer."
            )
        return batches

    def _transferred(self, batches: Batches, streams: Sequence[int], batch_idx: int) -> Batches:
        trainer = self._trainer
        if batches.stacked is not None and not self._transforms:
            return Batches(stacked=lightning.transfer_batch(trainer, batches.stacked))
        moved = []
        for row, stream in enumerate(streams):
            if self._transforms:
                key = derive(self._seed, "transfer", trainer.current_epoch, batch_idx, stream)
                seed_all(key, trainer.strategy.root_device)
            moved.append(lightning.transfer_batch(trainer, batches.of(row)))
        return Batches(separate=moved)

    def sample(self) -> list[Any]:
        """Batches to score on, for a fit without validation data."""
        if self._indexed:
            return [batches.shared for batches in islice(self._indexed.epoch(0, 0, None), self._sample_size)]
        leaves = self._combined.flattened
        if self._sample_size is None and any(sized_len(leaf) is None for leaf in leaves):
            raise ValueError("fitness_batches=None needs a loader with a length; give a number of batches.")
        # Reading must cost training nothing: an iterator gives the head that was set aside, and a state is put back.
        state, self._combined.flattened = self.state_dict(), self._heads
        batches = [batches.shared for batches in islice(self._passes(0), self._sample_size)]
        self._combined.flattened = leaves
        if state:
            self.loader.load_state_dict(state["loader"])
        return batches

    def state_dict(self) -> dict[str, Any]:
        stateful = self._obstacle and hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict")
        return {"loader": self.loader.state_dict()} if stateful else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.loader.load_state_dict(state["loader"])
            self._restored = True

    def close(self) -> None:
        self._position, self._waiting, self._indexed = lambda: (0, 0), {}, None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (self.loader,)

    def note_resume(self) -> None:
        if self._obstacle and not self.state_dict() and self._trainer.is_global_zero:
            console.info(
                f"The training loader cannot be positioned, because {self._obstacle}, so its epoch is replayed. The "
                "resume is exact only if its order depends on nothing but the global random state."
            )

    def _replayed(self, epoch: int, start: int) -> Iterator[Batches]:
        skipped, self._restored = 0 if self._restored else start, False
        return islice(self._passes(epoch, start - skipped), skipped, None)

    def _passes(self, epoch: int, first: int = 0) -> Iterator[Batches]:
        seed_all(derive(self._seed, "data", epoch), _CPU)
        for loader in self._combined.flattened:
            lightning.set_sampler_epoch(loader, epoch)
            lightning.seed_workers_as_rank_zero(loader)
        # A data set that shards itself by rank must not: every rank needs all the data.
        with alone(self._trainer):
            iterator = iter(self._combined)
        for batch_idx in count(first):
            seed_all(derive(self._seed, "data", epoch, batch_idx), _CPU)
            with alone(self._trainer):
                item: Any = next(iterator, _END)
            if item is _END:
                return
            yield Batches(item[0])


def _unchanged(loader: Any) -> Any:
    return loader


def _refuse_sharded(loaders: list[Any]) -> None:
    for loader in loaders:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler) if isinstance(loader, DataLoader) else None
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "The training loader has a DistributedSampler, but particle_ddp splits the particles and every "
                "particle needs all the data; use shuffle=True in its place."
            )
