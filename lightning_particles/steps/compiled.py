"""The fastest backend: the vectorized step is traced once, and compiled together with its update."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime import tracing
from lightning_particles.steps.agreement import first_difference, numbers_in, tolerance
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.stacked import StackedOptimizer
from lightning_particles.steps.traced import Source, Trace, Traced
from lightning_particles.trace import adam
from lightning_particles.trace.forms import flattened
from lightning_particles.trace.program import Plan, Program, Update, failure, program, signature, uncompiled
from lightning_particles.vmap.clipping import clip_each
from lightning_particles.vmap.reasons import NotVectorizable, OutOfMemory, is_out_of_memory, reason_for

# Beyond these, compiling costs more than it saves: steps in a row that had to be traced, and programs in a fit.
_MOST_IN_A_ROW, _MOST_PROGRAMS = 3, 12
# A program is compared with the real step after each of its first two steps, and after every multiple of this.
CHECK_EVERY = 64


@dataclass
class Step:
    """One kind of step, compiled.

    Attributes:
        taken: How many steps the program has taken.
        unchecked_from: The first `global_step` at which it ran without a check, since its latest check.
        misses: In how many checks in a row it has differed from the real step, though the trace was right.
    """

    trace: Trace
    plan: Plan
    run: Program
    taken: int = 0
    unchecked_from: int | None = None
    misses: int = 0

    @property
    def is_due(self) -> bool:
        return bool(self.misses) or self.taken % CHECK_EVERY == 0 or self.taken <= 2


@dataclass
class Cache:
    """What outlives the backend, which is built anew after each of the particles' hooks."""

    steps: dict[Any, Step] = field(default_factory=dict)
    programs: set[str] = field(default_factory=set)
    batch_forms: set[Any] = field(default_factory=set)
    optimizer_state: dict[Any, Tensor] = field(default_factory=dict)
    in_a_row: int = 0
    objection: str | None = None


