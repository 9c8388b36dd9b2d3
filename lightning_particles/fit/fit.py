"""The algorithm: one fit on one rank, and the order of all its collectives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit import contest, exchange, layout, plan, resume, unused
from lightning_particles.fit.champion import fittest
from lightning_particles.fit.island import Island, own_scores
from lightning_particles.fit.layout import Record
from lightning_particles.fit.mirror import Mirror
from lightning_particles.fit.readers import find_readers, point_at_face
from lightning_particles.fit.regroup import regroup
from lightning_particles.fit.report import Report, SwarmObserver, log_scoring
from lightning_particles.fit.resume import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.fit.signals import Signals
from lightning_particles.fit.start import Draws, Start, prepare, set_apart
from lightning_particles.fit.supply import Position, Supply
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica.face import Face
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import overrides, rank_zero_warn
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.stepper import Stepper

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")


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
        self.mirrors = [Mirror(stepper) for stepper in self.steppers]
        self.islands: list[Island] = []
        self._undo: list[Callable[[], None]] = []
        self._signals = Signals(self.trainer, self.world)
        self._readers_of: object = None
        self._start: Start | None = None
        self.resume_point: Saved | None = None
        self.started = self._closing_epoch = self._names_checked = False
        self._earlier: Saved | None = None
        self._batches: list[Batches] = []
        # Whether the leaders come from the particles as they are now, and whether that scoring was on the schedule.
        self._fresh = self._on_schedule = False
        self._fitness_digest, self._last_step = "", 0
        self._kept_files: set[tuple[str, str, str]] = set()
        self._first_results: dict[str, Candidate | None] = {}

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
        self._follow("batch")
        return loss

    def swarm_step(self) -> None:
        self.score(scheduled=True)
        self._report()
        self._tell("on_before_move")
        for island in self.islands:
            island.move()
        for stepper in self.steppers:
            stepper.settle()
            stepper.note_values()
        # A gradient fit validates the leader that it just found. Without gradients, the move itself is the progress.
        self._fresh = self.settings.gradient
        self._tell("on_after_move")

    def score(self, scheduled: bool) -> None:
        """Score every particle, and agree on each island's leader. Only a scheduled scoring may steer the rule."""
        scores = {}
        for stepper, islands in groupby(self.islands, lambda island: island.stepper):
            own = own_scores(stepper, scorer := next(islands).scorer)
            scores[stepper] = own, {stepper.group.indices[row]: error for row, error in scorer.errors.items()}
        for stepper in self.steppers:
            stepper.group.check_storage()
            stepper.agree_on_path()
        for island in self.islands:
            island.gather(*scores[island.stepper], scheduled)
        proposals = {island: island.propose(peers) for peers in self._by_species() for island in peers}
        # The proposals of islands that share a group and a world are scored as one stack.
        for _, islands in groupby(self.islands, lambda island: (island.stepper, island.keeper)):
            members = list(islands)
            scored = iter(members[0].scored([each for island in members for each in proposals[island]]))
            for island in members:
                island.agree([next(scored) for _ in proposals[island]], scheduled)
        exchange.tell_scores(self.islands, self.world)
        if self.mirrors[0].readers.asks_for_best:
            exchange.tell_weights(self.islands, self.world)
        for stepper, islands in groupby(self.islands, lambda island: island.stepper) if scheduled else ():
            stepper.leader = min(islands, key=lambda each: float(each.cost(each.fitness).min())).leading_row
        self._fresh, self._on_schedule = True, scheduled
        if all(island.view is None for island in self.islands):
            raise RuntimeError(self._obituary())

    # The rest of a batch and of an epoch

    def start_batch(self, batch: Any, batch_idx: int) -> bool:
        """Return whether a particle asked to skip the rest of the epoch."""
        if len(self.steppers) > len(self.settings.particles) and self.settings.gradient:
            self._compare_shapes()
        self._batches = self.supply.take(batch, batch_idx, [len(each.group) for each in self.steppers])
        self._take_changes("batch")
        hook = "on_train_batch_start"
        return self._overridden(hook) and bool(self.world.maximum(-1 in self._call_on_batch(hook, batch_idx)))

    def end_batch(self, batch_idx: int) -> None:
        trainer, interval = self.trainer, self.settings.every_n_steps
        self._take_changes("batch")
        if self._overridden("on_train_batch_end"):
            self._call_on_batch("on_train_batch_end", batch_idx)
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        self.supply.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        if due := trainer.global_step // interval > self._last_step // interval:
            self.swarm_step()
        self._last_step = trainer.global_step
        if last or trainer.should_stop or trainer.global_step == trainer.max_steps:
            self._follow("epoch")
        elif due or self._overridden("on_train_batch_end"):
            self._follow("batch")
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
        if not whole and self._overridden("on_train_epoch_end", "on_train_end", "on_fit_end"):
            self.resume_point = on_cpu(self.export(), copy=True)
        self.call("on_train_epoch_end")
        for stepper in self.steppers:
            stepper.flush_metrics()
        self._log.close_epoch()
        self._log.flush()
        self._follow("epoch")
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

    def refresh(self, scheduled: bool) -> None:
        """Bring the leaders and the bests up to date."""
        if not self._fresh:
            self.score(scheduled)
        for island in self.islands:
            if scheduled:
                island.champion.best = fittest(island.champion.best, island.champion.leader)
            island.recheck(scheduled)
        self._publish()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Bring them up to date for the block alone, so that saving a checkpoint changes nothing."""
        owners = [part for each in self.islands for part in (each, each.champion, each.record, each.record.champion)]
        earlier, flags = [dict(vars(each)) for each in owners], (self._fresh, self._on_schedule)
        self.refresh(scheduled=False)
        try:
            yield
        finally:
            self._fresh, self._on_schedule = flags
            for each, fields in zip(owners, earlier, strict=True):
                vars(each).update(fields)

    def is_monitored_save(self) -> bool:
        """Whether a `ModelCheckpoint` has just entered the file that is being saved under one of the model's scores."""
        earlier, self._kept_files = self._kept_files, lightning.monitored_files(self.trainer)
        return any(not monitor.startswith("swarm/") for monitor, *_ in self._kept_files - earlier)

    def start_validation(self) -> Face:
        """Return the face to validate, which holds the overall leader."""
        self._take_changes("always")
        if not self.started:
            return self.steppers[0].group.face
        self.refresh(scheduled=lightning.validation_is_due(self.trainer))
        return self._show_leader()

    def end_validation(self, face: Face, batches: Callable[[], Iterable[FitnessBatch]]) -> None:
        if self.supply.resumed and self.trainer.sanity_checking:  # the checkpoint has what the first one did
            for mirror in self.mirrors:
                mirror.follow()
            return
        self.supply.position.validated |= self.started
        species = {each.face: each.species for each in self._records}
        siblings = [
            each for each in self.steppers if species[each.name] == species[face.name] and each.name != face.name
        ]
        changes = self._mirror(face).validation_changes() if siblings else None
        for stepper, mirror in zip(self.steppers, self.mirrors, strict=True):
            if changes and stepper in siblings:
                repeated = mirror.take_from_sibling(changes, batches)
            elif stepper.group.face is face:
                repeated = mirror.take_validation(batches)
            else:
                mirror.take_changes()
                continue
            if repeated:
                self._after("validation")
                mirror.follow()
        if not self.supply.position.last:
            self._follow("batch")

    def call(self, hook: str) -> None:
        """Call one of the user's hooks on every particle, and log what they logged."""
        if self._overridden(hook):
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
        if self._overridden(hook):
            self._follow("epoch")

    def stepper(self, face: str) -> Stepper | None:
        """None once its particles have gone to other shapes."""
        return next((each for each in self.steppers if each.name == face), None)

    def _mirror(self, face: Face) -> Mirror:
        return self.mirrors[[each.name for each in self.steppers].index(face.name)]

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
        self._fresh = self._on_schedule = bool(resumed and earlier and earlier["fresh"])
        self._reseed("start")

    def start(self) -> None:
        """Settle what the fitness is, and score the start unless a checkpoint has done that."""
        supply, earlier, self._earlier = self.supply, self._earlier, None
        self._undo.append(self._signals.defer())
        self._find_readers()
        self._take_changes("always")
        self.call("on_train_start")
        self._follow("always")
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
            self._score_anew()
            self._report()
        elif self._fresh and supply.position.last and supply.position.validated:
            self._show_leader()
        self._publish()
        self.started = True
        self._tell("on_swarm_start")

    def finish(self) -> None:
        self._signals.deliver(ask=True)
        self._hook("on_train_end")
        self.refresh(scheduled=False)
        if self.trainer.global_step % self.settings.every_n_steps or not self.settings.gradient:
            self._report()
        for islands in self._by_species() if self.settings.gradient else ():
            island = min(islands, key=lambda each: getattr(each.champion.result, "cost", torch.inf))
            leader, first = island.champion.leader, island.champion.result
            if leader and first and self._is_first(island, first) and leader.cost - first.cost > 0.05 * abs(first.cost):
                rank_zero_warn(
                    f"The best of {island.record.species!r} is still its start: training took "
                    f"{island.scorer.fitness.describe()} from {island.sign * first.cost:.4g} to "
                    f"{island.sign * leader.cost:.4g}. If that is progress, "
                    "pass the other mode=; otherwise lower the learning rate."
                )

    def end(self) -> None:
        for stepper in self.steppers if self._overridden("on_fit_end") else ():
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
            "fresh": self._fresh and self._on_schedule,
            "fitness_digest": self._fitness_digest,
            "metrics": on_cpu(metrics),
        }

    def close(self) -> None:
        self.steppers, self.mirrors, self.islands = [], [], []
        for undo in reversed(self._undo):
            undo()
        self._undo = []

    def _score_anew(self) -> None:
        """Earlier scores no longer compare, and the rule begins."""
        for island in self.islands:
            island.forget()
            island.rescore()
        self.score(scheduled=True)
        self._first_results = {each.name: (best := each.champion.result) and best.hollow() for each in self.islands}

    def _is_first(self, island: Island, candidate: Candidate) -> bool:
        first = self._first_results.get(island.name)
        return first is not None and (first.label, first.cost) == (candidate.label, candidate.cost)

    def _records_of(self, stepper: Stepper) -> list[Record]:
        return [each for each in self._records if each.face == stepper.name and each.count]

    def _by_species(self) -> list[list[Island]]:
        return [list(islands) for _, islands in groupby(self.islands, lambda island: island.record.species)]

    def _publish(self) -> None:
        """Every rank gets every island's best, whole."""
        exchange.tell_scores(self.islands, self.world)
        exchange.tell_weights(self.islands, self.world)

    def _check_names(self, batch_idx: int) -> None:
        self._names_checked, batches = True, dict(zip(self.steppers, self._batches, strict=True))
        for islands in self._by_species():
            groups = list({each.stepper: batches[each.stepper] for each in islands}.items())
            for name, values in self.settings.search.items():
                unused.check_name(name, values, groups, batch_idx, refuses=not self.supply.resumed)

    def _compare_shapes(self) -> None:
        for islands in self._by_species():
            if islands[0].rule is None or islands[0].face is islands[-1].face:
                continue
            readers = self.mirrors[0].readers
            data_reads = readers.each_batch or self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
            # The first face makes the data.
            leaving = [each for each in contest.losers(islands) if not (data_reads and each == self.steppers[0].name)]
            if not leaving:
                continue
            self._take_changes("always")
            self._publish()
            if new := regroup(islands, leaving, self._records, self.settings, self.supply):
                self.islands[self.islands.index(islands[0]) : self.islands.index(islands[-1]) + 1] = new
                kept = [pair for pair in zip(self.steppers, self.mirrors, strict=True) if pair[0].name not in leaving]
                self.steppers[:], self.mirrors[:] = zip(*kept, strict=True)
                self._fresh = False
                for name in leaving:
                    self._retire(name)
                self._follow("always")
                self._tell("on_regrouped")

    def _take_back_noise(self, begun: Start) -> None:
        self._start, restored = None, begun.take_back_noise()
        for island in self.islands:
            tensors = restored[self.steppers.index(island.stepper)]
            if result := island.champion.result:
                island.champion.verdict = replace(result, tensors=result.tensors | tensors) if tensors else None
        if any(restored):
            self._score_anew()
            self._fresh = False

    def _show_leader(self) -> Face:
        island = min(
            (each for each in self.islands if each.champion.leader), key=lambda each: fittest(each.champion.leader).cost
        )
        self._mirror(island.face).show(fittest(island.champion.leader), island.leading_row)
        return island.face

    def _find_readers(self) -> None:
        """Once for each loader, and again after the model has edited its surroundings."""
        key = self.supply.feed, [each.surroundings_edited for each in self.steppers]
        if key != self._readers_of:
            self._readers_of, loader = key, getattr(self.supply.feed, "loader", None)
            for stepper, mirror in zip(self.steppers, self.mirrors, strict=True):
                trainer: Any = self.trainer
                self._undo += point_at_face([loader, trainer.datamodule, *trainer.callbacks], stepper.group.face)
                mirror.readers = find_readers(trainer, stepper.group.face, loader, self.world)

    def _follow(self, when: Literal["batch", "epoch", "always"]) -> None:
        """Bring the faces up to date, if anyone can tell at such a point."""
        for stepper, mirror in zip(self.steppers, self.mirrors, strict=True):
            readers = mirror.readers
            if when == "always" or (readers.acts if when == "batch" else readers.each_epoch):
                mirror.follow()
            elif readers.each_batch and (not stepper.together or self._overridden(*_BATCH_HOOKS)):
                mirror.follow(weights=False)

    def _take_changes(self, when: Literal["batch", "epoch", "always"]) -> None:
        for mirror in self.mirrors:
            if when == "always" or (mirror.readers.acts if when == "batch" else mirror.readers.each_epoch):
                self._fresh &= not mirror.take_changes()

    def _obituary(self) -> str:
        remedy, step = "check the model's start and the fitness", self.trainer.global_step
        if any(island.champion.best for island in self.islands):
            remedy = "lower the learning rate or clip gradients. best_module() still gives the best so far"
        return f"All particles have a loss, weights or fitness that is not finite at step {step}; {remedy}."

    def _overridden(self, *hooks: str) -> bool:
        return any(overrides(each.group.face.module, hook) for each in self.steppers for hook in hooks)

    def _after(self, purpose: str) -> Tensor | None:
        """The user's code has run on the particles."""
        news = self._signals.waiting or any(each.group.news for each in self.steppers)
        self._fresh, (loss, news) = False, self._log.flush(news)
        if news:
            self._signals.agree()
            self._agree_on_news()
        self._reseed(purpose)
        return loss

    def _agree_on_news(self) -> None:
        admitting = [island for island in self.islands if island.admits_proposals]
        for stepper in self.steppers:
            stepper.agree_on_news()
        # A best that no particle reached by training may break what the model turns out to maintain.
        for island in (each for each in admitting if not each.admits_proposals):
            best, unmoved = island.champion.best, f"particle {island.shard.first_index}"
            begun = not self.supply.resumed and best is not None and self._is_first(island, best)
            if best and best.label != unmoved and (begun or not best.label.startswith("particle")):
                island.champion.best = None
                self.score(scheduled=True)
                self._fresh = False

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
