"""Scoring under `execution="compiled"`: the fitness of many rows is recorded once, and compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.attributes import derived
from lightning_particles.runtime import pytorch
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.inductor import InductorTracer
from lightning_particles.trace.metrics import MetricCalls
from lightning_particles.trace.noise import Noise
from lightning_particles.trace.program import Plan, Program, failure, program
from lightning_particles.trace.reads import following
from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.reasons import reason_for

# A graph holds all the fitness batches. One with more kernels and views than this would take minutes to compile.
_LARGEST_GRAPH = 1500
_MOST_IN_A_ROW = 3


@dataclass
class _Recording:
    guards: Guards
    sources: list[Any]
    run: Program
    runs: int = 0


class _CopyGuards(Guards):
    """For code that runs on a copy of the module. The recording keeps that copy's tensors, so values must stay too."""

    def _visit_instance(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and id(value) not in self._inputs:
            self._content(path, partial(_values, value))
        super()._visit_instance(path, value)


class CompiledScoring:
    """Keeps a program for each module that has stood for some rows.

    Args:
        key: The seed of every scoring. Its draws are the same each time, so they are recorded as constants.
        function: The user's fitness function, if there is one.
        searched: The attributes in which the rows differ.
        on_refusal: Is told why scoring must go on without programs.
    """

    def __init__(
        self, key: int, device: torch.device, function: Any, searched: Sequence[str], on_refusal: Callable[[str], None]
    ) -> None:
        self._key, self._device, self._function, self._refuse = key, device, function, on_refusal
        self._recordings: dict[tuple[nn.Module, int], _Recording] = {}
        self._misses: dict[tuple[nn.Module, int], int] = {}
        self._searched = searched

    def replay(self, source: nn.Module, size: int, inputs: Mapping[Any, Tensor]) -> Tensor | None:
        """The scores, or None unless a recording holds."""
        trace = self._recordings.get((source, size))
        if trace is None or trace.guards.changed() is not None:
            return None
        try:
            with torch.no_grad():
                scores, *holds = trace.run(*_arguments(trace.sources, inputs))
        except Exception as error:
            self._refuse(failure(error))
            return None
        if not all(holds):
            return None
        trace.runs += 1
        if trace.runs > 1:  # the first repeats the scoring that was recorded
            self._misses.pop((source, size), None)
        return scores

    def record(
        self,
        source: nn.Module,
        batched: BatchedModule,
        inputs: Mapping[Any, Tensor],
        evaluate: Callable[[], Tensor],
    ) -> Tensor:
        """Return `evaluate()`, which calls the host on a copy of the source."""
        tracer, metrics = InductorTracer(inputs, Noise([self._key], self._device)), MetricCalls()
        original = BatchedModule(source, 1, lambda path: [], self._device)
        original.set_values({path: [0.0] for path in self._searched})
        given: set[Any] = {id(each) for name, each in named_tensors(source) if ("tensor", name) in inputs}
        given |= {(id(table), name) for table, name in (*original.searched_slots(), *derived(source).values())}
        guards = _CopyGuards(source, given, {"fitness": self._function})
        guards.watch_scalars(original.beside_searched, tracer.refuse)
        with metrics.watching(batched.metrics, tracer), following(guards, tracer, None):
            scores = evaluate()
        place = source, len(scores)
        misses = self._misses[place] = self._misses.get(place, 0) + 1
        if tracer.objection:
            self._refuse(reason_for(tracer.objection, "the fitness"))
        elif tracer.written:
            self._refuse("the fitness edits a tensor that is no buffer")
        elif not metrics.all_batched:
            self._refuse("a metric runs for each particle")
        elif (path := guards.changed()) or misses > _MOST_IN_A_ROW:
            self._refuse(f"the fitness changes {path}" if path else "what the fitness reads keeps changing")
        elif len((graph := tracer.graph([scores])).graph.nodes) > _LARGEST_GRAPH:
            self._refuse("the fitness runs too many kernels to compile; lower fitness_batches")
        else:
            plan = Plan(len(tracer.sources), [], captured=False)
            try:
                run = program(graph, plan, _arguments(tracer.sources, inputs), tracer.checked)
            except Exception as error:
                self._refuse(failure(error))
            else:
                self._recordings[place] = _Recording(guards, tracer.sources, run)
        return scores


def _values(tensor: Tensor) -> Tensor:
    with pytorch.without_function_modes(), pytorch.without_dispatch_modes():
        return tensor.detach().clone()


def _arguments(sources: list[Any], inputs: Mapping[Any, Tensor]) -> list[Tensor]:
    return [each if isinstance(each, Tensor) else inputs[each] for each in sources]
