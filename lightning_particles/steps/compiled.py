"""The fastest backend: the vectorized step is traced once, and compiled together with its update."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.runtime import tracing
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.stacked import StackedOptimizer
from lightning_particles.steps.traced import Attempt, Source, Trace, Traced
from lightning_particles.steps.vectorized import Result
from lightning_particles.trace import adam
from lightning_particles.trace.forms import flattened
from lightning_particles.trace.inductor import InductorTracer
from lightning_particles.trace.program import Plan, Update, failure, program, signature
from lightning_particles.trace.reads import UnreadIndex
from lightning_particles.vmap.reasons import NotVectorizable, reason_for

# Beyond these, compiling costs more than it saves: steps in a row that had to be traced, and programs in a fit.
_MOST_IN_A_ROW, _MOST_PROGRAMS = 3, 12


@dataclass
class Cache:
    """What outlives the backend, which is built anew after each of the particles' hooks."""

    traces: dict[Any, Trace] = field(default_factory=dict)
    programs: set[str] = field(default_factory=set)
    batch_forms: set[Any] = field(default_factory=set)
    optimizer_state: dict[Any, Tensor] = field(default_factory=dict)
    in_a_row: int = 0
    objection: str | None = None


class _RollBack(NotVectorizable):
    """Rolls back the step that was traced. Its replay counts, so that a resumed fit rounds as the first one did."""


