"""One `Trainer.fit` on one rank: what each of Lightning's hooks does around the algorithm."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit import auto, fold_validation, layout, plan, pruning, saved, training_record
from lightning_particles.fit.algorithm import Algorithm
from lightning_particles.fit.callbacks import ParticleCallbacks
from lightning_particles.fit.feed import Feed, Position
from lightning_particles.fit.footprint import Budget
from lightning_particles.fit.island import Island
from lightning_particles.fit.islands import Islands
from lightning_particles.fit.regroup import prune
from lightning_particles.fit.report import Reporter
from lightning_particles.fit.result import IslandResult, fittest
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import AUTO, Settings, decode, encode
from lightning_particles.fit.signals import Signals
from lightning_particles.fit.start import Scattering
from lightning_particles.fit.user_hooks import UserHooks
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.replica.main_model import MainModel
from lightning_particles.rules import Halving, SwarmRule
from lightning_particles.rules.view import Clock, Pace
from lightning_particles.runtime import lightning
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search import refusals
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Group
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.sync.sync import Sync, When


class Fit:
    """Unless it only reads, a method is collective. `fit/beginning.py` puts the particles in place.

    Args:
        results: Those of all islands, which the fit keeps up to date.
        retire: Is told the name of a group whose architecture was pruned.

    Attributes:
        islands: Empty until training starts, which is when the fitness is settled.
        started: Whether the particles are in place and scored.
        scattering: The start of new particles, until their first step.
        resume_point: The population before the end hooks of an epoch that was cut short, from which a resume goes on.
    """

    def __init__(
        self,
        mains: Mapping[str, MainModel],
        spaces: Mapping[str, SearchSpace],
        results: list[IslandResult],
        settings: Settings,
        feed: Feed,
        retire: Callable[[str], None],
    ) -> None:
        self.trainer, self.world = feed.trainer, feed.world
        self.results, self.settings, self.feed = results, settings, feed
        self._retire = retire
        self._log = TrainingLog(self.trainer, self.world)
        self._signals = Signals(self.trainer, self.world)
        self._budget = Budget(settings, feed)
        self.groups = plan.groups(mains, spaces, results, settings, feed, self._log, self._budget)
        feed.assign(results)
        self.islands = Islands(self.trainer)
        self.sync = Sync(self.groups)
        self.hooks = UserHooks(self.groups, self.islands, feed, self._log, self._signals)
        self.callbacks = ParticleCallbacks(self.groups, self.sync, self.hooks)
        self.reporter = Reporter(self.trainer, self.islands)
        self._algorithm = Algorithm(self.groups, self.islands, results, self.reporter, settings)
        self._rates = training_record.RateRecorder(self.islands)
        self.started = False
        self.scattering: Scattering | None = None
        self.resume_point: Saved | None = None
        self.fitness_digest = ""
        self._on_close = ExitStack()
        self._batches: list[Batches] = []
        self._last_step = 0
        self._rules: dict[str, SwarmRule | None] = {}
        self._pace = Pace(1)
        self._told_of_failure: set[str] = set()
        self._note_rivals()
        self._closing_epoch = False
        self._kept_files: set[tuple[str, str, str]] = set()

    def group(self, name: str) -> Group | None:
        """None once its architecture has been pruned."""
        return next((each for each in self.groups if each.name == name), None)

    def results_of(self, group: Group) -> list[IslandResult]:
        return [each for each in self.results if each.group == group.name and each.count]

    def start_training(self, checkpoint: Saved | None) -> None:
        """Run `on_train_start`, settle the rules and the fitness, and form the islands."""
        self._on_close.callback(self._signals.defer())
        self.sync.find_frequency(self.feed.loader)
        self.take_changes("always")
        self.callbacks.release_trained()
        self.hooks.call("on_train_start")
        self.sync.follow("always")
        batches, origin, self.fitness_digest = self.feed.fitness_batches()
        self._settle_rules(checkpoint)
        self._budget.settle(self.groups, self.results, self._rules)
        settled = replace(self.settings, rule=self._rules, every_n_steps=self._pace.interval)
        shards = layout.island_shards(self.results, self.feed.shards)
        for group in self.groups:
            results = self.results_of(group)
            species = results[0].species
            is_first = all(each.result.species != species for each in self.islands)
            scorer = plan.scorer(group, self.settings, batches, origin, species if is_first else None)
            if is_first:
                self.fitness_digest += f" {scorer.fitness.describe()}"
            group.particles.may_pool |= isinstance(self._rules[species], Halving)
            for each in results:
                own = scorer if each.fold is None else scorer.for_fold(each.fold, batches)
                self.islands.append(Island(group, shards[each.name], own, each, settled))
        training_record.begin(self.islands, self.feed, self._pace)
        self._last_step = self.trainer.global_step
        self._kept_files = lightning.monitored_files(self.trainer)

    def schedule_values(self) -> None:
        """Before the first batch."""
        self._algorithm.schedule_values(Clock(self._last_step, self._last_step, self._pace))

    # A batch

    def start_batch(self, batch: Any, batch_idx: int) -> bool:
        """Return whether a particle asked to skip the rest of the epoch."""
        # Architectures are compared here and not in the swarm step, so that a checkpoint of that leads to the same.
        self._tell_of_failures()
        if len(self.groups) > len(self.settings.particles) and self.settings.gradient:
            self._prune(batch_idx)
        self._batches = self.batches(batch, batch_idx, are_new=True)
        self.take_changes("batch")
        if not self.hooks.overridden("on_train_batch_start"):
            return False
        answers, self._batches = self.hooks.call_on_batch("on_train_batch_start", self._batches, batch_idx)
        return bool(self.world.maximum(-1 in answers))

    def batches(self, batch: Any, batch_idx: int, are_new: bool) -> list[Batches]:
        """Each group's. Callbacks may ask for new ones before `start_batch` does."""
        sizes = [len(each.particles) for each in self.groups]
        return self.feed.take(batch, batch_idx, sizes) if are_new else self._batches

    def step(self, batch_idx: int) -> Tensor | None:
        """Take a gradient step with every particle, and return their mean loss."""
        automatic, device_type = self.trainer.lightning_module.automatic_optimization, self.world.device.type
        will_update = not (automatic and lightning.is_accumulating(self.trainer))
        self._rates.note(self.trainer.global_step)
        if self.islands.drop_candidates():
            for group_sync in self.sync:
                group_sync.rest_on(fittest(*(each.winner for each in self.results_of(group_sync.group))))
        # Lightning has autocast on, but only the user's step belongs under it.
        plain = torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
        with plain, self.callbacks.in_step():
            self._algorithm.train_batch(self._batches, batch_idx, will_update)
        loss = self.hooks.finish("step")
        if not automatic:
            self._count_manual_steps()
        if self.scattering:
            scattering, self.scattering = self.scattering, None
            scattering.take_back_noise(self.islands)
        self.sync.follow("batch")
        return loss

    def end_batch(self, batch_idx: int) -> None:
        trainer = self.trainer
        self.take_changes("batch")
        has_hook = self.hooks.overridden("on_train_batch_end")
        if has_hook:
            self.hooks.call_on_batch("on_train_batch_end", self._batches, batch_idx)
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        self.feed.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        moved = self._algorithm.after_batch(Clock(self._last_step, trainer.global_step, self._pace))
        self._last_step = trainer.global_step
        if last or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self.sync.follow("epoch")
        elif moved or has_hook:
            self.sync.follow("batch")
        self._signals.deliver(ask=not self.settings.gradient)

    def step_scheduler(self, name: str, position: int, metric: Any) -> None:
        group = self.group(name)
        if group is None:
            return
        config = group.shown.schedulers[position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            group.step_scheduler(position, metric)

    # An epoch

    def start_epoch(self) -> None:
        self.sync.find_frequency(self.feed.loader)
        position = self.feed.position
        if not (position.batch and position.epoch == self.trainer.current_epoch):  # Lightning 2.4 starts it again
            self._call_between_batches("on_train_epoch_start")

    def end_epoch(self) -> None:
        trainer, position = self.trainer, self.feed.position
        whole = position.last or trainer.is_last_batch
        self.take_changes("epoch")
        if not whole and self.hooks.overridden("on_train_epoch_end", "on_train_end", "on_fit_end"):
            self.resume_point = on_cpu(self.export(), copy=True)
        self.hooks.call("on_train_epoch_end")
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

    def start_validation(self) -> MainModel:
        """Return the main model to validate, which holds the overall leader."""
        self.take_changes("always")
        if not self.started:
            self.sync.bring_up_to_date()
            return self.groups[0].main
        if not lightning.is_accumulating(self.trainer):
            for group in self.groups:
                group.clear_stray_gradients()
        self.islands.refresh(scheduled=lightning.validation_is_due(self.trainer))
        self.reporter.show_scoring()
        return self.show_leader()

    def show_leader(self) -> MainModel:
        island = self.islands.leading
        self.sync.of(island.main).show(fittest(island.result.published.leader), island.leading_row)
        return island.main

    def end_validation(self, main: MainModel, batches: Callable[[], Iterable[FitnessBatch]]) -> None:
        species = next(each.species for each in self.results if each.group == main.name)
        siblings = {each.group for each in self.results if each.species == species and each.count} - {main.name}
        is_resumed_check = self.feed.resumed and self.trainer.sanity_checking
        if is_resumed_check and not any(each.lacks_code() for each in self.sync):  # the checkpoint has all that it did
            self.callbacks.conclude_validation()
            self.sync.drop_edits(tensors=True)
            self.sync.follow("always")
            return
        if self.started:
            self.feed.position.validated = True
        if self.settings.folds:
            with self.callbacks.after_validation(None):
                fold_validation.discard_changes(self.sync.of(main), has_siblings=bool(siblings))
            self.sync.follow("batch")
            return
        with self.callbacks.after_validation(batches) as repeated:
            if not repeated:
                repeated += self.sync.take_validation(main, siblings, batches)
        for group_sync in repeated:
            self.hooks.finish("validation")
            group_sync.follow()
        if not self.feed.position.last:
            self.sync.follow("batch")

    # The end

    def end_training(self) -> None:
        self._signals.deliver(ask=True)
        self._call_between_batches("on_train_end")
        self.islands.refresh(scheduled=False)
        if self.trainer.global_step % self._pace.interval or not self.settings.gradient:
            self.reporter.log_scoring()
        if self.settings.gradient:
            self.islands.warn_if_worse()
        self._tell_of_failures()

    def end(self) -> None:
        if self.hooks.overridden("on_fit_end"):
            for group in self.groups:
                if group.main.module.device != group.particles.device:  # Lightning has moved the main model
                    with group.as_particles():
                        group.particles.move_to(group.main.module.device)
        self._call_between_batches("on_fit_end")

    def close(self) -> None:
        self.groups.clear()
        self.islands.clear()
        self.sync.close()
        self._on_close.close()

    # Checkpoints

    def is_monitored_save(self) -> bool:
        """Whether a `ModelCheckpoint` has just entered the file that is being saved under one of the model's scores."""
        earlier, self._kept_files = self._kept_files, lightning.monitored_files(self.trainer)
        return any(not monitor.startswith("swarm/") for monitor, *_ in self._kept_files - earlier)

    def export(self) -> Saved:
        """This rank's particles, and all that the ranks have in common, as plain data. Tensors may be views."""
        position = self.feed.position
        accumulating = not position.last and position.batch % self.trainer.accumulate_grad_batches != 0
        metrics = {name: each for name, each in lightning.latest_metrics(self.trainer).items() if torch.is_tensor(each)}
        return saved.without_objects(saved.export(self.islands, accumulating)) | {
            "callbacks": {each.key: each.state_dict() for each in self.callbacks.copied},
            "seed": self.feed.seed,
            "rules": encode(self._rules),
            "pace": asdict(self._pace),
            "uncompiled": [each.name for each in self.groups if each.execution.stopped_compiling],
            "failures": {each.name: each.faults.failure for each in self.groups if each.faults.failure},
            "search": encode(self.settings.search),
            "position": asdict(position),
            "fresh": self.islands.are_scored_on_schedule,
            "fitness_digest": self.fitness_digest,
            "metrics": on_cpu(metrics),
        }

    def _settle_rules(self, checkpoint: Saved | None) -> None:
        """What was left to the package stays as the checkpoint's run had it."""
        settings = self.settings
        if checkpoint is None:
            groups: dict[str, list[Group]] = {}
            for group in self.groups:
                groups.setdefault(self.results_of(group)[0].species, []).append(group)
            self._rules = auto.choose_rules(groups, settings, self.feed)
            self._pace = auto.choose_pace(self._rules, self.groups, self.results, settings, self.feed)
        else:
            earlier, pace = decode(checkpoint["rules"]), Pace(**checkpoint["pace"])
            self._rules = {name: earlier[name] if rule == AUTO else rule for name, rule in settings.rule.items()}
            self._pace = replace(pace, interval=settings.every_n_steps or pace.interval)

    def _call_between_batches(self, hook: str) -> None:
        """Callbacks may have come before, and may come after."""
        self.take_changes("epoch")
        if self.hooks.overridden(hook):
            self.hooks.call(hook)
            self.sync.follow("epoch")

    def take_changes(self, when: When) -> None:
        if self.sync.take_changes(when):
            self.islands.note_change()

    def _note_rivals(self) -> None:
        species = {each.group: each.species for each in self.results}
        for group in self.groups:
            others = [each for each in self.groups if each is not group and species[each.name] == species[group.name]]
            group.faults.rivals = [each.faults for each in others]

    def _tell_of_failures(self) -> None:
        for group in self.groups:
            if group.faults.failure and group.name not in self._told_of_failure:
                self._told_of_failure.add(group.name)
                why = f"raised an exception by step {self.trainer.global_step}"
                lightning.rank_zero_warn(f"{refusals.dropped(group.space.fixed, why)}\n{group.faults.failure}")

    def _prune(self, batch_idx: int) -> None:
        needed = self.groups[0].name if self.sync.first_is_needed else None
        for islands in self.islands.by_species():
            # Copying a particle loses the gradients that it is accumulating.
            is_between_updates = batch_idx % self.trainer.accumulate_grad_batches == 0
            failed = [each.group.name for each in islands if each.group.faults.failure and is_between_updates]
            leaving = [each for each in dict.fromkeys(failed or pruning.losers(islands)) if each != needed]
            if not leaving:
                continue
            self.take_changes("always")
            self.islands.publish()
            successors = prune(islands, leaving, self.results, self.feed)
            if successors is None:
                continue
            self.islands[self.islands.index(islands[0]) : self.islands.index(islands[-1]) + 1] = successors
            self.islands.note_change()
            self.feed.assign(self.results)
            self.sync[:] = [each for each in self.sync if each.group.name not in leaving]
            self.groups[:] = [each.group for each in self.sync]
            for name in leaving:
                self._retire(name)
            self._note_rivals()
            self.sync.follow("always")
            self.reporter.tell("on_regrouped")

    def _count_manual_steps(self) -> None:
        """One model took as many optimizer steps as the busiest particle."""
        steps = max(proxy.strategy.take_steps() for each in self.groups for proxy in each.particles.proxies)
        for _ in range(self.world.maximum(steps)):
            lightning.count_manual_step(self.trainer)
