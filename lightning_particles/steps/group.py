"""Drives one group: its gradient steps and training hooks, on whichever path is right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.population.memory import rows_that_fit
from lightning_particles.population.shard import Shard
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization, edits
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.process import alone, console, ranks_on_device
from lightning_particles.runtime.tracing import missing_compiler
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.values import Tuning
from lightning_particles.steps.backend import Outcome, Path
from lightning_particles.steps.chunks import Chunked
from lightning_particles.steps.compiled import Compiled
from lightning_particles.steps.events import Faults, share_edits
from lightning_particles.steps.logs import LOSS, TrainingLog
from lightning_particles.steps.loop import Loop
from lightning_particles.steps.particles import Group, News
from lightning_particles.steps.replayed import Replayed
from lightning_particles.steps.shared import shared_optimizer, step_shared
from lightning_particles.steps.trial import probe
from lightning_particles.steps.vectorized import Vectorized
from lightning_particles.vmap.reasons import NotVectorizable

# The fastest first. A group that one cannot follow goes on to the next, and the last follows anything.
PATHS: tuple[type[Path], ...] = (Compiled, Replayed, Vectorized, Loop)
# The paths that only some values of `execution` take.
ON_REQUEST: dict[type[Path], set[str]] = {
    Compiled: {"compiled"},
    Replayed: {"auto"},
    Vectorized: {"compiled", "vectorized"},
}


class Stepper:
    """Only this knows the path.

    Attributes:
        shard: Where the group's particles are among those of all ranks.
        maintained: The parameters that the model edits outside its optimizer.
        surroundings_edited: Counts the edits that particles made to the data module and the like.
        chunk_size: How many particles run at once. Unless it was given, the probe sets it.
        hooks_apart: The hooks of every batch that cannot run once for all particles.
        leader: The row of the particle that the face follows between scorings.
        shown: The face's optimizers, which Lightning and callbacks see. Edits to their settings reach the particles.
    """

    def __init__(
        self,
        group: Group,
        shard: Shard,
        space: SearchSpace,
        world: World,
        log: TrainingLog,
        execution: str,
        chunk_size: int | None,
    ) -> None:
        self.group, self.shard, self.space, self.world = group, shard, space, world
        self.name, self.shown = group.face.name, group.face.optimization
        self.shared_optimizer = shared_optimizer(group)
        self._log, self._execution, self._probed = log, execution, False
        self._paths = [path for path in PATHS if execution in ON_REQUEST.get(path, {execution})]
        if execution == "compiled" and (missing := missing_compiler(group.device)):
            raise RuntimeError(f"execution='compiled' needs {missing}; or use execution='auto'.")
        self._path: Path | None = None
        self._shown_settings = self.shown.settings()
        self._outputs = Batches()
        self.faults = Faults(self.name, world, shard.total)
        self.maintained: set[str] = set()
        self.surroundings_edited, self.chunk_size = 0, chunk_size
        self.hooks_apart: set[str] = set()
        self.leader, self._tuning_of_all = 0, Tuning()
        if execution == "loop":
            self.loop("execution='loop'", quietly=True)
        while self.shown.optimizers and (reason := _refusal(self._paths[0].check, group.face.module)):
            self._fall_back(reason, quietly=world.rank > 0)

    @property
    def together(self) -> bool:
        return self._paths[0].together

    @property
    def followed(self) -> Tuning:
        """The searched values of the `leader`."""
        return self._tuning_of_all.of([self.leader])

    def step(self, batches: Batches, batch_idx: int, update: bool) -> None:
        """Take one gradient step with every particle. All ranks call this."""
        group, first = self.group, not self._probed
        if first:
            self._probe(batches, batch_idx)
        self._take_edits()
        with alone(group.trainer):
            while len(group) and (reason := _refusal(self._step, batches, batch_idx, update)):
                self._fall_back(reason)
        self._show_settings()
        if group.storage.shared and self.world.maximum(bool(group.news.shared)):
            self.agree_on_news()
        if update and self.shared_optimizer:
            step_shared(self.shared_optimizer, group, self.world, self.shard.total, self.followed)
        group.keep_in_bounds()
        if first:
            group.check_storage()

    def call(
        self, hook: str, moment: tuple[int, ...], arguments: Callable[[int], tuple[Any, ...]] = lambda row: ()
    ) -> list[Any]:
        """Call a hook of the user's on every particle."""
        group = self.group
        results: list[Any] = []
        if overrides(group.face.module, hook):
            with self.as_particles(), alone(group.trainer):
                for row, (module, seat) in enumerate(zip(group.modules, group.seats, strict=True)):
                    group.seed_particle(row, hook, *moment)
                    with group.turn(row, hook, watch_weights="batch" in hook or "epoch" in hook):
                        results.append(getattr(module, hook)(*arguments(row)))
                    entries = self._with_real_rates(seat.take_entries(), slice(row, row + 1))
                    self._log.add(entries, group.modules, stepwise="batch" in hook)
        return results

    def call_on_batch(
        self, hook: str, moment: tuple[int, ...], batches: Batches, batch_idx: int
    ) -> tuple[list[Any], Batches]:
        """Call a hook of every batch, once for all if it can be. Return the answers, and the batches after it."""
        group, given = self.group, (self._outputs, batches) if hook.endswith("_end") else (batches,)
        if not len(group) or not overrides(group.face.module, hook):
            return [], batches
        if self.together and self.shown.optimizers and hook not in self.hooks_apart:
            self._take_edits()
            try:
                with alone(group.trainer):
                    outcome = self._logged(self._open_path().call(hook, given, batch_idx, (hook, *moment)))
                self._show_settings()
                return [outcome.outputs.of(0)["answer"]], batches
            except NotVectorizable:
                self.hooks_apart.add(hook)
        batches = batches.apart(len(group))
        return self.call(
            hook, moment, lambda row: (*(each.of(row) or {} for each in given[:-1]), batches.of(row), batch_idx)
        ), batches

    def agree_on_news(self) -> None:
        """All ranks call this if any has news."""
        group, world, news = self.group, self.world, self.group.news
        group.news = News()
        self.faults.agree(news.errors, bool(group.sick.isfinite().any()), group.trainer.current_epoch)
        for edited, shared, maintained in world.gather_objects((bool(news.edits), news.shared, news.maintained)):
            self.maintained |= maintained
            for name, tensor in shared.items():
                group.storage.shared[name].copy_(tensor)
            if edited:
                share_edits(group, news.edits, world)
                self.surroundings_edited += 1

    def reached_names(self) -> set[str]:
        """The parameters that the latest step gave a gradient or, under manual optimization, could have."""
        if self._path and (held := self._path.held_gradients()) is not None:
            return held
        manual, names = not self.group.face.module.automatic_optimization, set()
        with self.as_particles():
            for module in self.group.modules[: 1 if self.together else None]:
                named = module.named_parameters()
                names |= {name for name, each in named if each.requires_grad and (manual or each.grad is not None)}
        return names

    def fetch(self, row: int, among: World | None = None) -> dict[str, Tensor]:
        """Copies of the tensors of one particle of the group, on every rank or on those of another world."""
        owner, storage = self.shard.owner(row), self.group.storage
        tensors = {name: stack.new_zeros(stack.shape[1:]) for name, stack in storage.stacked.items()}
        for name, tensor in tensors.items() if owner == self.world.rank else ():
            tensor.copy_(storage.stacked[name][row - self.shard.rows.start])
        (among or self.world).share(list(tensors.values()), owner)
        return tensors | {name: tensor.clone() for name, tensor in storage.shared.items()}

    def ask(self, row: int, question: Callable[[Any, Optimization], Any], among: World | None = None) -> Any:
        """`question(module, optimization)` for one particle of the group, likewise. It leaves the path alone."""
        owner, answer = self.shard.owner(row), None
        self._take_edits()
        if owner == self.world.rank:
            row -= self.shard.rows.start
            optimization = self.group.optimizations[row]
            if self._path and self.together:
                optimization.load_schedule_state(self.group.optimizations[0].schedule_state())
            answer = question(self.group.modules[row], optimization)
        return (among or self.world).share_object(answer, owner)

    def step_scheduler(self, position: int, metric: Any) -> None:
        face = self.group.face.module
        self._take_edits()
        with self.as_particles() if overrides(face, "lr_scheduler_step") else nullcontext():
            for module, optimization in (*zip(self.group.modules, self._live(), strict=False), (face, self.shown)):
                module.lr_scheduler_step(optimization.schedulers[position].scheduler, metric)
            self._show_settings()

    def settle(self) -> None:
        """Enforce the bounds and apply the searched values, after positions changed. This is collective."""
        self.group.keep_in_bounds()
        if self.space.search:
            positions = self.space.clamp(self.group.storage.stacked[SEARCH])
            self.group.tune(self.space.tuning(positions))
            self._tuning_of_all = self.space.tuning(self.world.gather_rows(positions, self.shard))
            if self._path:
                self._path.retune()

    def note_values(self) -> None:
        """Add the searched values, which hold from this step on, to the particles' trails."""
        if self.group.trail:
            self.group.trail.record(self.group.trainer.global_step, self.group.storage.stacked[SEARCH])

    def adopt(self, group: Group | None, shard: Shard) -> None:
        """Go on with other particles on the same path or, with None, with none."""
        self._release()
        self._log.forget(self.group.modules)
        self.shard, self._outputs = shard, Batches()
        if group is not None:
            self.group, self.shared_optimizer = group, shared_optimizer(group)
            self.faults = Faults(self.name, self.world, shard.total)
            if not self.together:
                group.storage.align_rows()

    @contextmanager
    def as_particles(self) -> Iterator[None]:
        """Let the block treat every particle as a whole model, with its own optimizer state, gradients and metrics."""
        group = self.group
        self._take_edits()
        self._release()
        yield
        group.storage.collect()
        self._show_settings()
        if self.together and len(group) > 1:
            path = attributes.first_difference(group.modules, self.space.holders)
            if path is not None:
                self.loop(f"the particles differ in self.{path}")

    def flush_metrics(self) -> None:
        if self._path:
            self._path.flush_metrics()

    def loop(self, reason: str, quietly: bool = False) -> None:
        """Loop from here on."""
        while self.together:
            self._fall_back(reason, quietly)

    @property
    def stopped_compiling(self) -> bool:
        return self._execution == "compiled" and Compiled not in self._paths

    def stop_compiling(self, reason: str, quietly: bool) -> None:
        if self._paths[0] is Compiled:
            self._fall_back(reason, quietly)

    def agree_on_path(self) -> None:
        """All ranks take the slowest path that any needs."""
        fewest = -self.world.maximum(-len(self._paths))
        while len(self._paths) > fewest:
            self._fall_back("another rank has to", quietly=True)

    def keep_shown_settings(self) -> None:
        """Leave the edits made so far on display, without passing them to the particles."""
        self._shown_settings = self.shown.settings()

    def _step(self, batches: Batches, batch_idx: int, update: bool) -> None:
        group = self.group
        outcome = self._logged(self._open_path().step(batches, batch_idx, update))
        self._outputs = outcome.outputs
        rows, losses = outcome.losses()
        if losses is not None:
            self._log.put(LOSS, losses, {}, len(losses))
            if rows is not None:
                losses = losses.new_zeros(len(group)).index_put_((torch.tensor(rows),), losses)
            group.sick.add_(losses, alpha=0)

    def _open_path(self) -> Path:
        if self._path is None:
            group, kind, size = self.group, self._paths[0], self.chunk_size or len(self.group)
            with paused_collector():
                self._path = Chunked(group, kind, size) if kind.together and size < len(group) else kind(group)
        return self._path

    def _logged(self, outcome: Outcome) -> Outcome:
        for place, entries in enumerate(outcome.entries):
            size = len(self.group) // len(outcome.entries)
            entries = self._with_real_rates(entries, slice(place * size, (place + 1) * size))
            self._log.add(entries, self.group.modules, stepwise=True, rows=size)
        return outcome

    def _with_real_rates(self, entries: list[Entry], rows: slice) -> list[Entry]:
        tuning, optimizers = self.group.tuning, self.group.optimizations[rows.start].optimizers
        for place, entry in enumerate(entries if tuning.settings else ()):
            if rates := tuning.logged_rates(optimizers, entry.name, entry.value):
                entries[place] = replace(entry, value=torch.tensor(rates[rows]))
        return entries

    def _probe(self, batches: Batches, batch_idx: int) -> None:
        def attempt() -> None:
            try:
                with alone(group.trainer):
                    row_bytes = probe(self._paths[0], group, batches, batch_idx)
                self.chunk_size = self.chunk_size or rows_that_fit(
                    row_bytes, group.device, ranks_on_device(group.trainer)
                )
                self._release()
            except NotVectorizable:
                raise
            except Exception as error:  # if that is the model's own bug, the loop will meet it again
                raise NotVectorizable(f"a trial step raised {type(error).__name__}: {error}") from error

        group, self._probed = self.group, True
        while True:
            self.agree_on_path()
            failure = _refusal(attempt) if self.together and len(group) else None
            if not (reason := next(filter(None, self.world.gather_objects(failure)), None)):
                break
            self._fall_back(reason, quietly=self.world.rank > 0)

    def _fall_back(self, reason: str, quietly: bool = False) -> None:
        if self._execution in ("compiled", "vectorized") and not self._paths[1].together:
            raise RuntimeError(
                f"execution={self._execution!r} cannot run {self.name!r}, because {reason}; use execution='auto'."
            )
        self._release()
        if self._paths.pop(0) is Compiled and not quietly:
            console.info(f"The step of {self.name!r} runs vectorized but not compiled, because {reason}.")
        if not self.together:
            self.group.storage.align_rows()
            if not quietly:
                console.info(f"Looping over the particles of {self.name!r}, because {reason}.")

    @paused_collector()
    def _release(self) -> None:
        if self._path:
            self._path.release()
            self._path = None

    def _live(self) -> list[Optimization]:
        return self.group.optimizations[: 1 if self._path and self.together else None]

    def _take_edits(self) -> None:
        """Pass on what a callback or a validation hook did to the settings on display."""
        settings = self.shown.settings()
        if any(changes := edits(self._shown_settings, settings)):
            for optimization in self._live():
                optimization.update(changes)
            self._shown_settings = settings

    def _show_settings(self) -> None:
        if len(self.group):
            settings = self.group.optimizations[0].settings()
            self.shown.update([{key: value for key, value in each.items() if key != "name"} for each in settings])
        self.keep_shown_settings()


def _refusal(attempt: Callable[..., object], *args: Any) -> str | None:
    try:
        attempt(*args)
    except NotVectorizable as error:
        return str(error)
    return None
