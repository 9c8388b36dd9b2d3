"""The algorithm: one fit on one rank, and the order of all its collectives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit import plan, resume
from lightning_particles.fit.champion import Champion, fittest
from lightning_particles.fit.island import Island
from lightning_particles.fit.report import Report, SwarmObserver, log_scoring
from lightning_particles.fit.resume import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.fit.supply import Position, Supply
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.roles import rest_untrained
from lightning_particles.population.start import scatter
from lightning_particles.replica.face import Face
from lightning_particles.runtime import lightning
from lightning_particles.runtime.heap import keep_freed_memory, return_freed_memory
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.stepper import Stepper


class Fit:
    """Unless it only reads, a method is collective.

    Attributes:
        islands: Empty until training starts, which is when the fitness is settled.
        started: Whether the particles are in place and scored.
        resume_point: The population before the end hooks of an epoch that was cut short, from which a resume goes on.
    """

    def __init__(
        self, faces: Sequence[Face], champions: Mapping[str, Champion], settings: Settings, supply: Supply
    ) -> None:
        self.trainer, self.world, self.settings, self.supply = supply.trainer, supply.world, settings, supply
        self._champions, self._log = champions, TrainingLog(self.trainer, self.world)
        keep_freed_memory(self.world.device.type)
        self.steppers = plan.steppers(faces, settings, supply, self._log)
        self.islands: list[Island] = []
        self.resume_point: Saved | None = None
        self.started = self._closing_epoch = False
        self._earlier: Saved | None = None
        self._batches: list[Batches] = []
        # Whether the leaders come from the particles as they are now, and what tells one fitness from another.
        self._fresh, self._fitness_digest, self._last_step = False, "", 0

    def step(self, batch_idx: int) -> Tensor | None:
        """Take a gradient step with every particle, and return their mean loss."""
        automatic, device_type = self.trainer.lightning_module.automatic_optimization, self.world.device.type
        update = not (automatic and lightning.is_accumulating(self.trainer))
        # Lightning has autocast on, but only the user's step belongs under it.
        with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
            for stepper, batches in zip(self.steppers, self._batches, strict=True):
                stepper.step(batches, batch_idx, update)
        loss = self._after("step")
        if not automatic:
            self._count_manual_steps()
        return loss

    def swarm_step(self) -> None:
        self.score(scheduled=True)
        self._report()
        self._tell("on_before_move")
        for island in self.islands:
            island.move()
        for stepper in self.steppers:
            stepper.settle()
        # A gradient fit validates the leader that it just found. Without gradients, the move itself is the progress.
        self._fresh = self.settings.gradient
        self._tell("on_after_move")

    def score(self, scheduled: bool) -> None:
        """Score every particle, and agree on each island's leader. Only a scheduled scoring may steer the rule."""
        scores = [island.score() for island in self.islands]
        for stepper in self.steppers:
            stepper.group.check_storage()
            stepper.agree_on_path()
        for island, own in zip(self.islands, scores, strict=True):
            island.agree(own, scheduled)
        self._fresh = True
        if all(island.view is None for island in self.islands):
            raise RuntimeError(self._obituary())

    # The rest of a batch and of an epoch

    def start_batch(self, batch: Any, batch_idx: int) -> bool:
        """Return whether a particle asked to skip the rest of the epoch."""
        self._batches = self.supply.take(batch, batch_idx)
        if not self._overridden("on_train_batch_start"):
            return False
        self._batches = [own.apart(len(each.group)) for each, own in zip(self.steppers, self._batches, strict=True)]
        answers = self.call("on_train_batch_start", lambda each, batches, row: (batches.of(row), batch_idx))
        return bool(self.world.maximum(-1 in answers))

    def end_batch(self, batch_idx: int) -> None:
        trainer, interval = self.trainer, self.settings.every_n_steps
        self.call("on_train_batch_end", lambda each, batches, row: (each.output(row), batches.of(row), batch_idx))
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        self.supply.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        if trainer.global_step // interval > self._last_step // interval:
            self.swarm_step()
        self._last_step = trainer.global_step

    def end_epoch(self) -> None:
        trainer, position = self.trainer, self.supply.position
        whole = position.last or trainer.is_last_batch
        if not whole and self._overridden("on_train_epoch_end", "on_train_end", "on_fit_end"):
            self.resume_point = on_cpu(self.export(), copy=True)
        self.call("on_train_epoch_end")
        for stepper in self.steppers:
            stepper.flush_metrics()
        self._log.close_epoch()
        self._log.flush()
        if whole:
            # Lightning would do this after its checkpoints are saved, and not at all in a resumed epoch.
            self._closing_epoch = True
            lightning.step_plateau_schedulers(trainer)
            self._closing_epoch = False
            self.supply.position = Position(trainer.current_epoch + 1, 0, position.total)

    def step_scheduler(self, species: str, position: int, metric: Any) -> None:
        stepper = self.stepper(species)
        config = stepper.shown.schedulers[position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            stepper.step_scheduler(position, metric)

    def refresh(self, scheduled: bool) -> None:
        """Score the particles unless the leaders are up to date."""
        if not self._fresh:
            self.score(scheduled)
        for island in self.islands if scheduled else ():
            island.champion.best = island.champion.result

    def call(self, hook: str, arguments: Callable[[Stepper, Any, int], tuple[Any, ...]] = lambda *_: ()) -> list[Any]:
        """Call one of the user's hooks on every particle, and log what they logged."""
        if not self._overridden(hook):
            return []
        results: list[Any] = []
        moment = self.trainer.current_epoch, self.supply.position.batch
        for stepper, batches in zip_longest(self.steppers, self._batches):
            results += stepper.call(hook, moment, partial(arguments, stepper, batches))
        self._after(hook)
        return results

    def stepper(self, species: str) -> Stepper:
        return next(each for each in self.steppers if each.name == species)

    # The start and the end

    def place(self, earlier: Saved | None) -> None:
        """Put the particles where a checkpoint or an earlier fit left them, or else at their starts."""
        resumed = self.supply.resumed
        for stepper in self.steppers:
            stepper.group.note_frozen()
            if self.settings.gradient:
                rest_untrained(stepper.group.face.table, stepper.group.face.trained_names())
        self._earlier = earlier if resumed or resume.can_continue(self.steppers, earlier) else None
        if not self._earlier and any(each.result for each in self._champions.values()) and self.world.rank == 0:
            console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
        for stepper in self.steppers:
            group, first_index = stepper.group, stepper.shard.first_index
            with stepper.as_particles():
                if self._earlier:
                    resume.restore_group(stepper, self._earlier, resumed)
                else:
                    table, trained = group.face.table, group.face.trained_names()
                    scatter(group.storage, table, self.settings.init, group.indices, first_index, trained, group.seed)
            if resumed and group.face.vectorized is False and self.settings.execution == "auto":
                stepper.loop("the checkpoint's run did", quietly=self.world.rank > 0)
            stepper.settle()
        self._fresh = bool(resumed and earlier and earlier["fresh"])
        self._reseed("start")

    def start(self) -> None:
        """Settle what the fitness is, and score the start unless a checkpoint has done that."""
        supply, earlier, self._earlier = self.supply, self._earlier, None
        self.call("on_train_start")
        batches, origin, self._fitness_digest = supply.fitness_batches()
        for stepper in self.steppers:
            scorer = plan.scorer(stepper, self.settings, batches, origin)
            self._fitness_digest += f" {scorer.fitness.describe()}"
            self.islands.append(Island(stepper, stepper.shard, scorer, self._champions[stepper.name], self.settings))
            if earlier:
                resume.restore_island(self.islands[-1], earlier, supply.resumed)
        self._last_step = self.trainer.global_step
        if supply.resumed and earlier:
            resume.settle_trainer(self.trainer, earlier)
            if supply.feed is not None and supply.has_data and self.settings.gradient:
                supply.feed.note_resume()
        if not (supply.resumed and earlier and earlier["fitness_digest"] == self._fitness_digest):
            self._score_start()
        self.started = True
        self._tell("on_swarm_start")

    def finish(self) -> None:
        self.call("on_train_end")
        self.refresh(scheduled=False)
        if self.trainer.global_step % self.settings.every_n_steps or not self.settings.gradient:
            self._report()

    def export(self) -> Saved:
        """This rank's particles, and all that the ranks have in common, as plain data. Tensors may be views."""
        position = self.supply.position
        accumulating = not position.last and position.batch % self.trainer.accumulate_grad_batches != 0
        metrics = {name: each for name, each in lightning.latest_metrics(self.trainer).items() if torch.is_tensor(each)}
        return resume.export(self.islands, accumulating) | {
            "seed": self.supply.seed,
            "position": asdict(position),
            "fresh": self._fresh,
            "fitness_digest": self._fitness_digest,
            "metrics": on_cpu(metrics),
        }

    def close(self) -> None:
        self.steppers, self.islands = [], []
        return_freed_memory(self.world.device.type)

    def _score_start(self) -> None:
        if self.supply.resumed and self.world.rank == 0:
            console.info("The fitness or its batches differ from the checkpoint's, so its best is scored again.")
        for island in self.islands:
            island.rescore()
        self.score(scheduled=True)
        self._report()
        for island in self.islands:
            if island.rule and island.view:
                island.rule.begin(island.view)

    def _obituary(self) -> str:
        remedy, step = "check the model's start and the fitness", self.trainer.global_step
        if any(island.champion.best for island in self.islands):
            remedy = "lower the learning rate or clip gradients. best_module() still gives the best so far"
        return f"All particles have a loss, weights or fitness that is not finite at step {step}; {remedy}."

    def _overridden(self, *hooks: str) -> bool:
        return any(overrides(each.group.face.module, hook) for each in self.steppers for hook in hooks)

    def _after(self, purpose: str) -> Tensor | None:
        """The user's code has run on the particles."""
        self._fresh, loss = False, self._log.flush()
        self._reseed(purpose)
        return loss

    def _reseed(self, purpose: str) -> None:
        """Leave a random state that is the same on every rank, for whatever Lightning runs next."""
        seed_all(derive(self.supply.seed, "after", purpose, self.supply.position.total), self.world.device)

    def _count_manual_steps(self) -> None:
        """One model took as many optimizer steps as the busiest particle."""
        steps = max(seat.strategy.take_steps() for each in self.steppers for seat in each.group.seats)
        for _ in range(self.world.maximum(steps)):
            lightning.count_manual_step(self.trainer)

    def _report(self) -> None:
        best = self.settings.sign * fittest(*(each.result for each in self._champions.values())).cost
        log_scoring(self.trainer, [Report(island) for island in self.islands], best)

    def _tell(self, event: str) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SwarmObserver):
                getattr(callback, event)(self.trainer, [Report(island) for island in self.islands])
