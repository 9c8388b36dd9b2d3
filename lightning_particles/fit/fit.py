"""One fit: all species on this rank, their data, their logs, and how far they have come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.data.feed import STEPS_WITHOUT_DATA, Feed
from lightning_particles.fit.face import Lineage
from lightning_particles.fit.island import Evolution
from lightning_particles.fit.observer import SwarmObserver
from lightning_particles.fit.plan import assemble
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.judge import Judge
from lightning_particles.fitness.sources import FitnessBatch, digest, prepared, validation_batches
from lightning_particles.population.keys import derive, keyed, seed_all
from lightning_particles.population.shard import split
from lightning_particles.population.start import scatter
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.seat import alone, overrides
from lightning_particles.runtime import lightning
from lightning_particles.runtime.heap import keep_freed_memory, return_freed_memory
from lightning_particles.runtime.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.probe import step_reads
from lightning_particles.steps.stepper import console
from lightning_particles.swarm.refusals import TRANSFER_HOOKS


@dataclass
class Position:
    """`batch` batches of `epoch` are done, and `total` in all. `last` says that they were the whole epoch."""

    epoch: int = 0
    batch: int = 0
    total: int = 0
    last: bool = False
    validated: bool = True


def world_of(trainer: Trainer) -> World:
    return World(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


class Run:
    """Unless it only reads, a method is collective.

    Attributes:
        fresh: Whether the species' leaders come from the particles as they are now.
        fitness_digest: Tells whether two fits had the same fitness, on the same batches.
    """

    def __init__(self, swarm: LightningModule, lineages: Sequence[Lineage], settings: Settings, seed: int) -> None:
        self.swarm, self.trainer, self.settings, self.seed = swarm, swarm.trainer, settings, seed
        self._lineages, self.world = lineages, world_of(self.trainer)
        self.shards = split(settings.particles, self.world.rank, self.world.size)
        self.log = TrainingLog(self.trainer, self.world)
        self.species: list[Evolution] = []
        self.position = Position(self.trainer.current_epoch)
        self.fresh, self.fitness_digest = False, ""
        self.started = self.resumed = False
        self.batches = Batches()
        self._feed: Feed | None = None
        self._training_sample: list[Any] | None = None
        self._probed = False
        sizes = [len(shard.rows) for shard in self.shards.values()]
        self._spans = [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        # From here on Lightning asks the swarm for its training loader, and the swarm asks the user's source.
        source = lightning.train_source(self.trainer)
        self.has_data = overrides(lineages[0].face, source.name) if source.instance is swarm else source.is_defined()
        self._source = type(source)(source.instance, source.name)
        source.instance = swarm

    def close(self) -> None:
        """The Trainer keeps the feed, which must not keep the population alive or stop a later spawn from pickling."""
        if self._feed is not None:
            self._feed.close()
        self.species = []
        return_freed_memory(self.world.device.type)

    def build(self) -> None:
        keep_freed_memory(self.world.device.type)
        self.species = assemble(
            self.trainer, self._lineages, self.shards, self.settings, self.seed, self.world, self.log
        )

    def feed(self) -> Feed:
        if not self.has_data:
            loader: Any = range(STEPS_WITHOUT_DATA)
        else:
            with alone(self.trainer):
                own = self._source.instance is self.swarm
                loader = self._lineages[0].face.train_dataloader() if own else self._source.dataloader()
        owners = [self._lineages[0].face, self.trainer.datamodule]  # type: ignore[attr-defined]
        transforms = any(overrides(owner, hook) for owner in owners if owner is not None for hook in TRANSFER_HOOKS)
        own_batches = self.settings.batches == "own" and self.settings.gradient
        streams = [index for shard in self.shards.values() for index in shard.indices] if own_batches else None
        self._feed = Feed(
            self.trainer, loader, self.seed, streams, self._data_position, transforms, self.settings.fitness_batches
        )
        if self.has_data and not self._validates() and self._training_sample is None:
            # Now, since Lightning is about to start reading the loader, and a second reader would disturb it.
            self._training_sample = self._feed.sample()
        return self._feed

    def scatter(self) -> None:
        for each in self.species:
            shard, table = each.shard, each.lineage.table
            with each.colony.as_particles():
                scatter(
                    each.storage,
                    table,
                    self.settings.init,
                    shard.indices,
                    shard.first_index,
                    each.trained_names(),
                    self.seed,
                )

    def fix_fitness(self) -> None:
        """Settle what the fitness is, and on which batches."""
        with keyed(derive(self.seed, "fitness batches"), self.world.device):
            batches, origin = self._fitness_batches()
        self.fitness_digest = digest(batches)
        if len(set(self.world.gather_objects(self.fitness_digest))) > 1:
            raise RuntimeError(
                "The ranks have different fitness batches, so their scores cannot be ranked. Give every rank the same "
                f"{origin} data: call seed_everything before splitting it, and use no DistributedSampler."
            )
        for each in self.species:
            each.judge = Judge(each.lineage, each.colony, self.settings, batches, origin == "validation")
            each.judge.check(each.space)
            self.fitness_digest += f" {each.judge.fitness.describe()}"
            if self.world.rank == 0:
                fitness, goal = each.judge.fitness, "lower" if self.settings.mode == "min" else "higher"
                count = len(fitness.batches)
                on = f" on {count} {origin} batch{'es' * (count != 1)}" if origin else ""
                console.info(f"The fitness of {each.name!r} is {fitness.describe()}{on}; {goal} is better.")

    def call(
        self, hook: str, arguments: Callable[[Evolution, Batches, int], tuple[Any, ...]] = lambda *_: ()
    ) -> list[Any]:
        """Call one of the user's hooks on every particle, and log what they logged."""
        if not any(overrides(each.lineage.face, hook) for each in self.species):
            return []
        results, moment = [], (self.trainer.current_epoch, self.position.batch)
        for each, batches in self._with_batches():
            results += each.colony.call(hook, moment, lambda row: arguments(each, batches, row))  # noqa: B023
        self.fresh = False
        self.log.flush(self.swarm)
        self.reseed(hook)
        return results

    def take_batches(self, batch: Any, batch_idx: int) -> None:
        assert self._feed is not None
        self.batches = self._feed.take(batch, batch_idx)

    def gradient_step(self, batch_idx: int) -> Tensor | None:
        """Return the population's mean loss."""
        update = not (self.swarm.automatic_optimization and lightning.is_accumulating(self.trainer))
        device_type = self.world.device.type
        # Lightning has autocast on, but only the user's step belongs under it.
        with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
            for each, batches in self._with_batches():
                if not self._probed:
                    self._probe(each, batches, batch_idx)
                each.colony.train(batches, batch_idx, update)
                each.keep_in_bounds()
                if not self._probed:
                    each.check_storage()
        self._probed, self.fresh = True, False
        loss = self.log.flush(self.swarm)
        self.reseed("step")
        return loss

    def close_epoch(self) -> None:
        for each in self.species:
            each.colony.flush_metrics()
        self.log.close_epoch()
        self.log.flush(self.swarm)

    def take_manual_steps(self) -> int:
        """How many optimizer steps one model took since the last call: the most of any particle."""
        strategies = [seat.strategy for each in self.species for seat in each.colony.cohort.seats]
        steps = max(strategy.steps for strategy in strategies)
        for strategy in strategies:
            strategy.steps = 0
        return self.world.maximum(steps)

    def assess(self, scheduled: bool) -> None:
        """Score every particle and agree on each species' leader."""
        scores = [each.measure() for each in self.species]
        for each, local in zip(self.species, scores, strict=True):
            each.assess(local, scheduled)
        self.fresh = True
        if all(each.view is None for each in self.species):
            remedy = "check the model's start and the fitness"
            if any(each.lineage.best for each in self.species):
                remedy = "lower the learning rate or clip gradients. best_module() still gives the best so far"
            step = self.trainer.global_step
            raise RuntimeError(
                f"All particles have a loss, weights or fitness that is not finite at step {step}; {remedy}."
            )

    def refresh(self, scheduled: bool) -> None:
        """Score the particles unless the leaders are up to date."""
        if not self.fresh:
            self.assess(scheduled)
        for each in self.species if scheduled else ():
            each.lineage.best = each.lineage.result

    def move(self) -> None:
        self.tell("on_before_move")
        for each in self.species:
            if each.view is None:
                rank_zero_warn(f"All particles of {each.name!r} died; they restart from that species' best so far.")
            each.move()
        # A gradient fit validates the leader that it just found. Without gradients, the move itself is the progress.
        self.fresh = self.settings.gradient
        self.tell("on_after_move")

    def tell(self, event: str) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SwarmObserver):
                getattr(callback, event)(self.trainer, self.species)

    def pass_on_validation(self, lineage: Lineage) -> None:
        """What validation hooks changed on the face, such as a history or a loss weight, is for every particle."""
        if changes := lineage.face_changes():
            colony = next(each.colony for each in self.species if each.lineage is lineage)
            with colony.as_particles():
                for module in colony.cohort.modules:
                    attributes.assign(module, changes, self.world.device)

    def note_resume(self) -> None:
        if self._feed is not None and self.has_data and self.settings.gradient:
            self._feed.note_resume()

    def reseed(self, purpose: str) -> None:
        """Leave a random state that is the same on every rank, for whatever Lightning runs next."""
        seed_all(derive(self.seed, "after", purpose, self.position.total), self.world.device)

    def _with_batches(self) -> Iterator[tuple[Evolution, Batches]]:
        for each, span in zip(self.species, self._spans, strict=True):
            yield each, self.batches if len(self.species) == 1 else self.batches.select(span)

    def _probe(self, each: Evolution, batches: Batches, batch_idx: int) -> None:
        each.colony.choose_path(batches, batch_idx)
        for name, paths in each.space.paths.items() if len(each.colony.cohort) else ():
            ends = each.space.search[name].at(0.25), each.space.search[name].at(0.75)
            with alone(self.trainer):
                if not step_reads(each.colony.cohort, batches.of(0), batch_idx, paths, ends):
                    rank_zero_warn(
                        f"The searched {name!r} made no difference to the first training step. Unless it matters only "
                        "later, search the attribute that the step reads, such as 'criterion.label_smoothing'."
                    )

    def _data_position(self) -> tuple[int, int]:
        if self.position.epoch >= self.trainer.current_epoch:
            return self.position.epoch, self.position.batch
        return self.trainer.current_epoch, 0

    def _validates(self) -> bool:
        return lightning.validation_source(self.trainer).is_defined() and bool(self.trainer.limit_val_batches)

    def _fitness_batches(self) -> tuple[list[FitnessBatch], str]:
        trainer = self.trainer
        if not self._validates():
            sample = self._training_sample
            return ([FitnessBatch(None)], "") if sample is None else (prepared(trainer, sample), "training")
        with alone(trainer):
            loaders = lightning.validation_source(trainer).dataloader()
            batches = validation_batches(trainer, loaders, self.settings.fitness_batches)
        if not batches:
            raise ValueError("The validation loader is empty; give it data, or leave it out to score on training data.")
        return batches, "validation"
