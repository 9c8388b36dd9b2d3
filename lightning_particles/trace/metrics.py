"""What a traced step does to torchmetrics objects."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

from torch import Tensor

from lightning_particles.runtime import pytorch
from lightning_particles.trace.forms import Template
from lightning_particles.trace.tracer import Tracer, unprofiled
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.metrics import MetricRouter


class MetricCalls:
    """Sums are computed in the program. An `update` that must run for each particle is called after it."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[int, list[str]]] = {}
        self._updates: list[tuple[str, Template]] = []
        self._arguments: list[Tensor] = []

    def watching(self, router: MetricRouter, tracer: Tracer) -> AbstractContextManager[None]:
        """Note the calls that run for each particle in the block. The router must have been flushed."""

        def note_and_call(axis: Axis, path: str, method: str, args: Any, kwargs: Any) -> Any:
            if method != "update":
                tracer.refuse(
                    f"needs the value of {path!r}, a metric that runs for each particle", "call only its update"
                )
            template = Template()
            tensors = template.take(axis.unwrap_all((args, kwargs)), tracer)
            self._updates.append((path, template))
            self._arguments += [each.detach().clone() for each in tensors]
            # The metric's own code runs in each replay too, so it needs no guards. The sums so far must keep
            # waiting to become outputs of the graph, unless there will be no graph.
            with unprofiled(), tracer.paused():
                return router.call_each(axis, path, method, args, kwargs, flush=tracer.objection is not None)

        return router.intercepted(note_and_call)

    def outputs(self, router: MetricRouter) -> list[Tensor]:
        """After the step, the tensors that `replay` needs."""
        self._sums = {path: (count, list(states)) for path, (count, states) in router.pending.items()}
        outputs = [state for _, states in router.pending.values() for state in states.values()]
        outputs += self._arguments
        self._arguments = []
        return outputs

    def replay(self, router: MetricRouter, outputs: Iterator[Tensor]) -> None:
        for path, (count, names) in self._sums.items():
            router.add(path, count, {name: next(outputs) for name in names})
        for path, template in self._updates:
            stacks = template.filled(outputs)
            for row, twin in enumerate(router.twins(path)):
                args, kwargs = pytorch.tree_map_only(Tensor, itemgetter(row), stacks)
                twin.update(*args, **kwargs)
        router.end()