class Compiled(Traced):
    """It rounds otherwise than the vectorized step, so it takes every step, or hands over for good."""

    tracer = InductorTracer

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        self._cache: Cache = particles.kept.setdefault(Compiled, Cache())
        self._has_updated = False  # a program includes Adam's update
        self._settings: list[tuple[float, ...]] = []
        stacked = self._optimizer if isinstance(self._optimizer, StackedOptimizer) else None
        # A team's update has to wait for its other members.
        self._adam = stacked if stacked and stacked.is_adam and not particles.is_pooled else None
        self._groups = self._proxy.optimizers[0].param_groups
        wide = torch.float32 if particles.device.type == "mps" else torch.float64
        self._table = torch.zeros(len(self._groups), adam.SETTINGS, dtype=wide, device=particles.device)

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        cache = self._cache
        if self.particles.is_trial:  # a trial is of the step that would be traced
            return super().compute_gradients(batches, batch_idx, will_update)
        if cache.objection:
            raise NotVectorizable(cache.objection)
        batches, tensors, form = flattened(batches)
        key = form, self._phase(batch_idx, will_update)
        if (trace := cache.traces.get(key)) is None:
            cause = None if form in cache.batch_forms else "the shape of its batches"
        elif (cause := trace.guards.changed()) is None:
            if outcome := self._replay(trace, tensors, batch_idx, will_update):
                cache.in_a_row = 0
                return outcome
            cause = "a tensor's value that it reads in Python"
        cache.batch_forms.add(form)
        if cause is not None:
            cache.in_a_row += 1
        if cache.in_a_row > _MOST_IN_A_ROW or len(cache.programs) >= _MOST_PROGRAMS:
            raise NotVectorizable(f"{cause or 'the kind of step'} keeps changing; keep a number that does in a buffer")
        cache.traces.pop(key, None)
        return self._trace(key, batches, batch_idx, will_update)

    def update(self) -> None:
        if not self._has_updated:
            super().update()
        self._has_updated = False

    def _phase(self, batch_idx: int, update: bool) -> tuple[Any, ...]:
        trainer = self.particles.trainer
        forms = tuple(map(adam.form_of, self._groups)) if self._adam else None
        optimized = tuple(map(tuple, self._optimizer.names_by_group))
        clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        return *super()._phase(batch_idx, update), clipping, forms, optimized

    def _replay(self, trace: Trace, batch: Sequence[Tensor], batch_idx: int, update: bool) -> Outcome | None:
        """Returns None, and has changed nothing, if a value that the step read in Python is now another."""
        inputs, on_cuda = self._prepared(trace, batch, batch_idx), self.particles.device.type == "cuda"
        if update and self._adam and (settings := list(map(adam.settings_of, self._groups))) != self._settings:
            self._table.copy_(torch.tensor(settings, dtype=self._table.dtype), non_blocking=on_cuda)
            self._settings = settings
        try:
            with torch.no_grad():
                outputs = trace.run(*inputs)
        except Exception as error:
            raise NotVectorizable(failure(error)) from error
        if trace.checked and not outputs[-1]:
            return None
        # A CUDA graph writes its next outputs over these.
        outcome = self._outcome(trace, [each.clone() for each in outputs] if on_cuda else outputs)
        if update and self._adam:
            self._has_updated = True
            self._set_aside_shared_gradients()
        elif update and not self.particles.is_pooled:
            self._clip_and_set_aside()
        return outcome

    def _fixed(self, source: Source) -> Tensor:
        """A CUDA graph is captured again whenever an address changes, so those that do are left to be copied in."""
        kind, *names = ("kept",) if isinstance(source, Tensor) else source
        if kind == "state":
            assert self._adam is not None
            state = self._adam.adam_state(names[0])[names[1]]
            return state if names[1] in adam.SEARCHED else tracing.keep_address(self._in_old_place(state, source))
        tensor = self._table if kind == "settings" else super()._fixed(source)
        return tracing.keep_address(tensor) if kind in ("kept", "tensor") else tensor

    def _in_old_place(self, state: Tensor, name: Any) -> Tensor:
        """The optimizer's state is stacked anew with each backend."""
        place = self._cache.optimizer_state.setdefault(name, state.detach())
        if place.data_ptr() != state.data_ptr():
            state.data = place.copy_(state)
        return place

    def _trace(self, key: Any, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        """A step that cannot be traced counts as it ran, so that what else it did happens once."""
        cache, (batches, tensors, _) = self._cache, flattened(batches, copy=True)
        attempt = Attempt(tensors, UnreadIndex())
        try:
            outcome = self._traced(attempt, batches, batch_idx, update)
        except NotVectorizable as error:
            if not (attempt.trace and isinstance(error.__cause__, _RollBack)):
                raise
            return self._compile(key, attempt.trace, tensors, batch_idx, update)
        if attempt.objection:
            cache.objection = reason_for(attempt.objection, "training_step", self._module.training_step)
        elif cache.in_a_row >= _MOST_IN_A_ROW - 1:  # until then, it may only have filled a cache
            cache.objection = f"training_step changes {attempt.changed}; do that in a hook"
        cache.in_a_row += 1
        return outcome

    def _differentiate(self, batches: Batches, batch_idx: int, update: bool, shown_index: Any) -> Result:
        result = super()._differentiate(batches, batch_idx, update, shown_index)
        if self._attempt and self._attempt.trace:
            raise _RollBack
        return result

    def _compile(self, key: Any, trace: Trace, batch: list[Tensor], batch_idx: int, update: bool) -> Outcome:
        sources = trace.sources
        plan = Plan(len(sources), trace.written)
        plan = replace(plan, copies=[(_place(sources, "tensor", name), at) for name, at in trace.rebound.items()])
        if update and self._adam:
            plan = self._with_update(plan, sources, trace.gradients)
        try:
            inputs = self._inputs(trace, batch)
            self._cache.programs.add(signature(trace.graph, plan, inputs))
            trace.run = program(trace.graph, plan, inputs, trace.checked)
        except Exception as error:
            raise NotVectorizable(failure(error)) from error
        self._cache.traces[key] = trace
        if (outcome := self._replay(trace, batch, batch_idx, update)) is None:
            raise NotVectorizable("training_step reads a tensor's value in Python, and compiling rounds it otherwise")
        return outcome

    def _with_update(self, plan: Plan, sources: list[Source], gradients: dict[str, int]) -> Plan:
        assert self._adam is not None
        trainer, updates = self.particles.trainer, []
        for place, (names, settings) in enumerate(zip(self._adam.names_by_group, self._groups, strict=True)):
            for name in (each for each in names if each in gradients and each not in self.particles.storage.shared):
                state = {key: _place(sources, "state", name, key) for key in self._adam.adam_state(name)}
                weights, table = _place(sources, "tensor", name), _place(sources, "settings")
                updates.append(Update(gradients[name], weights, state, table, place, adam.form_of(settings)))
        clipped = [gradients[name] for name in self._optimized if name in gradients and trainer.gradient_clip_val]
        clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        return replace(plan, clipped=clipped, clipping=clipping, updates=updates)


def _place(sources: list[Source], *name: Any) -> int:
    known = [each if isinstance(each, tuple) else None for each in sources]
    if name not in known:
        sources.append(name)
        return len(known)
    return known.index(name)
