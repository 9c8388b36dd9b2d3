"""What the two paths share that record the vectorized step, and then run it without the user's Python."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor
from torch.fx import GraphModule

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive
from lightning_particles.replica.attributes import derived
from lightning_particles.replica.slots import placed
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Group
from lightning_particles.steps.vectorized import Vectorized
from lightning_particles.trace.forms import Template
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.metrics import MetricCalls
from lightning_particles.trace.noise import Noise
from lightning_particles.trace.reads import UnreadIndex, check_undrawn, following
from lightning_particles.trace.tracer import Tape

# An input of a program: a tensor that is kept, or the kind and the name of one that the path holds.
Source = Tensor | tuple[Any, ...]
Result = tuple[dict[str, Any], list[Entry], dict[str, Any]]


@dataclass
class Recording:
    """One kind of step. Its graph gives the tensors of `results`, the gradients, the metrics' and the rebound buffers.

    Attributes:
        written: The places of the sources that the graph edits.
        results: What the step returned, and the values of its `entries`.
        gradients: For each parameter that got one, its place among the outputs; likewise for `rebound`.
        masked: Whether it makes dropout masks, which needs the rows' keys.
        checked: Whether it read a tensor's value in Python, so that a replay may turn out not to hold.
        run: The graph, or what a path has made of it.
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
class Take:
    """A step that is being recorded.

    Attributes:
        batch: The tensors of its batches.
        index: What the step gets as `batch_idx`.
        changed: The path of some Python state that the step changed.
        recording: None unless the step can be replayed.
    """

    batch: list[Tensor]
    index: Any
    objection: Exception | None = None
    changed: str | None = None
    recording: Recording | None = None


