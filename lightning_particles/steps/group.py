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
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.process import console, ranks_on_device
from lightning_particles.runtime.tracing import missing_compiler
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.chunks import Chunked
from lightning_particles.steps.compiled import Compiled
from lightning_particles.steps.events import Faults, share_edits
from lightning_particles.steps.logs import LOSS, TrainingLog
from lightning_particles.steps.loop import Loop
from lightning_particles.steps.particles import Events, Particles
from lightning_particles.steps.replayed import Replayed
from lightning_particles.steps.shared import shared_optimizer, step_shared
from lightning_particles.steps.trial import try_backend
from lightning_particles.steps.vectorized import Vectorized
from lightning_particles.vmap.reasons import NotVectorizable

# The fastest first. A group that one cannot follow goes on to the next, and the last follows anything.
BACKENDS: tuple[type[Backend], ...] = (Compiled, Replayed, Vectorized, Loop)
# The paths that only some values of `execution` take.
ON_REQUEST: dict[type[Backend], set[str]] = {
    Compiled: {"compiled"},
    Replayed: {"auto"},
    Vectorized: {"compiled", "vectorized"},
}


class Group:
    """Only this knows the path.

    Attributes:
        shard: Where the group's particles are among those of all ranks.
        edited_by_model: The parameters that the model edits outside its optimizer.
        shared_object_edits: Counts the edits that particles made to the data module and the like.
        chunk_size: How many particles run at once. Unless it was given, the probe sets it.
        hooks_apart: The hooks of every batch that cannot run once for all particles.
        leader: The row of the particle that the main model follows between scorings.
        shown: The main model's optimizers, which callbacks see. Edits to their settings reach the particles.
    """

    def __init__(
        self,
        particles: Particles,
        shard: Shard,
        space: SearchSpace,
        world: World,
        log: TrainingLog,
        execution: str,
        chunk_size: int | None,
    ) -> None:
        self.particles, self.shard, self.space, self.world = particles, shard, space, world
        self.name, self.shown = particles.main.name, particles.main.optimization
        self.shared_optimizer = shared_optimizer(particles)
        self._log, self._execution, self._tried = log, execution, False
        self._backends = [backend for backend in BACKENDS if execution in ON_REQUEST.get(backend, {execution})]
        if execution == "compiled" and (missing := missing_compiler(particles.device)):
            raise RuntimeError(f"execution='compiled' needs {missing}; or use execution='auto'.")
        self._backend: Backend | None = None
        self._shown_settings = self.shown.settings()
        self._outputs = Batches()
        self.faults = Faults(self.name, world, shard.total)
        self.edited_by_model: set[str] = set()
        self.shared_object_edits, self.chunk_size = 0, chunk_size
        self.hooks_apart: set[str] = set()
        self.leader, self._values_of_all = 0, SearchedValues()
        if execution == "loop":
            self.loop("execution='loop'", quietly=True)
        while self.shown.optimizers and (reason := _refusal(self._backends[0].check, particles.main.module)):
            self._fall_back(reason, quietly=world.rank > 0)

    @property
    def together(self) -> bool:
        return self._backends[0].together

    @property
    def followed(self) -> SearchedValues:
        """The searched values of the `leader`."""
        return self._values_of_all.of([self.leader])

    def step(self, batches: Batches, batch_idx: int, update: bool) -> None:
        """Take one gradient step with every particle. All ranks call this."""
        particles, first = self.particles, not self._tried
        if first:
            self._try_backends(batches, batch_idx)
        self._take_edits()
        with alone(particles.trainer):
            while len(particles) and (reason := _refusal(self._step, batches, batch_idx, update)):
                self._fall_back(reason)
        self._show_settings()
        if particles.storage.shared and self.world.maximum(bool(particles.events.shared)):
            self.agree_on_events()
        if update and self.shared_optimizer:
            step_shared(self.shared_optimizer, particles, self.world, self.shard.total, self.followed)
        particles.keep_in_bounds()
        if first:
            particles.check_storage()

    def call(
        self, hook: str, moment: tuple[int, ...], arguments: Callable[[int], tuple[Any, ...]] = lambda row: ()
    ) -> list[Any]:
        """Call a hook of the user's on every particle."""
        particles = self.particles
        results: list[Any] = []
        if overrides(particles.main.module, hook):
            with self.as_particles(), alone(particles.trainer):
                for row, (module, proxy) in enumerate(zip(particles.modules, particles.proxies, strict=True)):
                    particles.seed_particle(row, hook, *moment)
                    with particles.isolated_call(row, hook, watch_weights="batch" in hook or "epoch" in hook):
                        results.append(getattr(module, hook)(*arguments(row)))
                    entries = self._with_real_rates(proxy.take_entries(), slice(row, row + 1))
                    self._log.add(entries, particles.modules, stepwise="batch" in hook)
        return results

    def call_on_batch(
        self, hook: str, moment: tuple[int, ...], batches: Batches, batch_idx: int
    ) -> tuple[list[Any], Batches]:
        """Call a hook of every batch, once for all if it can be. Return the answers, and the batches after it."""
        particles, given = self.particles, (self._outputs, batches) if hook.endswith("_end") else (batches,)
        if not len(particles) or not overrides(particles.main.module, hook):
            return [], batches
        if self.together and self.shown.optimizers and hook not in self.hooks_apart:
            self._take_edits()
            try:
                with alone(particles.trainer):
                    outcome = self._logged(self._open_backend().call(hook, given, batch_idx, (hook, *moment)))
                self._show_settings()
                return [outcome.outputs.of(0)["answer"]], batches
            except NotVectorizable:
                self.hooks_apart.add(hook)
        batches = batches.apart(len(particles))
        return self.call(
            hook, moment, lambda row: (*(each.of(row) or {} for each in given[:-1]), batches.of(row), batch_idx)
        ), batches

    def agree_on_events(self) -> None:
        """All ranks call this if any has news."""
        particles, world, events = self.particles, self.world, self.particles.events
        particles.events = Events()
        self.faults.agree(events.errors, bool(particles.nan_if_dead.isfinite().any()), particles.trainer.current_epoch)
        for edited, shared, edited_by_model in world.gather_objects(
            (bool(events.edits), events.shared, events.edited_by_model)
        ):
            self.edited_by_model |= edited_by_model
            for name, tensor in shared.items():
                particles.storage.shared[name].copy_(tensor)
            if edited:
                share_edits(particles, events.edits, world)
                self.shared_object_edits += 1

    def reached_names(self) -> set[str]:
        """The parameters that the latest step gave a gradient or, under manual optimization, could have."""
        if self._backend and (held := self._backend.held_gradients()) is not None:
            return held
        manual, names = not self.particles.main.module.automatic_optimization, set()
        with self.as_particles():
            for module in self.particles.modules[: 1 if self.together else None]:
                named = module.named_parameters()
                names |= {name for name, each in named if each.requires_grad and (manual or each.grad is not None)}
        return names

    def fetch(self, row: int, among: World | None = None) -> dict[str, Tensor]:
        """Copies of the tensors of one particle of the group, on every rank or on those of another world."""
        owner, storage = self.shard.owner(row), self.particles.storage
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
            optimization = self.particles.optimizations[row]
            if self._backend and self.together:
                optimization.load_schedule_state(self.particles.optimizations[0].schedule_state())
            answer = question(self.particles.modules[row], optimization)
        return (among or self.world).share_object(answer, owner)

    def step_scheduler(self, position: int, metric: Any) -> None:
        main = self.particles.main.module
        self._take_edits()
        with self.as_particles() if overrides(main, "lr_scheduler_step") else nullcontext():
            for module, optimization in (*zip(self.particles.modules, self._live(), strict=False), (main, self.shown)):
                module.lr_scheduler_step(optimization.schedulers[position].scheduler, metric)
            self._show_settings()

    def settle(self) -> None:
        """Enforce the bounds and apply the searched values, after positions changed. This is collective."""
        self.particles.keep_in_bounds()
        if self.space.search:
            positions = self.space.clamp(self.particles.storage.stacked[SEARCH])
            self.particles.set_values(self.space.searched(positions))
            self._values_of_all = self.space.searched(self.world.gather_rows(positions, self.shard))
            if self._backend:
                self._backend.follow_values()

    def note_values(self) -> None:
        """Add the searched values, which hold from this step on, to the particles' histories."""
        if self.particles.trail:
            self.particles.trail.record(self.particles.trainer.global_step, self.particles.storage.stacked[SEARCH])

    def adopt(self, particles: Particles | None, shard: Shard) -> None:
        """Go on with other particles on the same path or, with None, with none."""
        self._release()
        self._log.forget(self.particles.modules)
        self.shard, self._outputs = shard, Batches()
        if particles is not None:
            self.particles, self.shared_optimizer = particles, shared_optimizer(particles)
            self.faults = Faults(self.name, self.world, shard.total)
            if not self.together:
                particles.storage.align_rows()

    @contextmanager
    def as_particles(self) -> Iterator[None]:
        """Let the block treat every particle as a whole model, with its own optimizer state, gradients and metrics."""
        particles = self.particles
        self._take_edits()
        self._release()
        yield
        particles.storage.collect()
        self._show_settings()
        if self.together and len(particles) > 1:
            backend = attributes.first_difference(particles.modules, self.space.holders)
            if backend is not None:
                self.loop(f"the particles differ in self.{backend}")

    def flush_metrics(self) -> None:
        if self._backend:
            self._backend.flush_metrics()

    def loop(self, reason: str, quietly: bool = False) -> None:
        """Loop from here on."""
        while self.together:
            self._fall_back(reason, quietly)

    @property
    def stopped_compiling(self) -> bool:
        return self._execution == "compiled" and Compiled not in self._backends

    def stop_compiling(self, reason: str, quietly: bool) -> None:
        if self._backends[0] is Compiled:
            self._fall_back(reason, quietly)

    def agree_on_backend(self) -> None:
        """All ranks take the slowest path that any needs."""
        fewest = -self.world.maximum(-len(self._backends))
        while len(self._backends) > fewest:
            self._fall_back("another rank has to", quietly=True)

    def keep_shown_settings(self) -> None:
        """Leave the edits made so far on display, without passing them to the particles."""
        self._shown_settings = self.shown.settings()

    def _step(self, batches: Batches, batch_idx: int, update: bool) -> None:
        particles = self.particles
        outcome = self._logged(self._open_backend().step(batches, batch_idx, update))
        self._outputs = outcome.outputs
        rows, losses = outcome.losses()
        if losses is not None:
            self._log.put(LOSS, losses, {}, len(losses))
            if rows is not None:
                losses = losses.new_zeros(len(particles)).index_put_((torch.tensor(rows),), losses)
            particles.nan_if_dead.add_(losses, alpha=0)

    def _open_backend(self) -> Backend:
        if self._backend is None:
            particles, kind, size = self.particles, self._backends[0], self.chunk_size or len(self.particles)
            with paused_collector():
                self._backend = (
                    Chunked(particles, kind, size) if kind.together and size < len(particles) else kind(particles)
                )
        return self._backend

    def _logged(self, outcome: Outcome) -> Outcome:
        for place, entries in enumerate(outcome.entries):
            size = len(self.particles) // len(outcome.entries)
            entries = self._with_real_rates(entries, slice(place * size, (place + 1) * size))
            self._log.add(entries, self.particles.modules, stepwise=True, rows=size)
        return outcome

    def _with_real_rates(self, entries: list[Entry], rows: slice) -> list[Entry]:
        searched, optimizers = self.particles.searched, self.particles.optimizations[rows.start].optimizers
        for place, entry in enumerate(entries if searched.settings else ()):
            if rates := searched.logged_rates(optimizers, entry.name, entry.value):
                entries[place] = replace(entry, value=torch.tensor(rates[rows]))
        return entries

    def _try_backends(self, batches: Batches, batch_idx: int) -> None:
        def attempt() -> None:
            try:
                with alone(particles.trainer):
                    row_bytes = try_backend(self._backends[0], particles, batches, batch_idx)
                self.chunk_size = self.chunk_size or rows_that_fit(
                    row_bytes, particles.device, ranks_on_device(particles.trainer)
                )
                self._release()
            except NotVectorizable:
                raise
            except Exception as error:  # if that is the model's own bug, the loop will meet it again
                raise NotVectorizable(f"a trial step raised {type(error).__name__}: {error}") from error

        particles, self._tried = self.particles, True
        while True:
            self.agree_on_backend()
            failure = _refusal(attempt) if self.together and len(particles) else None
            if not (reason := next(filter(None, self.world.gather_objects(failure)), None)):
                break
            self._fall_back(reason, quietly=self.world.rank > 0)

    def _fall_back(self, reason: str, quietly: bool = False) -> None:
        if self._execution in ("compiled", "vectorized") and not self._backends[1].together:
            raise RuntimeError(
                f"execution={self._execution!r} cannot run {self.name!r}, because {reason}; use execution='auto'."
            )
        self._release()
        if self._backends.pop(0) is Compiled and not quietly:
            console.info(f"The step of {self.name!r} runs vectorized but not compiled, because {reason}.")
        if not self.together:
            self.particles.storage.align_rows()
            if not quietly:
                console.info(f"Looping over the particles of {self.name!r}, because {reason}.")

    @paused_collector()
    def _release(self) -> None:
        if self._backend:
            self._backend.release()
            self._backend = None

    def _live(self) -> list[Optimization]:
        return self.particles.optimizations[: 1 if self._backend and self.together else None]

    def _take_edits(self) -> None:
        """Pass on what a callback or a validation hook did to the settings on display."""
        settings = self.shown.settings()
        if any(changes := edits(self._shown_settings, settings)):
            for optimization in self._live():
                optimization.update(changes)
            self._shown_settings = settings

    def _show_settings(self) -> None:
        if len(self.particles):
            settings = self.particles.optimizations[0].settings()
            self.shown.update([{key: value for key, value in each.items() if key != "name"} for each in settings])
        self.keep_shown_settings()


def _refusal(attempt: Callable[..., object], *args: Any) -> str | None:
    try:
        attempt(*args)
    except NotVectorizable as error:
        return str(error)
    return None
