"""The batches of a validation or test that the ranks divide."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from lightning_particles.data.indexed import IndexedBatches, obstacle
from lightning_particles.data.ranks import as_only_rank, digest_of
from lightning_particles.data.sample import batch_limit
from lightning_particles.data.split import Split, differ
from lightning_particles.data.streams import as_one_loader, keyed_pass, unsharded
from lightning_particles.population.shard import spread
from lightning_particles.population.world import World
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import CombinedLoader, Trainer

# It sees through a DistributedSampler.
_WHOLE = Split(1)


class EvaluationBatches:
    """Those of one loader. They are the ones that a single rank would get, unless each rank has data of its own.

    Its methods are collective.
    """

    def __init__(self, trainer: Trainer, loader: Any, world: World) -> None:
        self.loader = loader
        self._trainer, self._world = trainer, world
        self._indexed = None if obstacle(loader) else IndexedBatches(loader, 0, _WHOLE)
        self._is_sharded = self._indexed is not None and world.size > 1 and self._ranks_differ(self._indexed)
        self._combined = as_one_loader(loader)

    @property
    def can_repeat(self) -> bool:
        return not any(isinstance(each, Iterator) for each in self._combined.flattened)

    def read(self, seed: int, divided: bool) -> Iterator[tuple[int, Any]]:
        """This rank's part or all of them, each with its index among all."""
        trainer, world = self._trainer, self._world
        if self._indexed and not self._is_sharded:
            total = self._limit(_WHOLE.steps(self.loader)) or 0
            steps = spread(total, world.rank, world.size).rows if divided else range(total)
            self._indexed.seed = seed
            served = unsharded(trainer, self._indexed.steps(trainer.current_epoch, steps, [0]))
            return zip(steps, (each.of(0) for each in served), strict=False)
        stream = keyed_pass(trainer, self._combined, seed, trainer.current_epoch)
        first, length = list(islice(stream, 1)), lightning.combined_length(self._combined)
        stream = chain(first, stream)
        if not (self._is_sharded or (world.size > 1 and differ(world, (length, first)))):
            batches = islice(enumerate(stream), self._limit(length))
            return islice(batches, world.rank, None, world.size) if divided else batches
        limit = self._limit(None if length is None else length * world.size)
        own = zip(
            count(world.rank, world.size) if limit is None else range(world.rank, limit, world.size),
            stream,
            strict=False,
        )
        return own if divided else self._of_all_ranks(own)

    def _limit(self, length: int | None) -> int | None:
        """The Trainer's limits count the batches of all ranks together, as on one rank."""
        trainer = self._trainer
        limit = batch_limit(length, trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches)
        if isinstance(self.loader, CombinedLoader):  # Lightning has given each of its loaders a limit
            limit = length
        limits = [limit, trainer.num_sanity_val_steps if trainer.sanity_checking else None]
        return min((each for each in limits if isinstance(each, int)), default=None)

    def _of_all_ranks(self, own: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        while any(offers := self._world.gather_objects(list(islice(own, 1)))):
            yield from chain.from_iterable(offers)

    def _ranks_differ(self, indexed: IndexedBatches) -> bool:
        """A data set that gives other values each time can be compared only by its length."""
        length = _WHOLE.steps(self.loader)
        with as_only_rank(self._trainer):
            one, other = (
                digest_of([each.of(0) for each in indexed.steps(0, range(length)[:1], [0])]) for _ in range(2)
            )
        return differ(self._world, (length, "" if self._world.maximum(one != other) else one))