class Recorded(Vectorized):
    """A recording holds while the batch has the same form and all the Python state that the step named is unchanged."""

    tape: ClassVar[type[Tape]] = Tape

    def __init__(self, group: Group) -> None:
        self._bound: dict[int, tuple[list[Any], list[tuple[int, Any]]]] = {}
        self._take: Take | None = None
        super().__init__(group)

    def retune(self) -> None:
        super().retune()
        self._bound.clear()

    def _phase(self, batch_idx: int, update: bool) -> tuple[Any, ...]:
        """What shapes a step, apart from the batch and the model's Python state."""
        accumulate, leaves = self.group.trainer.accumulate_grad_batches, self.leaves.values()
        earlier = tuple(leaf.grad is not None for leaf in leaves) if batch_idx % accumulate else None
        return update, accumulate, earlier, *[leaf.requires_grad for leaf in leaves]

    # Replaying

    def _prepared(self, recording: Recording, batch: Sequence[Tensor], batch_idx: int) -> list[Tensor]:
        """Make the step's draws, and return the program's inputs."""
        group, inputs = self.group, self._inputs(recording, batch)
        moment = "step", group.trainer.current_epoch, batch_idx
        if recording.noise:
            recording.noise.draw(lambda row: group.key(row, *moment))
        if recording.masked:
            self._host.keys.load(lambda row: group.key(row, *moment))
        if batch_idx % group.trainer.accumulate_grad_batches == 0:
            for leaf in self.leaves.values():
                leaf.grad = None  # so that the new ones reuse their memory
        return inputs

    def _outcome(self, recording: Recording, outputs: Sequence[Tensor]) -> Outcome:
        """Leave all as the vectorized step leaves it before its update."""
        remaining = iter(outputs)
        output, values = recording.results.filled(remaining)
        gradients = dict(zip(recording.gradients, remaining, strict=False))
        for name, leaf in self.leaves.items():
            leaf.grad = gradients.get(name)
        recording.metrics.replay(self._host.metrics, remaining)
        if recording.written:
            self._host.forget_agreement()
        self._note_step()
        entries = [
            Entry(each.name, value, each.options, each.metric, each.metric_path)
            for each, value in zip(recording.entries, values, strict=True)
        ]
        return Outcome(Batches(stacked=output), [entries])

    def _inputs(self, recording: Recording, batch: Sequence[Tensor]) -> list[Tensor]:
        """Only the batch and the gradients so far are other tensors in each step."""
        if id(recording) not in self._bound:
            passing = {
                place: each
                for place, each in enumerate(recording.sources)
                if isinstance(each, tuple) and each[0] in ("batch", "gradient")
            }
            fixed: list[Any] = [
                None if place in passing else self._fixed(each) for place, each in enumerate(recording.sources)
            ]
            self._bound[id(recording)] = fixed, list(passing.items())
        inputs, places = self._bound[id(recording)]
        inputs = inputs.copy()
        for place, (kind, name) in places:
            inputs[place] = batch[name] if kind == "batch" else self.leaves[name].grad
        return inputs

    def _fixed(self, source: Source) -> Tensor:
        if isinstance(source, Tensor):
            return source
        return self._host.inputs()[source] if source[0] != "tensor" else self._stacks()[source[1]].detach()

    def _stacks(self) -> dict[str, Tensor]:
        return self.leaves | self._buffers

    # Recording

    def _recorded(self, take: Take, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        """Take the vectorized step, and fill in the take."""
        self.flush_metrics()
        self._bound.clear()
        self._take = take
        try:
            return super().step(batches, batch_idx, update)
        finally:
            self._take = None

    def _guards(self, given: Collection[Any], others: Mapping[str, Any], tape: Tape) -> Guards:
        return Guards(self._module, given, others)

    def _differentiate(self, batches: Batches, batch_idx: int, update: bool) -> Result:
        if (take := self._take) is None:
            return super()._differentiate(batches, batch_idx, update)
        group, host, module, optimizer = self.group, self._host, self._module, self._seat.optimizers[0]
        moment = "step", group.trainer.current_epoch, batch_idx
        noise = Noise([group.key(row, *moment) for row in range(len(group))], group.device)
        host.keys.load(lambda row: group.key(row, *moment))
        named: dict[Any, Tensor] = {("tensor", name): each for name, each in self._stacks().items()} | host.inputs()
        named |= {("gradient", name): leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        named |= {("batch", place): each for place, each in enumerate(take.batch)}
        given: set[Any] = {(id(table), name) for table, name in host.searched_slots()}
        given |= {(id(vars(optimizer)), "state"), *map(id, module.buffers())}
        given |= {(id(table), key) for table, key in derived(module).values()}
        given |= {id(each) for name, each in self._parameters[0].items() if name in self.leaves}
        tape = self.tape(named, noise)
        guards = self._guards(given, {"optimizer": optimizer} if self._hooks else {}, tape)
        guards.watch_scalars(host.beside_searched, tape.refuse)
        training_step, entry = group.training_step, getattr(inspect.unwrap(module.training_step), "__code__", None)
        indexed = (vars(group), "training_step"), lambda row, batch, _: training_step(row, batch, take.index)
        metrics, results = MetricCalls(), Template()
        with placed([indexed]), metrics.watching(host.metrics, tape), following(guards, tape, entry):
            output, entries, rebound = result = super()._differentiate(batches, batch_idx, update)
        if type(take.index) is UnreadIndex:
            take.index.check_unused()
        outputs = results.take([output, [each.value for each in entries]], tape)
        check_undrawn(derive(group.seed, *moment), tape)
        take.objection, take.changed = tape.objection, None if tape.objection else guards.changed()
        if take.objection or take.changed:
            return result
        gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        places = {name: len(outputs) + place for place, name in enumerate(gradients)}
        outputs += [*gradients.values(), *metrics.outputs(host.metrics)]
        buffers = {name: len(outputs) + place for place, name in enumerate(rebound)}
        graph = tape.graph([*outputs, *rebound.values()])
        take.recording = Recording(
            guards, noise, graph, tape.sources, tape.written, results, [replace(each, value=None) for each in entries],
            places, metrics, buffers, tape.reads(host.keys.tensor), tape.checked, graph.forward,
        )  # fmt: skip
        return result