class Compiled(Traced):
    """It rounds otherwise than the vectorized step, so it takes every step, or hands over for good.

    A step that is traced or checked is therefore rolled back, and the program's counts.
    """

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        self._cache: Cache = particles.kept.setdefault(Compiled, Cache())
        self._batched_module.for_compiler = True
        self._has_updated = False  # a program includes Adam's update
        self._last_step = particles.trainer.estimated_stepping_batches - 1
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
        if (step := cache.steps.get(key)) is None:
            cause = None if form in cache.batch_forms else "the shape of its batches"
        elif (cause := step.trace.guards.changed()) is None:
            is_due = step.is_due or self.particles.trainer.global_step == self._last_step
            if (not is_due or self._check(step, batches, tensors, batch_idx, will_update)) and (
                outcome := self._replay(step, tensors, batch_idx, will_update)
            ):
                if not is_due and step.unchecked_from is None:
                    step.unchecked_from = self.particles.trainer.global_step
                cache.in_a_row = 0
                return outcome
            cause = "a tensor's value that it reads in Python"
        cache.batch_forms.add(form)
        if cause is not None:
            cache.in_a_row += 1
        if cache.in_a_row > _MOST_IN_A_ROW or len(cache.programs) >= _MOST_PROGRAMS:
            raise NotVectorizable(f"{cause or 'the kind of step'} keeps changing; keep a number that does in a buffer")
        cache.steps.pop(key, None)
        return self._trace(key, batches, tensors, batch_idx, will_update)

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

    def _replay(self, step: Step, batch: Sequence[Tensor], batch_idx: int, update: bool) -> Outcome | None:
        """Returns None, and has changed nothing, if a value that the step read in Python is now another."""
        trace, on_cuda = step.trace, self.particles.device.type == "cuda"
        outputs = self._run_program(step, self._prepared(trace, batch, batch_idx))
        if outputs is None:
            return None
        step.taken += 1
        # A CUDA graph writes its next outputs over these.
        outcome = self._outcome(trace, [each.clone() for each in outputs] if on_cuda else outputs)
        if update and self._adam:
            self._has_updated = True
            self._set_aside_shared_gradients()
        elif update and not self.particles.is_pooled:
            self._clip_and_set_aside()
        return outcome

    def _run_program(self, step: Step, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if step.plan.updates and (settings := list(map(adam.settings_of, self._groups))) != self._settings:
            self._table.copy_(torch.tensor(settings, dtype=self._table.dtype), non_blocking=self._table.is_cuda)
            self._settings = settings
        try:
            with torch.no_grad():
                outputs = step.run(*inputs)
        except Exception as error:
            raise (OutOfMemory if is_out_of_memory(error) else NotVectorizable)(failure(error)) from error
        return None if step.trace.checked and not outputs[-1] else outputs

    def _check(self, step: Step, batches: Batches, batch: Sequence[Tensor], batch_idx: int, update: bool) -> bool:
        """Take the real step and the program's, and undo both. Returns False where `_replay` would return None."""
        with self._rolled_back_on_error() as roll_back:
            output, entries, rebound = self._differentiate(batches, batch_idx, update, batch_idx)
            gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
            if step.plan.clipped:
                clip_each([gradients[name] for name in self._optimized if name in gradients], *step.plan.clipping)
            expected = _observed(output, entries, gradients, self._buffers | rebound)
            roll_back()
        inputs = self._prepared(step.trace, batch, batch_idx)
        if (found := self._observed_run(step, inputs)) is None:
            return False
        relative = tolerance(str(self.particles.trainer.precision), self.particles.device)
        difference = first_difference(expected, found, relative)
        if difference:
            # The compiler rounds otherwise, which can tip a ReLU. The trace's own kernels do not.
            eager = replace(step, run=uncompiled(step.trace.graph, step.plan, step.trace.checked))
            self._judge(step, difference, first_difference(expected, self._observed_run(eager, inputs) or {}, relative))
        step.misses = step.misses + 1 if difference else 0
        step.unchecked_from = None
        return True

    def _observed_run(self, step: Step, inputs: Sequence[Tensor]) -> dict[str, Tensor] | None:
        earlier = [(inputs[place], inputs[place].clone()) for place in step.plan.edited()]
        if (outputs := self._run_program(step, inputs)) is None:
            return None
        gradients = {name: outputs[place] for name, place in step.trace.gradients.items()}
        found = _observed(*self._results(step.trace, iter(outputs)), gradients, self._buffers)
        for tensor, values in earlier:
            tensor.copy_(values)
        return found

    def _judge(self, step: Step, difference: str, stale: str | None) -> None:
        """Raise unless the program's difference may be rounding. `stale` names what the trace itself gets wrong."""
        name, now = self.particles.main.name, self.particles.trainer.global_step
        if stale:
            reason = f"{stale} depends on something that changes, and that no guard can see"
            if step.unchecked_from is None:
                raise NotVectorizable(reason)
            raise RuntimeError(
                f"The compiled step of {name!r} no longer does what training_step does at step {now}, because "
                f"{reason}. The steps from {step.unchecked_from} on may be wrong; use execution='auto', and resume "
                "from a checkpoint that is no later than that."
            )
        if step.misses + 1 >= _MOST_IN_A_ROW:
            warnings.warn(
                f"Up to step {now}, the compiled step of {name!r} differed from the real one in {difference}, "
                f"{_MOST_IN_A_ROW} times in a row and by more than rounding explains. It is no longer used.",
                stacklevel=1,
            )
            raise NotVectorizable(f"the compiler does not reproduce {difference}")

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

    def _trace(self, key: Any, batches: Batches, batch: list[Tensor], batch_idx: int, update: bool) -> Outcome:
        """A step that cannot be traced counts as it ran, so that what else it did happens once."""
        cache = self._cache
        self.flush_metrics()
        with self._rolled_back_on_error() as roll_back:
            attempt = self._traced(batches, batch_idx, update)
            self._try_new_calls(batches, batch_idx)
            if attempt.trace:
                roll_back()
        if attempt.trace:
            return self._compile(key, attempt.trace, batch, batch_idx, update)
        if attempt.objection:
            cache.objection = reason_for(attempt.objection, "training_step", self._module.training_step)
        elif cache.in_a_row >= _MOST_IN_A_ROW - 1:  # until then, it may only have filled a cache
            cache.objection = f"training_step changes {attempt.changed}; do that in a hook"
        cache.in_a_row += 1
        return self._finish_step(attempt.result, update)

    def _compile(self, key: Any, trace: Trace, batch: list[Tensor], batch_idx: int, update: bool) -> Outcome:
        sources = trace.sources
        plan = Plan(len(sources), trace.written)
        plan = replace(plan, copies=[(_place(sources, "tensor", name), at) for name, at in trace.rebound.items()])
        if update and self._adam:
            plan = self._with_update(plan, sources, trace.gradients)
        try:
            inputs = self._inputs(trace, batch)
            self._cache.programs.add(signature(trace.graph, plan, inputs))
            step = Step(trace, plan, program(trace.graph, plan, inputs, trace.checked))
        except Exception as error:
            raise NotVectorizable(failure(error)) from error
        self._cache.steps[key] = step
        if (outcome := self._replay(step, batch, batch_idx, update)) is None:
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


def _observed(
    output: dict[str, Any], entries: list[Entry], gradients: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Copies of all that a step leaves behind, on the CPU."""
    found = numbers_in("the loss", output.get("loss")) | numbers_in("the output", output)
    for entry in entries:
        found |= numbers_in(f"the value of {entry.name!r}", entry.value)
        found |= numbers_in(f"the batch size of {entry.name!r}", entry.options.get("batch_size"))
    found |= {f"the gradient of {name!r}": each for name, each in gradients.items()}
    found |= {f"the buffer {name!r}": each for name, each in buffers.items()}
    return {name: each.detach().to("cpu", copy=True) for name, each in found.items()}


def _place(sources: list[Source], *name: Any) -> int:
    known = [each if isinstance(each, tuple) else None for each in sources]
    if name not in known:
        sources.append(name)
        return len(known)
    return known.index(name)
