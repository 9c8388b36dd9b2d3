"""What a recorded step does to torchmetrics objects."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

from torch import Tensor

from lightning_particles.replica.slots import placed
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
        """The router must have been flushed."""
        one_by_one = router._one_by_one

        def noted(axis: Axis, path: str, method: str, args: Any, kwargs: Any) -> Any:
            if method != "update":
                tracer.refuse(
                    f"needs the value of {path!r}, a metric that runs for each particle", "call only its update"
                )
            self._updates.append((path, template := Template()))
            self._arguments += [
                each.detach().clone() for each in template.take(axis.unwrap_all((args, kwargs)), tracer)
            ]
            # The metric's own code runs in each replay too, so it needs no guards. The sums so far keep waiting.
            with (
                unprofiled(),
                tracer.paused(),
                placed([((vars(router), "_pending"), {})] if not tracer.objection else []),
            ):
                return one_by_one(axis, path, method, args, kwargs)

        return placed([((vars(router), "_one_by_one"), noted)])

    @property
    def all_batched(self) -> bool:
        return not self._updates

    def outputs(self, router: MetricRouter) -> list[Tensor]:
        """After the step, the tensors that `replay` needs."""
        self._sums = {path: (count, list(states)) for path, (count, states) in router._pending.items()}
        arguments, self._arguments = self._arguments, []
        return [*(each for _, states in router._pending.values() for each in states.values()), *arguments]

    def replay(self, router: MetricRouter, outputs: Iterator[Tensor]) -> None:
        for path, (count, names) in self._sums.items():
            updates, sums = router._pending.get(path, (0, {}))
            states = {name: sums[name] + next(outputs) if sums else next(outputs) for name in names}
            router._pending[path] = updates + count, states
        for path, template in self._updates:
            stacks = template.filled(outputs)
            for row, twin in enumerate(router._twins(path)):
                args, kwargs = pytorch.tree_map_only(Tensor, itemgetter(row), stacks)
                twin.update(*args, **kwargs)
        router.end()
