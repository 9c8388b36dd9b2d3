"""The algorithm: one fit on one rank, and the order of all its collectives."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit import layout, plan, unused
from lightning_particles.fit import pruning as contest
from lightning_particles.fit import saved as resume
from lightning_particles.fit.averaging import average
from lightning_particles.fit.feed import Position, Supply
from lightning_particles.fit.island import Island
from lightning_particles.fit.islands import Islands
from lightning_particles.fit.layout import Record
from lightning_particles.fit.regroup import regroup
from lightning_particles.fit.report import Report, SwarmObserver, log_scoring
from lightning_particles.fit.result import fittest
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.fit.signals import Signals
from lightning_particles.fit.start import Draws, Start, prepare, set_apart
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica.main_model import Face
from lightning_particles.rules.default_search import AveragingPSO, is_due
from lightning_particles.runtime import lightning
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Stepper
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.sync.sync import Mirrors, When


class Fit:
    """Unless it only reads, a method is collective.

    Args:
        records: Those of all islands, which the fit keeps up to date.
        retire: Is told the name of a face whose particles have gone to other shapes.

    Attributes:
        islands: Empty until training starts, which is when the fitness is settled.
        started: Whether the particles are in place and scored.
        resume_point: The population before the end hooks of an epoch that was cut short, from which a resume goes on.
    """

    def __init__(
        self,
        faces: Mapping[str, Face],
        spaces: Mapping[str, SearchSpace],
        records: list[Record],
        settings: Settings,
        supply: Supply,
        retire: Callable[[str], None],
    ) -> None:
        self.trainer, self.world, self.settings, self.supply = supply.trainer, supply.world, settings, supply
        self._records, self._retire, self._log = records, retire, TrainingLog(self.trainer, self.world)
        self.steppers = plan.steppers(faces, spaces, records, settings, supply, self._log)
        self.mirrors = Mirrors(self.steppers, supply)
        self.islands = Islands(self.trainer, self.world)
        self._undo: list[Callable[[], None]] = []
        self._signals = Signals(self.trainer, self.world)
        self._start: Start | None = None
        self.resume_point: Saved | None = None
        self.started = self._closing_epoch = self._names_checked = False
        self._earlier: Saved | None = None
        self._batches: list[Batches] = []
        self._fitness_digest, self._last_step = "", 0
        self._kept_files: set[tuple[str, str, str]] = set()

    def step(self, batch_idx: int) -> Tensor | None:
        """Take a gradient step with every particle, and return their mean loss."""
        automatic, device_type = self.trainer.lightning_module.automatic_optimization, self.world.device.type
        update = not (automatic and lightning.is_accumulating(self.trainer))
        # Lightning has autocast on, but only the user's step belongs under it.
        with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
            if not self._names_checked:
                self._check_names(batch_idx)
            for stepper, batches in zip(self.steppers, self._batches, strict=True):
                stepper.step(batches, batch_idx, update)
        loss = self._after("step")
        if not automatic:
            self._count_manual_steps()
        if self._start:
            self._take_back_noise(self._start)
        self.mirrors.follow("batch")
        return loss

    def swarm_step(self) -> None:
        self.islands.score(scheduled=True)
        self._report()
        self._tell("on_before_move")
        for island in self.islands:
            island.move()
        for stepper in self.steppers:
            stepper.settle()
            stepper.note_values()
        # A gradient fit validates the leader that it just found. Without gradients, the move itself is the progress.
        self.islands.fresh = self.settings.gradient
        self._tell("on_after_move")

    def _average(self) -> bool:
        """Return whether any island's weights were averaged, on whichever rank."""
        moment = self._last_step, self.trainer.global_step, self.settings.every_n_steps
        due = [
            each for each in self.islands if is_due(each.moves, *moment) and isinstance(each.acting_rule, AveragingPSO)
        ]
        for island in due:
            if island.is_here:
                average(island)
        return bool(due)

    # The rest of a batch and of an epoch

    def start_batch(self, batch: Any, batch_idx: int) -> bool:
        """Return whether a particle asked to skip the rest of the epoch."""
        if len(self.steppers) > len(self.settings.particles) and self.settings.gradient:
            self._compare_shapes()
        self._batches = self.supply.take(batch, batch_idx, [len(each.group) for each in self.steppers])
        self._take_changes("batch")
        hook = "on_train_batch_start"
        return self.mirrors.overridden(hook) and bool(self.world.maximum(-1 in self._call_on_batch(hook, batch_idx)))

    def end_batch(self, batch_idx: int) -> None:
        trainer, interval = self.trainer, self.settings.every_n_steps
        self._take_changes("batch")
        if self.mirrors.overridden("on_train_batch_end"):
            self._call_on_batch("on_train_batch_end", batch_idx)
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        self.supply.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        if due := trainer.global_step // interval > self._last_step // interval:
            self.swarm_step()
        averaged = not due and self._average()
        self._last_step = trainer.global_step
        if last or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self.mirrors.follow("epoch")
        elif due or averaged or self.mirrors.overridden("on_train_batch_end"):
            self.mirrors.follow("batch")
        self._signals.deliver(ask=not self.settings.gradient)

    def start_epoch(self) -> None:
        self._find_readers()
        position = self.supply.position
        if not (position.batch and position.epoch == self.trainer.current_epoch):  # Lightning 2.4 starts it again
            self._hook("on_train_epoch_start")

    def end_epoch(self) -> None:
        trainer, position = self.trainer, self.supply.position
        whole = position.last or trainer.is_last_batch
        self._take_changes("epoch")
        if not whole and self.mirrors.overridden("on_train_epoch_end", "on_train_end", "on_fit_end"):
            self.resume_point = on_cpu(self.export(), copy=True)
        self.call("on_train_epoch_end")
        for stepper in self.steppers:
            stepper.flush_metrics()
        self._log.close_epoch()
        self._log.flush()
        self.mirrors.follow("epoch")
        if whole:
            # Lightning would do this after its checkpoints are saved, and not at all in a resumed epoch.
            self._closing_epoch = True
            lightning.step_plateau_schedulers(trainer)
            self._closing_epoch = False
            self.supply.position = Position(trainer.current_epoch + 1, 0, position.total)

    def step_scheduler(self, species: str, position: int, metric: Any) -> None:
        if (stepper := self.stepper(species)) is None:
            return
        config = stepper.shown.schedulers[position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            stepper.step_scheduler(position, metric)

    def is_monitored_save(self) -> bool:
        """Whether a `ModelCheckpoint` has just entered the file that is being saved under one of the model's scores."""
        earlier, self._kept_files = self._kept_files, lightning.monitored_files(self.trainer)
        return any(not monitor.startswith("swarm/") for monitor, *_ in self._kept_files - earlier)

    def start_validation(self) -> Face:
        """Return the face to validate, which holds the overall leader."""
        self._take_changes("always")
        if not self.started:
            return self.steppers[0].group.face
        self.islands.refresh(scheduled=lightning.validation_is_due(self.trainer))
        return self._show_leader()

    def end_validation(self, face: Face, batches: Callable[[], Iterable[FitnessBatch]]) -> None:
        if self.supply.resumed and self.trainer.sanity_checking:  # the checkpoint has what the first one did
            for mirror in self.mirrors:
                mirror.follow()
            return
        self.supply.position.validated |= self.started
        species = next(each.species for each in self._records if each.face == face.name)
        siblings = [
            each.face for each in self._records if each.species == species and each.count and each.face != face.name
        ]
        for mirror in self.mirrors.take_validation(face, siblings, batches):
            self._after("validation")
            mirror.follow()
        if not self.supply.position.last:
            self.mirrors.follow("batch")

    def call(self, hook: str) -> None:
        """Call one of the user's hooks on every particle, and log what they logged."""
        if self.mirrors.overridden(hook):
            for stepper in self.steppers:
                stepper.call(hook, (self.trainer.current_epoch, self.supply.position.batch))
            self._after(hook)

    def _call_on_batch(self, hook: str, batch_idx: int) -> list[Any]:
        moment = self.trainer.current_epoch, self.supply.position.batch
        pairs = zip(self.steppers, self._batches, strict=True)
        results = [stepper.call_on_batch(hook, moment, batches, batch_idx) for stepper, batches in pairs]
        self._batches = [batches for _, batches in results]
        self._after(hook)
        return [answer for answers, _ in results for answer in answers]

    def _hook(self, hook: str) -> None:
        """Call a hook between batches, where callbacks may have come before and may come after."""
        self._take_changes("epoch")
        self.call(hook)
        if self.mirrors.overridden(hook):
            self.mirrors.follow("epoch")

    def stepper(self, face: str) -> Stepper | None:
        """None once its particles have gone to other shapes."""
        return next((each for each in self.steppers if each.name == face), None)

    # The start and the end

    def place(self, earlier: Saved | None, draws: Draws) -> None:
        """Put the particles where a checkpoint or an earlier fit left them, or else at their starts."""
        resumed, settings = self.supply.resumed, self.settings
        for mirror in self.mirrors:  # what callbacks did in their `on_fit_start`
            mirror.take_changes()
        self.call("on_fit_start")
        for stepper in self.steppers:
            prepare(stepper, settings.gradient)
        self._earlier = earlier if resumed or resume.can_continue(self.steppers, earlier) else None
        if not self._earlier and any(each.champion.result for each in self._records) and self.world.rank == 0:
            console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
        if not self._earlier:
            shards = layout.shards(self._records, self.supply.shards)[1]
            for stepper in (each for each in self.steppers if each.name in draws):
                set_apart(stepper, [shards[each.name] for each in self._records_of(stepper)], draws[stepper.name])
            self._start = Start(self.steppers, settings)
        for stepper, mirror in zip(self.steppers, self.mirrors, strict=True):
            if self._earlier:
                resume.restore_group(stepper, self._earlier, resumed)
            if resumed and stepper.group.face.vectorized is False and settings.execution == "auto":
                stepper.loop("the checkpoint's run did", quietly=self.world.rank > 0)
            if resumed and earlier and stepper.name in earlier.get("uncompiled", ()):
                stepper.stop_compiling("the checkpoint's run stopped compiling", quietly=self.world.rank > 0)
            stepper.settle()
            mirror.follow()
        self.islands.fresh = self.islands.on_schedule = bool(resumed and earlier and earlier["fresh"])
        self._reseed("start")

    def start(self) -> None:
        """Settle what the fitness is, and score the start unless a checkpoint has done that."""
        supply, earlier, self._earlier = self.supply, self._earlier, None
        self._undo.append(self._signals.defer())
        self._find_readers()
        self._take_changes("always")
        self.call("on_train_start")
        self.mirrors.follow("always")
        batches, origin, self._fitness_digest = supply.fitness_batches()
        shards = layout.shards(self._records, supply.shards)[1]
        for stepper in self.steppers:
            records = self._records_of(stepper)
            first = all(each.record.species != records[0].species for each in self.islands)
            scorer = plan.scorer(stepper, self.settings, batches, origin, records[0].species if first else None)
            self._fitness_digest += f" {scorer.fitness.describe()}" * first
            self.islands += [Island(stepper, shards[each.name], scorer, each, self.settings) for each in records]
            if not (supply.resumed and stepper.group.trail and stepper.group.trail.steps):
                stepper.note_values()
        for island in self.islands if earlier else ():
            resume.restore_island(island, earlier or {}, supply.resumed)
        self._last_step, self._kept_files = self.trainer.global_step, lightning.monitored_files(self.trainer)
        if supply.resumed and earlier:
            resume.settle_trainer(self.trainer, earlier)
            if supply.feed is not None and supply.has_data and self.settings.gradient:
                supply.feed.note_resume()
        if not (supply.resumed and earlier and earlier["fitness_digest"] == self._fitness_digest):
            if supply.resumed and self.world.rank == 0:
                console.info("The fitness or its batches differ from the checkpoint's, so its best is scored again.")
            self.islands.score_anew()
            self._report()
        elif self.islands.fresh and supply.position.last and supply.position.validated:
            self._show_leader()
        self.islands.publish()
        self.started = True
        self._tell("on_swarm_start")

    def finish(self) -> None:
        self._signals.deliver(ask=True)
        self._hook("on_train_end")
        self.islands.refresh(scheduled=False)
        if self.trainer.global_step % self.settings.every_n_steps or not self.settings.gradient:
            self._report()
        if self.settings.gradient:
            self.islands.warn_if_worse()

    def end(self) -> None:
        for stepper in self.steppers if self.mirrors.overridden("on_fit_end") else ():
            if (device := stepper.group.face.module.device) != stepper.group.device:  # Lightning has moved the face
                with stepper.as_particles():
                    stepper.group.move_to(device)
        self._hook("on_fit_end")

    def export(self) -> Saved:
        """This rank's particles, and all that the ranks have in common, as plain data. Tensors may be views."""
        position = self.supply.position
        accumulating = not position.last and position.batch % self.trainer.accumulate_grad_batches != 0
        metrics = {name: each for name, each in lightning.latest_metrics(self.trainer).items() if torch.is_tensor(each)}
        return resume.export(self.islands, accumulating) | {
            "seed": self.supply.seed,
            "uncompiled": [each.name for each in self.steppers if each.stopped_compiling],
            "position": asdict(position),
            "fresh": self.islands.fresh and self.islands.on_schedule,
            "fitness_digest": self._fitness_digest,
            "metrics": on_cpu(metrics),
        }

    def close(self) -> None:
        for each in (self.steppers, self.islands):
            each.clear()
        self.mirrors.close()
        for undo in reversed(self._undo):
            undo()
        self._undo = []

    def _records_of(self, stepper: Stepper) -> list[Record]:
        return [each for each in self._records if each.face == stepper.name and each.count]

    def _check_names(self, batch_idx: int) -> None:
        self._names_checked, batches = True, dict(zip(self.steppers, self._batches, strict=True))
        for islands in self.islands.by_species():
            groups = list({each.stepper: batches[each.stepper] for each in islands}.items())
            for name, values in self.settings.search.items():
                unused.check_name(name, values, groups, batch_idx, refuses=not self.supply.resumed)

    def _compare_shapes(self) -> None:
        for islands in self.islands.by_species():
            if islands[0].rule is None or islands[0].face is islands[-1].face:
                continue
            needed = self.steppers[0].name if self.mirrors.first_is_needed else None
            leaving = [each for each in contest.losers(islands) if each != needed]
            if not leaving:
                continue
            self._take_changes("always")
            self.islands.publish()
            if new := regroup(islands, leaving, self._records, self.settings, self.supply):
                self.islands[self.islands.index(islands[0]) : self.islands.index(islands[-1]) + 1] = new
                self.mirrors[:] = [each for each in self.mirrors if each.stepper.name not in leaving]
                self.steppers[:] = [each.stepper for each in self.mirrors]
                self.islands.fresh = False
                for name in leaving:
                    self._retire(name)
                self.mirrors.follow("always")
                self._tell("on_regrouped")

    def _take_back_noise(self, begun: Start) -> None:
        self._start, restored = None, begun.take_back_noise()
        for island in self.islands:
            tensors = restored[self.steppers.index(island.stepper)]
            if result := island.champion.result:
                island.champion.verdict = replace(result, tensors=result.tensors | tensors) if tensors else None
        if any(restored):
            self.islands.score_anew()
            self.islands.fresh = False

    def _show_leader(self) -> Face:
        island = self.islands.leading
        self.mirrors.of(island.face).show(fittest(island.champion.leader), island.leading_row)
        return island.face

    def _take_changes(self, when: When) -> None:
        self.islands.fresh &= not self.mirrors.take_changes(when)

    def _find_readers(self) -> None:
        self.mirrors.find_readers()
        self.islands.watched = self.mirrors[0].readers.asks_for_best

    def _after(self, purpose: str) -> Tensor | None:
        """The user's code has run on the particles."""
        news = self._signals.waiting or any(each.group.news for each in self.steppers)
        self.islands.fresh, (loss, news) = False, self._log.flush(news)
        if news:
            self._signals.agree()
            self.islands.take_news(self.steppers, self.supply.resumed)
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
        best = self.settings.sign * fittest(*(each.champion.result for each in self.islands)).cost
        log_scoring(self.trainer, [Report(island) for island in self.islands], best)

    def _tell(self, event: str) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SwarmObserver):
                getattr(callback, event)(self.trainer, [Report(island) for island in self.islands])
