"""Traces the vectorized step, and gives a program that was made from the trace its inputs and its effects."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica.attributes import derived
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.vectorized import Result, Vectorized
from lightning_particles.trace.forms import Template, classes_in, flattened
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.inductor import InductorTracer
from lightning_particles.trace.metrics import MetricCalls
from lightning_particles.trace.noise import Noise
from lightning_particles.trace.reads import UnreadIndex, check_undrawn, following
from lightning_particles.vmap.reasons import Refused

# An input of a program: a tensor that is kept, or the kind and the name of one that the backend holds.
Source = Tensor | tuple[Any, ...]


@dataclass
class Trace:
    """One kind of step. Its graph gives the tensors of `results`, the gradients, the metrics' and the rebound buffers.

    Attributes:
        written: The places of the sources that the graph edits.
        results: What the step returned, and the values and batch sizes of its `entries`.
        gradients: For each parameter that got one, its place among the outputs; likewise for `rebound`.
        masked: Whether it makes dropout masks, which needs the rows' keys.
        checked: Whether it read a tensor's value in Python, so that a replay may turn out not to hold.
    """

    guards: Guards
    noise: Noise
    graph: GraphModule
    sources: list[Source]
    written: list[int]
    results: Template
    entries: list[Entry]
    gradients: dict[str, int]
    metrics: MetricCalls
    rebound: dict[str, int]
    masked: bool
    checked: bool


@dataclass
class Attempt:
    """A step that ran under the tracer.

    Attributes:
        objection: Why no program could do what it did.
        changed: The path of some Python state that it changed.
        trace: None if there is either of those.
    """

    result: Result
    objection: Refused | None = None
    changed: str | None = None
    trace: Trace | None = None


class Traced(Vectorized):
    """A trace holds while the batch has the same form and all the Python state that the step named is unchanged."""

    def __init__(self, particles: Particles) -> None:
        self._bound: dict[int, tuple[list[Any], list[tuple[int, Any]]]] = {}
        super().__init__(particles)

    def follow_values(self) -> None:
        super().follow_values()
        self._bound.clear()

    def _phase(self, batch_idx: int, update: bool) -> tuple[Any, ...]:
        """What decides the kernels of a step, apart from the batch and the model's Python state."""
        accumulate, leaves = self.particles.trainer.accumulate_grad_batches, self.leaves.values()
        earlier = tuple(leaf.grad is not None for leaf in leaves) if batch_idx % accumulate else None
        update = update and not self.particles.is_pooled  # a member's step is the same either way
        return update, accumulate, earlier, *[leaf.requires_grad for leaf in leaves]

    # Running a program

    def _prepared(self, trace: Trace, batch: Sequence[Tensor], batch_idx: int) -> list[Tensor]:
        """Make the step's draws, and return the program's inputs."""
        particles, inputs = self.particles, self._inputs(trace, batch)
        moment = "step", particles.trainer.current_epoch, batch_idx
        if trace.noise:
            trace.noise.draw(lambda row: particles.key(row, *moment))
        seed_all(derive(particles.seed, *moment), particles.device)  # whether or not the real step has just run
        if trace.masked:
            self._batched_module.keys.load(lambda row: particles.key(row, *moment))
        if batch_idx % particles.trainer.accumulate_grad_batches == 0:
            for leaf in self.leaves.values():
                leaf.grad = None  # so that the new ones reuse their memory
        return inputs

    def _outcome(self, trace: Trace, outputs: Sequence[Tensor]) -> Outcome:
        """Leave all as the vectorized step leaves it before its update."""
        remaining = iter(outputs)
        output, entries = self._results(trace, remaining)
        gradients = dict(zip(trace.gradients, remaining, strict=False))
        for name, leaf in self.leaves.items():
            leaf.grad = gradients.get(name)
        trace.metrics.replay(self._batched_module.metrics, remaining)
        if trace.written:
            self._batched_module.forget_agreement()
        self._note_step()
        return Outcome(Batches(stacked=output), [entries])

    def _results(self, trace: Trace, outputs: Iterator[Tensor]) -> tuple[dict[str, Any], list[Entry]]:
        output, values, sizes = trace.results.filled(outputs)
        return output, [
            Entry(each.name, value, _with_size(each.options, size), each.metric, each.metric_path)
            for each, value, size in zip(trace.entries, values, sizes, strict=True)
        ]

    def _inputs(self, trace: Trace, batch: Sequence[Tensor]) -> list[Tensor]:
        """Only the batch and the gradients so far are other tensors in each step."""
        if id(trace) not in self._bound:
            passing = {
                place: each
                for place, each in enumerate(trace.sources)
                if isinstance(each, tuple) and each[0] in ("batch", "gradient")
            }
            fixed: list[Any] = [
                None if place in passing else self._fixed(each) for place, each in enumerate(trace.sources)
            ]
            self._bound[id(trace)] = fixed, list(passing.items())
        inputs, places = self._bound[id(trace)]
        inputs = inputs.copy()
        for place, (kind, name) in places:
            inputs[place] = batch[name] if kind == "batch" else self.leaves[name].grad
        return inputs

    def _fixed(self, source: Source) -> Tensor:
        if isinstance(source, Tensor):
            return source
        return self._batched_module.inputs()[source] if source[0] != "tensor" else self._stacks()[source[1]].detach()

    def _stacks(self) -> dict[str, Tensor]:
        return self.leaves | self._buffers

    # Tracing

    def _traced(self, batches: Batches, batch_idx: int, update: bool) -> Attempt:
        """Take the vectorized step. Call this inside `_rolled_back_on_error`, with the metrics flushed."""
        self._bound.clear()
        particles, batched = self.particles, self._batched_module
        batches, tensors, _ = flattened(batches, copy=True)
        moment = "step", particles.trainer.current_epoch, batch_idx
        noise = Noise([particles.key(row, *moment) for row in range(len(particles))], particles.device)
        batched.keys.load(lambda row: particles.key(row, *moment))
        tracer = InductorTracer(self._named_inputs(tensors), noise)
        others = {"optimizer": self._proxy.optimizers[0]} if self._hooks else {}
        guards = Guards(self._module, self._unguarded(), others | {"batch": tuple(classes_in(batches.of(0)))})
        guards.watch_scalars(batched.beside_searched)
        entry = getattr(inspect.unwrap(self._module.training_step), "__code__", None)
        metrics, results, index = MetricCalls(), Template(), UnreadIndex()
        with metrics.watching(batched.metrics, tracer), following(guards, tracer, entry):
            result = self._differentiate(batches, batch_idx, update, index)
        index.check_unused()
        output, entries, rebound = result
        sizes = [each.options.get("batch_size") for each in entries]
        outputs = results.take([output, [each.value for each in entries], sizes], tracer)
        check_undrawn(derive(particles.seed, *moment), tracer)
        if guards.unseen:
            tracer.refuse(guards.unseen, "pass tensors and numbers")
        if tracer.objection or (changed := guards.changed()):
            return Attempt(result, tracer.objection, None if tracer.objection else changed)
        gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        gradient_places = {name: place for place, name in enumerate(gradients, len(outputs))}
        outputs += [*gradients.values(), *metrics.outputs(batched.metrics)]
        graph = tracer.graph([*outputs, *rebound.values()])
        tracer.check_sources([*guards.tensors, *batched.metrics.defaults()])
        if tracer.objection:
            return Attempt(result, tracer.objection)
        trace = Trace(
            guards=guards,
            noise=noise,
            graph=graph,
            sources=tracer.sources,
            written=tracer.written,
            results=results,
            entries=[replace(each, value=None, options=_with_size(each.options, None)) for each in entries],
            gradients=gradient_places,
            metrics=metrics,
            rebound={name: place for place, name in enumerate(rebound, len(outputs))},
            masked=tracer.reads(batched.keys.tensor),
            checked=tracer.checked,
        )
        return Attempt(result, trace=trace)

    def _named_inputs(self, batch: Sequence[Tensor]) -> dict[Any, Tensor]:
        named: dict[Any, Tensor] = {("tensor", name): each for name, each in self._stacks().items()}
        named |= self._batched_module.inputs()
        named |= {("gradient", name): leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        return named | {("batch", place): each for place, each in enumerate(batch)}

    def _unguarded(self) -> set[Any]:
        """What the step is given anew each time: tensors by id, and places in dicts."""
        slots = [*self._batched_module.searched_slots(), *derived(self._module).values()]
        slots.append((vars(self._proxy.optimizers[0]), "state"))
        tensors = [each for name, each in self._parameters[0].items() if name in self.leaves]
        return {*((id(table), key) for table, key in slots), *map(id, [*tensors, *self._module.buffers()])}


def _with_size(options: dict[str, Any], size: Any) -> dict[str, Any]:
    return options | {"batch_size": size} if "batch_size" in options else options
