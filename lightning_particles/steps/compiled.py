"""The fastest path: the vectorized step is recorded once and compiled, and then runs none of the user's Python."""

import inspect
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive, keyed
from lightning_particles.replica.attributes import same
from lightning_particles.replica.seat import Entry
from lightning_particles.replica.slots import placed
from lightning_particles.runtime import tracing
from lightning_particles.steps.group import Group
from lightning_particles.steps.path import Outcome
from lightning_particles.steps.recording import adam
from lightning_particles.steps.recording.forms import Template, flattened
from lightning_particles.steps.recording.guards import Guards
from lightning_particles.steps.recording.metrics import MetricCalls
from lightning_particles.steps.recording.noise import Noise
from lightning_particles.steps.recording.program import Plan, Program, Update, program, signature
from lightning_particles.steps.recording.reads import Reads, UnreadIndex
from lightning_particles.steps.recording.tape import Tape, ValueReads
from lightning_particles.steps.stacked import StackedOptimizer
from lightning_particles.steps.vectorized import Vectorized
from lightning_particles.vmap.reasons import NotVectorizable, reason_for

# Beyond these, compiling costs more than it saves: steps in a row that had to be recorded, and programs in a fit.
_MOST_IN_A_ROW, _MOST_PROGRAMS = 3, 12
# An input of a program: a tensor that is kept, or the kind and the name of one that the path holds.
Source = Tensor | tuple[Any, ...]
Result = tuple[dict[str, Any], list[Entry], dict[str, Any]]


@dataclass
class Recording:
    """One kind of step. Its program's outputs are the tensors of `results`, then the gradients, then the metrics'.

    Attributes:
        results: What the step returned, and the values of its `entries`.
        masked: Whether it makes dropout masks, which needs the rows' keys.
        checked: Whether it read a tensor's value in Python, so that a replay may turn out not to hold.
        updates: Whether the program clips and updates too.
    """

    guards: Guards
    noise: Noise
    sources: list[Source]
    results: Template
    entries: list[Entry]
    gradients: list[str]
    metrics: MetricCalls
    masked: bool
    checked: bool
    updates: bool
    run: Program


@dataclass
class History:
    """What outlives the path, which is built anew after each of the particles' hooks."""

    recordings: dict[Any, Recording] = field(default_factory=dict)
    programs: set[str] = field(default_factory=set)
    batch_forms: set[Any] = field(default_factory=set)
    in_a_row: int = 0
    objection: str | None = None


class _Recorded(NotVectorizable):
    """Rolls back the step that was recorded. Its replay counts, so that a resumed fit rounds as the first one did."""


