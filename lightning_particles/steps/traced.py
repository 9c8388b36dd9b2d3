"""The base of the two backends that trace the vectorized step, and then run it without the user's Python."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor
from torch.fx import GraphModule

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive
from lightning_particles.replica.attributes import derived
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.vectorized import Result, Vectorized
from lightning_particles.trace.forms import Template
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.metrics import MetricCalls
from lightning_particles.trace.noise import Noise
from lightning_particles.trace.reads import UnreadIndex, check_undrawn, following
from lightning_particles.trace.tracer import Tracer

# An input of a program: a tensor that is kept, or the kind and the name of one that the backend holds.
Source = Tensor | tuple[Any, ...]


@dataclass
class Trace:
    """One kind of step. Its graph gives the tensors of `results`, the gradients, the metrics' and the rebound buffers.

    Attributes:
        written: The places of the sources that the graph edits.
        results: What the step returned, and the values of its `entries`.
        gradients: For each parameter that got one, its place among the outputs; likewise for `rebound`.
        masked: Whether it makes dropout masks, which needs the rows' keys.
        checked: Whether it read a tensor's value in Python, so that a replay may turn out not to hold.
        run: The graph, or what a backend has made of it.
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
    run: Callable[..., Sequence[Tensor]]


@dataclass
class Attempt:
    """A step that is being traced.

    Attributes:
        batch: The tensors of its batches.
        index: What the step gets as `batch_idx`.
        changed: The path of some Python state that the step changed.
        trace: None unless the step can be replayed.
    """

    batch: list[Tensor]
    index: Any
    objection: Exception | None = None
    changed: str | None = None
    trace: Trace | None = None


class Traced(Vectorized):
    """A trace holds while the batch has the same form and all the Python state that the step named is unchanged."""

    tracer: ClassVar[type[Tracer]] = Tracer

    def __init__(self, particles: Particles) -> None:
        self._bound: dict[int, tuple[list[Any], list[tuple[int, Any]]]] = {}
        self._attempt: Attempt | None = None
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

    # Replaying

    def _prepared(self, trace: Trace, batch: Sequence[Tensor], batch_idx: int) -> list[Tensor]:
        """Make the step's draws, and return the program's inputs."""
        particles, inputs = self.particles, self._inputs(trace, batch)
        moment = "step", particles.trainer.current_epoch, batch_idx
        if trace.noise:
            trace.noise.draw(lambda row: particles.key(row, *moment))
        if trace.masked:
            self._batched_module.keys.load(lambda row: particles.key(row, *moment))
        if batch_idx % particles.trainer.accumulate_grad_batches == 0:
            for leaf in self.leaves.values():
                leaf.grad = None  # so that the new ones reuse their memory
        return inputs

    def _outcome(self, trace: Trace, outputs: Sequence[Tensor]) -> Outcome:
        """Leave all as the vectorized step leaves it before its update."""
        remaining = iter(outputs)
        output, values = trace.results.filled(remaining)
        gradients = dict(zip(trace.gradients, remaining, strict=False))
        for name, leaf in self.leaves.items():
            leaf.grad = gradients.get(name)
        trace.metrics.replay(self._batched_module.metrics, remaining)
        if trace.written:
            self._batched_module.forget_agreement()
        self._note_step()
        entries = [
            Entry(each.name, value, each.options, each.metric, each.metric_path)
            for each, value in zip(trace.entries, values, strict=True)
        ]
        return Outcome(Batches(stacked=output), [entries])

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

    def _traced(self, attempt: Attempt, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        """Take the vectorized step, and fill in the attempt."""
        self.flush_metrics()
        self._bound.clear()
        self._attempt = attempt
        try:
            return super().compute_gradients(batches, batch_idx, update)
        finally:
            self._attempt = None

    def _guards(self, given: Collection[Any], others: Mapping[str, Any], tracer: Tracer) -> Guards:
        return Guards(self._module, given, others)

    def _differentiate(self, batches: Batches, batch_idx: int, update: bool, shown_index: Any) -> Result:
        attempt = self._attempt
        if attempt is None:
            return super()._differentiate(batches, batch_idx, update, shown_index)
        particles, batched = self.particles, self._batched_module
        moment = "step", particles.trainer.current_epoch, batch_idx
        noise = Noise([particles.key(row, *moment) for row in range(len(particles))], particles.device)
        batched.keys.load(lambda row: particles.key(row, *moment))
        tracer = self.tracer(self._named_inputs(attempt.batch), noise)
        others = {"optimizer": self._proxy.optimizers[0]} if self._hooks else {}
        guards = self._guards(self._unguarded(), others, tracer)
        guards.watch_scalars(batched.beside_searched, tracer.refuse)
        entry = getattr(inspect.unwrap(self._module.training_step), "__code__", None)
        metrics, results = MetricCalls(), Template()
        with metrics.watching(batched.metrics, tracer), following(guards, tracer, entry):
            result = super()._differentiate(batches, batch_idx, update, attempt.index)
        output, entries, rebound = result
        if type(attempt.index) is UnreadIndex:
            attempt.index.check_unused()
        outputs = results.take([output, [each.value for each in entries]], tracer)
        check_undrawn(derive(particles.seed, *moment), tracer)
        attempt.objection = tracer.objection
        attempt.changed = None if tracer.objection else guards.changed()
        if attempt.objection or attempt.changed:
            return result
        gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        gradient_places = {name: place for place, name in enumerate(gradients, len(outputs))}
        outputs += [*gradients.values(), *metrics.outputs(batched.metrics)]
        graph = tracer.graph([*outputs, *rebound.values()])
        attempt.trace = Trace(
            guards=guards,
            noise=noise,
            graph=graph,
            sources=tracer.sources,
            written=tracer.written,
            results=results,
            entries=[replace(each, value=None) for each in entries],
            gradients=gradient_places,
            metrics=metrics,
            rebound={name: place for place, name in enumerate(rebound, len(outputs))},
            masked=tracer.reads(batched.keys.tensor),
            checked=tracer.checked,
            run=graph.forward,
        )
        return result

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
