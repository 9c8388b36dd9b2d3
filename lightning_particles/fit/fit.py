"""The algorithm: one fit on one rank, and the order of all its collectives."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit import layout, plan, pruning, unused
from lightning_particles.fit import saved as resume
from lightning_particles.fit.averaging import average
from lightning_particles.fit.feed import Feed, Position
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
from lightning_particles.replica.main_model import MainModel
from lightning_particles.rules.default_search import AveragingPSO, is_due
from lightning_particles.runtime import lightning
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Group
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.sync.sync import Sync, When


class Fit:
    """Unless it only reads, a method is collective.

    Args:
        records: Those of all islands, which the fit keeps up to date.
        retire: Is told the name of a main model whose particles have gone to other shapes.

    Attributes:
        islands: Empty until training starts, which is when the fitness is settled.
        started: Whether the particles are in place and scored.
        resume_point: The population before the end hooks of an epoch that was cut short, from which a resume goes on.
    """

    def __init__(
        self,
        mains: Mapping[str, MainModel],
        spaces: Mapping[str, SearchSpace],
        records: list[Record],
        settings: Settings,
        feed: Feed,
        retire: Callable[[str], None],
    ) -> None:
        self.trainer, self.world, self.settings, self.feed = feed.trainer, feed.world, settings, feed
        self._records, self._retire, self._log = records, retire, TrainingLog(self.trainer, self.world)
        self.groups = plan.groups(mains, spaces, records, settings, feed, self._log)
        self.sync = Sync(self.groups)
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
            for group, batches in zip(self.groups, self._batches, strict=True):
                group.step(batches, batch_idx, update)
        loss = self._after("step")
        if not automatic:
            self._count_manual_steps()
        if self._start:
            self._take_back_noise(self._start)
        self.sync.follow("batch")
        return loss

    def swarm_step(self) -> None:
        self.islands.score(scheduled=True)
        self._report()
        self._tell("on_before_move")
        for island in self.islands:
            island.move()
        for group in self.groups:
            group.settle()
            group.note_values()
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
        if len(self.groups) > len(self.settings.particles) and self.settings.gradient:
            self._compare_shapes()
        self._batches = self.feed.take(batch, batch_idx, [len(each.particles) for each in self.groups])
        self._take_changes("batch")
        hook = "on_train_batch_start"
        return self.sync.overridden(hook) and bool(self.world.maximum(-1 in self._call_on_batch(hook, batch_idx)))

    def end_batch(self, batch_idx: int) -> None:
        trainer, interval = self.trainer, self.settings.every_n_steps
        self._take_changes("batch")
        if self.sync.overridden("on_train_batch_end"):
            self._call_on_batch("on_train_batch_end", batch_idx)
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        self.feed.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        if due := trainer.global_step // interval > self._last_step // interval:
            self.swarm_step()
        averaged = not due and self._average()
        self._last_step = trainer.global_step
        if last or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self.sync.follow("epoch")
        elif due or averaged or self.sync.overridden("on_train_batch_end"):
            self.sync.follow("batch")
        self._signals.deliver(ask=not self.settings.gradient)

    def start_epoch(self) -> None:
        self._find_frequency()
        position = self.feed.position
        if not (position.batch and position.epoch == self.trainer.current_epoch):  # Lightning 2.4 starts it again
            self._hook("on_train_epoch_start")

    def end_epoch(self) -> None:
        trainer, position = self.trainer, self.feed.position
        whole = position.last or trainer.is_last_batch
        self._take_changes("epoch")
        if not whole and self.sync.overridden("on_train_epoch_end", "on_train_end", "on_fit_end"):
            self.resume_point = on_cpu(self.export(), copy=True)
        self.call("on_train_epoch_end")
        for group in self.groups:
            group.flush_metrics()
        self._log.close_epoch()
        self._log.flush()
        self.sync.follow("epoch")
        if whole:
            # Lightning would do this after its checkpoints are saved, and not at all in a resumed epoch.
            self._closing_epoch = True
            lightning.step_plateau_schedulers(trainer)
            self._closing_epoch = False
            self.feed.position = Position(trainer.current_epoch + 1, 0, position.total)

    def step_scheduler(self, species: str, position: int, metric: Any) -> None:
        if (group := self.group(species)) is None:
            return
        config = group.shown.schedulers[position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            group.step_scheduler(position, metric)

    def is_monitored_save(self) -> bool:
        """Whether a `ModelCheckpoint` has just entered the file that is being saved under one of the model's scores."""
        earlier, self._kept_files = self._kept_files, lightning.monitored_files(self.trainer)
        return any(not monitor.startswith("swarm/") for monitor, *_ in self._kept_files - earlier)

    def start_validation(self) -> MainModel:
        """Return the main model to validate, which holds the overall leader."""
        self._take_changes("always")
        if not self.started:
            return self.groups[0].particles.main
        self.islands.refresh(scheduled=lightning.validation_is_due(self.trainer))
        return self._show_leader()

    def end_validation(self, main: MainModel, batches: Callable[[], Iterable[FitnessBatch]]) -> None:
        if self.feed.resumed and self.trainer.sanity_checking:  # the checkpoint has what the first one did
            for group_sync in self.sync:
                group_sync.follow()
            return
        self.feed.position.validated |= self.started
        species = next(each.species for each in self._records if each.main == main.name)
        siblings = [
            each.main for each in self._records if each.species == species and each.count and each.main != main.name
        ]
        for group_sync in self.sync.take_validation(main, siblings, batches):
            self._after("validation")
            group_sync.follow()
        if not self.feed.position.last:
            self.sync.follow("batch")

    def call(self, hook: str) -> None:
        """Call one of the user's hooks on every particle, and log what they logged."""
        if self.sync.overridden(hook):
            for group in self.groups:
                group.call(hook, (self.trainer.current_epoch, self.feed.position.batch))
            self._after(hook)

    def _call_on_batch(self, hook: str, batch_idx: int) -> list[Any]:
        moment = self.trainer.current_epoch, self.feed.position.batch
        pairs = zip(self.groups, self._batches, strict=True)
        results = [group.call_on_batch(hook, moment, batches, batch_idx) for group, batches in pairs]
        self._batches = [batches for _, batches in results]
        self._after(hook)
        return [answer for answers, _ in results for answer in answers]

    def _hook(self, hook: str) -> None:
        """Call a hook between batches, where callbacks may have come before and may come after."""
        self._take_changes("epoch")
        self.call(hook)
        if self.sync.overridden(hook):
            self.sync.follow("epoch")

    def group(self, main: str) -> Group | None:
        """None once its particles have gone to other shapes."""
        return next((each for each in self.groups if each.name == main), None)

    # The start and the end

    def place(self, earlier: Saved | None, draws: Draws) -> None:
        """Put the particles where a checkpoint or an earlier fit left them, or else at their starts."""
        resumed, settings = self.feed.resumed, self.settings
        for group_sync in self.sync:  # what callbacks did in their `on_fit_start`
            group_sync.take_changes()
        self.call("on_fit_start")
        for group in self.groups:
            prepare(group, settings.gradient)
        self._earlier = earlier if resumed or resume.can_continue(self.groups, earlier) else None
        if not self._earlier and any(each.champion.result for each in self._records) and self.world.rank == 0:
            console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
        if not self._earlier:
            shards = layout.shards(self._records, self.feed.shards)[1]
            for group in (each for each in self.groups if each.name in draws):
                set_apart(group, [shards[each.name] for each in self._records_of(group)], draws[group.name])
            self._start = Start(self.groups, settings)
        for group, group_sync in zip(self.groups, self.sync, strict=True):
            if self._earlier:
                resume.restore_group(group, self._earlier, resumed)
            if resumed and group.particles.main.vectorized is False and settings.execution == "auto":
                group.loop("the checkpoint's run did", quietly=self.world.rank > 0)
            if resumed and earlier and group.name in earlier.get("uncompiled", ()):
                group.stop_compiling("the checkpoint's run stopped compiling", quietly=self.world.rank > 0)
            group.settle()
            group_sync.follow()
        self.islands.fresh = self.islands.on_schedule = bool(resumed and earlier and earlier["fresh"])
        self._reseed("start")

    def start(self) -> None:
        """Settle what the fitness is, and score the start unless a checkpoint has done that."""
        feed, earlier, self._earlier = self.feed, self._earlier, None
        self._undo.append(self._signals.defer())
        self._find_frequency()
        self._take_changes("always")
        self.call("on_train_start")
        self.sync.follow("always")
        batches, origin, self._fitness_digest = feed.fitness_batches()
        shards = layout.shards(self._records, feed.shards)[1]
        for group in self.groups:
            records = self._records_of(group)
            first = all(each.record.species != records[0].species for each in self.islands)
            scorer = plan.scorer(group, self.settings, batches, origin, records[0].species if first else None)
            self._fitness_digest += f" {scorer.fitness.describe()}" * first
            self.islands += [Island(group, shards[each.name], scorer, each, self.settings) for each in records]
            if not (feed.resumed and group.particles.trail and group.particles.trail.steps):
                group.note_values()
        for island in self.islands if earlier else ():
            resume.restore_island(island, earlier or {}, feed.resumed)
        self._last_step, self._kept_files = self.trainer.global_step, lightning.monitored_files(self.trainer)
        if feed.resumed and earlier:
            resume.settle_trainer(self.trainer, earlier)
            if feed.loader is not None and feed.has_data and self.settings.gradient:
                feed.loader.note_resume()
        if not (feed.resumed and earlier and earlier["fitness_digest"] == self._fitness_digest):
            if feed.resumed and self.world.rank == 0:
                console.info("The fitness or its batches differ from the checkpoint's, so its best is scored again.")
            self.islands.score_anew()
            self._report()
        elif self.islands.fresh and feed.position.last and feed.position.validated:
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
        for group in self.groups if self.sync.overridden("on_fit_end") else ():
            if (
                device := group.particles.main.module.device
            ) != group.particles.device:  # Lightning has moved the main model
                with group.as_particles():
                    group.particles.move_to(device)
        self._hook("on_fit_end")

    def export(self) -> Saved:
        """This rank's particles, and all that the ranks have in common, as plain data. Tensors may be views."""
        position = self.feed.position
        accumulating = not position.last and position.batch % self.trainer.accumulate_grad_batches != 0
        metrics = {name: each for name, each in lightning.latest_metrics(self.trainer).items() if torch.is_tensor(each)}
        return resume.export(self.islands, accumulating) | {
            "seed": self.feed.seed,
            "uncompiled": [each.name for each in self.groups if each.stopped_compiling],
            "position": asdict(position),
            "fresh": self.islands.fresh and self.islands.on_schedule,
            "fitness_digest": self._fitness_digest,
            "metrics": on_cpu(metrics),
        }

    def close(self) -> None:
        for each in (self.groups, self.islands):
            each.clear()
        self.sync.close()
        for undo in reversed(self._undo):
            undo()
        self._undo = []

    def _records_of(self, group: Group) -> list[Record]:
        return [each for each in self._records if each.main == group.name and each.count]

    def _check_names(self, batch_idx: int) -> None:
        self._names_checked, batches = True, dict(zip(self.groups, self._batches, strict=True))
        for islands in self.islands.by_species():
            groups = list({each.group: batches[each.group] for each in islands}.items())
            for name, values in self.settings.search.items():
                unused.check_name(name, values, groups, batch_idx, refuses=not self.feed.resumed)

    def _compare_shapes(self) -> None:
        for islands in self.islands.by_species():
            if islands[0].rule is None or islands[0].main is islands[-1].main:
                continue
            needed = self.groups[0].name if self.sync.first_is_needed else None
            leaving = [each for each in pruning.losers(islands) if each != needed]
            if not leaving:
                continue
            self._take_changes("always")
            self.islands.publish()
            if new := regroup(islands, leaving, self._records, self.settings, self.feed):
                self.islands[self.islands.index(islands[0]) : self.islands.index(islands[-1]) + 1] = new
                self.sync[:] = [each for each in self.sync if each.group.name not in leaving]
                self.groups[:] = [each.group for each in self.sync]
                self.islands.fresh = False
                for name in leaving:
                    self._retire(name)
                self.sync.follow("always")
                self._tell("on_pruned")

    def _take_back_noise(self, begun: Start) -> None:
        self._start, restored = None, begun.take_back_noise()
        for island in self.islands:
            tensors = restored[self.groups.index(island.group)]
            if result := island.champion.result:
                island.champion.verdict = replace(result, tensors=result.tensors | tensors) if tensors else None
        if any(restored):
            self.islands.score_anew()
            self.islands.fresh = False

    def _show_leader(self) -> MainModel:
        island = self.islands.leading
        self.sync.of(island.main).show(fittest(island.champion.leader), island.leading_row)
        return island.main

    def _take_changes(self, when: When) -> None:
        self.islands.fresh &= not self.sync.take_changes(when)

    def _find_frequency(self) -> None:
        self.sync.find_frequency(self.feed.loader)
        self.islands.watched = self.sync[0].frequency.asks_for_best

    def _after(self, purpose: str) -> Tensor | None:
        """The user's code has run on the particles."""
        events = self._signals.waiting or any(each.particles.events for each in self.groups)
        self.islands.fresh, (loss, events) = False, self._log.flush(events)
        if events:
            self._signals.agree()
            self.islands.take_events(self.groups, self.feed.resumed)
        self._reseed(purpose)
        return loss

    def _reseed(self, purpose: str) -> None:
        """Leave a random state that is the same on every rank, for whatever Lightning runs next."""
        seed_all(derive(self.feed.seed, "after", purpose, self.feed.position.total), self.world.device)

    def _count_manual_steps(self) -> None:
        """One model took as many optimizer steps as the busiest particle."""
        steps = max(proxy.strategy.take_steps() for each in self.groups for proxy in each.particles.proxies)
        for _ in range(self.world.maximum(steps)):
            lightning.count_manual_step(self.trainer)

    def _report(self) -> None:
        best = self.settings.sign * fittest(*(each.champion.result for each in self.islands)).cost
        log_scoring(self.trainer, [Report(island) for island in self.islands], best)

    def _tell(self, event: str) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SwarmObserver):
                getattr(callback, event)(self.trainer, [Report(island) for island in self.islands])