class Compiled(Vectorized):
    """A step is replayed while its batch has the same form and all the Python state that it named is unchanged."""

    def __init__(self, group: Group) -> None:
        self._history = group.kept.setdefault(Compiled, History())
        self._bound: dict[int, tuple[list[Any], list[tuple[int, Any]]]] = {}
        self._recording: Callable[[Batches, int, bool], Result] | None = None
        self._settings: list[tuple[float, ...]] = []
        super().__init__(group)
        self._adam = self._optimizer if isinstance(self._optimizer, StackedOptimizer) else None
        self._groups = self._seat.optimizers[0].param_groups
        wide = torch.float32 if group.device.type == "mps" else torch.float64
        self._table = torch.zeros(len(self._groups), adam.SETTINGS, dtype=wide, device=group.device)

    def retune(self) -> None:
        super().retune()
        self._bound.clear()

    def step(self, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        history = self._history
        if self.group.is_rehearsal:  # the probe tries the step that is recorded
            return super().step(batches, batch_idx, update)
        if history.objection:
            raise NotVectorizable(history.objection)
        batches, tensors, form = flattened(batches)
        key = form, self._phase(batch_idx, update)
        if (recording := history.recordings.get(key)) is None:
            cause = None if form in history.batch_forms else "the shape of its batches"
        elif (cause := recording.guards.changed()) is None:
            if outcome := self._replay(recording, tensors, batch_idx, update):
                history.in_a_row = 0
                return outcome
            cause = "a tensor's value that it reads in Python"
        history.batch_forms.add(form)
        history.in_a_row += cause is not None
        if history.in_a_row > _MOST_IN_A_ROW or len(history.programs) >= _MOST_PROGRAMS:
            raise NotVectorizable(f"{cause or 'the kind of step'} keeps changing; keep a number that does in a buffer")
        self._bound.clear()
        history.recordings.pop(key, None)
        return self._record(key, batches, batch_idx, update)

    def _phase(self, batch_idx: int, update: bool) -> tuple[Any, ...]:
        """What shapes a step, apart from the batch and the model's Python state."""
        trainer, leaves = self.group.trainer, self.leaves.values()
        accumulate = trainer.accumulate_grad_batches
        earlier = tuple(leaf.grad is not None for leaf in leaves) if batch_idx % accumulate else None
        forms = tuple(map(adam.form_of, self._groups)) if self._adam and self._adam.is_adam else None
        optimized = tuple(map(tuple, self._optimizer.names_by_group))
        clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        return update, accumulate, earlier, clipping, forms, optimized, *(leaf.requires_grad for leaf in leaves)

    def _replay(self, recording: Recording, batch: Sequence[Tensor], batch_idx: int, update: bool) -> Outcome | None:
        """Returns None, and has changed nothing, if a value that the step read in Python is now another."""
        group, inputs = self.group, self._inputs(recording, batch)
        moment = "step", group.trainer.current_epoch, batch_idx
        if recording.noise:
            recording.noise.draw(lambda row: group.key(row, *moment))
        if recording.masked:
            self._host.keys.load(lambda row: group.key(row, *moment))
        if recording.updates and (settings := list(map(adam.settings_of, self._groups))) != self._settings:
            self._table.copy_(torch.tensor(settings, dtype=self._table.dtype), non_blocking=True)
            self._settings = settings
        if batch_idx % group.trainer.accumulate_grad_batches == 0:
            for leaf in self.leaves.values():
                leaf.grad = None  # so that the new ones reuse their memory
        try:
            with torch.no_grad():
                outputs = recording.run(*inputs)
        except Exception as error:
            raise NotVectorizable(_failure(error)) from error
        if recording.checked and not outputs[-1]:
            return None
        # A CUDA graph writes its next outputs over these.
        kept = map(torch.clone, outputs) if group.device.type == "cuda" else iter(outputs)
        output, values = recording.results.filled(kept)
        gradients = dict(zip(recording.gradients, kept, strict=False))
        for name, leaf in self.leaves.items():
            leaf.grad = gradients.get(name)
        recording.metrics.replay(self._host.metrics, kept)
        self._note_step()
        if recording.updates:
            self._set_aside_shared_gradients()
        elif update:
            self._update()
        entries = [
            Entry(each.name, value, each.options, each.metric, each.metric_path)
            for each, value in zip(recording.entries, values, strict=True)
        ]
        return Outcome(Batches(stacked=output), [entries])

    def _inputs(self, recording: Recording, batch: Sequence[Tensor]) -> list[Tensor]:
        """Only the batch and the gradients so far are other tensors in each step."""
        if id(recording) not in self._bound:
            passing = [
                (place, each)
                for place, each in enumerate(recording.sources)
                if isinstance(each, tuple) and each[0] in ("batch", "gradient")
            ]
            places = dict(passing)
            fixed: list[Any] = [
                None if place in places else self._fixed(each) for place, each in enumerate(recording.sources)
            ]
            self._bound[id(recording)] = fixed, passing
        fixed, passing = self._bound[id(recording)]
        inputs = fixed.copy()
        for place, (kind, name) in passing:
            inputs[place] = batch[name] if kind == "batch" else self.leaves[name].grad
        return inputs

    def _fixed(self, source: Source) -> Tensor:
        if isinstance(source, Tensor):
            return tracing.keep_address(source)
        kind, *names = source
        if kind == "state":
            assert self._adam is not None
            return tracing.keep_address(self._adam.adam_state(names[0])[names[1]])
        if kind == "keys":
            return tracing.keep_address(self._host.keys.tensor)
        if kind == "searched":
            return tracing.keep_address(self._host._tuned[names[0]][1])
        return tracing.keep_address(self._table if kind == "settings" else self._stack(names[0]).detach())

    def _stack(self, name: str) -> Tensor:
        return self.leaves[name] if name in self.leaves else self._buffers[name]

    # Recording

    def _record(self, key: Any, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        """A step that cannot be recorded counts as it ran, so that what else it did happens once."""
        self.flush_metrics()
        batches, tensors, _ = flattened(batches, copy=True)
        finish: list[Callable[[], Recording]] = []
        self._recording = lambda *arguments: self._taped(finish, tensors, *arguments)
        try:
            return super().step(batches, batch_idx, update)
        except NotVectorizable as error:
            if not isinstance(error.__cause__, _Recorded):
                raise
        finally:
            self._recording = None
        try:
            recording = self._history.recordings[key] = finish[0]()
        except Exception as error:
            raise NotVectorizable(_failure(error)) from error
        if (outcome := self._replay(recording, tensors, batch_idx, update)) is None:
            raise NotVectorizable("training_step reads a tensor's value in Python, and compiling rounds it otherwise")
        return outcome

    def _differentiate(self, batches: Batches, batch_idx: int, update: bool) -> Result:
        return (self._recording or super()._differentiate)(batches, batch_idx, update)

    def _taped(self, finish: list[Any], batch: list[Tensor], batches: Batches, batch_idx: int, update: bool) -> Result:
        group, module, optimizer = self.group, self._module, self._seat.optimizers[0]
        moment = "step", group.trainer.current_epoch, batch_idx
        noise = Noise([group.key(row, *moment) for row in range(len(group))], group.device)
        named: dict[Any, Tensor] = {("tensor", name): each for name, each in (self.leaves | self._buffers).items()}
        named |= {("gradient", name): leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        named |= {("batch", place): each for place, each in enumerate(batch)}
        named |= {("searched", place): column for place, (_, column) in enumerate(self._host._tuned)}
        named["keys",] = self._host.keys.load(lambda row: group.key(row, *moment))
        given: set[Any] = {(id(table), name) for (table, name), _ in self._host._tuned}
        given |= {(id(vars(optimizer)), "state"), *map(id, module.buffers())}
        given |= {id(each) for name, each in self._parameters[0].items() if name in self.leaves}
        tape, guards = Tape(named, noise), Guards(module, given, {"optimizer": optimizer} if self._hooks else {})
        reads = Reads(guards, tape, getattr(inspect.unwrap(module.training_step), "__code__", None))
        index: Any = UnreadIndex()
        training_step = group.training_step
        unread = (vars(group), "training_step"), lambda row, batch, _: training_step(row, batch, index)
        serial = torch.autograd.set_multithreading_enabled(False)
        metrics, results = MetricCalls(), Template()
        with (
            placed([unread]),
            serial,
            metrics.watching(self._host.metrics, tape),
            tape,
            ValueReads(tape),
            reads.watching(),
        ):
            output, entries, rebound = result = super()._differentiate(batches, batch_idx, update)
        index.check_unused()
        outputs = results.take([output, [entry.value for entry in entries]], tape)
        if _has_drawn(derive(group.seed, *moment), group.device):
            tape.refuse("draws from Python's or NumPy's generator", "draw with torch")
        if tape.objection:
            self._history.objection = reason_for(tape.objection, "training_step", module.training_step)
            return result
        if (path := guards.changed()) is not None:  # it may only have filled a cache
            if self._history.in_a_row >= _MOST_IN_A_ROW - 1:
                self._history.objection = f"training_step changes {path}; do that in a hook"
            self._history.in_a_row += 1
            return result
        gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        first_gradient = len(outputs)
        outputs += [*gradients.values(), *metrics.outputs(self._host.metrics)]
        graph, sources = tape.graph([*outputs, *rebound.values()]), tape.sources
        plan = Plan(len(sources), sorted(tape.written))
        copies = [(_place(sources, "tensor", name), len(outputs) + place) for place, name in enumerate(rebound)]
        places = {name: first_gradient + place for place, name in enumerate(gradients)}
        updates = update and self._adam is not None and self._adam.is_adam
        plan = replace(self._with_update(plan, sources, places) if updates else plan, copies=copies)
        masked = any(isinstance(each, tuple) and each == ("keys",) for each in sources)
        entries = [replace(entry, value=None) for entry in entries]
        recording = Recording(
            guards, noise, sources, results, entries, list(gradients), metrics, masked, tape.checked, updates, list
        )

        def compile_it() -> Recording:
            inputs = self._inputs(recording, batch)
            self._history.programs.add(signature(graph, plan, inputs))
            recording.run = program(graph, plan, inputs, recording.checked)
            return recording

        finish.append(compile_it)
        raise _Recorded

    def _with_update(self, plan: Plan, sources: list[Source], gradients: dict[str, int]) -> Plan:
        assert self._adam is not None
        trainer, updates = self.group.trainer, []
        for place, (names, settings) in enumerate(zip(self._adam.names_by_group, self._groups, strict=True)):
            for name in (each for each in names if each in gradients and each not in self.group.storage.shared):
                state = {key: _place(sources, "state", name, key) for key in self._adam.adam_state(name)}
                weights, table = _place(sources, "tensor", name), _place(sources, "settings")
                updates.append(Update(gradients[name], weights, state, table, place, adam.form_of(settings)))
        clipped = [gradients[name] for name in self._optimized if name in gradients and trainer.gradient_clip_val]
        clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        return replace(plan, clipped=clipped, clipping=clipping, updates=updates)


def _has_drawn(key: int, device: torch.device) -> bool:
    """Whether Python's or NumPy's generator has moved since it was given this key."""
    states = random.getstate(), np.random.get_state()
    with keyed(key, device):
        return not same(states, (random.getstate(), np.random.get_state()))


def _place(sources: list[Source], *name: Any) -> int:
    known = [each if isinstance(each, tuple) else None for each in sources]
    if name not in known:
        sources.append(name)
        return len(known)
    return known.index(name)


def _failure(error: Exception) -> str:
    return f"compiling or running it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
