"""The vectorized backend, which replays its own kernels while it is sure that the step would run them again."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.runtime import tracing
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.traced import Attempt, Trace, Traced
from lightning_particles.trace.forms import flattened
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.reads import UnreadIndex
from lightning_particles.trace.sure import SureGuards
from lightning_particles.trace.tracer import Tracer
from lightning_particles.vmap.reasons import NotVectorizable

# About this many replays pay for tracing one step. A fit may trace a few before any has.
PAYBACK, _ADVANCE = 100, 10


@dataclass
class Cache:
    """What outlives the backend, which is built anew after each of the particles' hooks.

    Attributes:
        objection: Why steps are no longer traced.
        harmless: The guards of each kind of step that is known to change nothing, and so may be broken off.
    """

    objection: str | None
    harmless: dict[Any, Guards] = field(default_factory=dict)
    traces: dict[Any, Trace] = field(default_factory=dict)
    traced: int = 0
    replays: int = 0


class Replayed(Traced):
    """A replay gives the bits of the vectorized step, so any step may be taken either way, and nothing is announced.

    A step is traced twice. Only the second time can show that it ignores `batch_idx`, since a use of that raises.
    """

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        short = particles.is_trial or 0 <= particles.trainer.estimated_stepping_batches < PAYBACK
        self._cache: Cache = particles.kept.setdefault(Replayed, Cache("the fit is short" if short else None))

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        cache, outcome = self._cache, None
        if (cache.traces or not cache.objection) and not tracing.is_observed() and not _in_a_debugger():
            try:
                batches, tensors, form = flattened(batches)
            except NotVectorizable as error:
                cache.objection = str(error)
            else:
                key = form, self._phase(batch_idx, will_update)
                trace = cache.traces.get(key)
                if trace and trace.guards.changed() is None:
                    outcome = self._replay(trace, tensors, batch_idx, will_update)
                if not outcome and not cache.objection:
                    outcome = self._trace(key, batches, batch_idx, will_update)
        return outcome or super().compute_gradients(batches, batch_idx, will_update)

    def _replay(self, trace: Trace, batch: Sequence[Tensor], batch_idx: int, update: bool) -> Outcome | None:
        """If a check or a kernel raises, this changes nothing, and the user's code gets to meet the cause itself."""
        inputs = self._prepared(trace, batch, batch_idx)
        earlier = [(inputs[place], inputs[place].clone()) for place in trace.written]
        try:
            with torch.no_grad():
                outputs = trace.run(*inputs)
        except Exception:
            for tensor, values in earlier:
                tensor.copy_(values)
            return None
        self._cache.replays += 1
        outcome = self._outcome(trace, outputs)
        self._rebind({name: outputs[place] for name, place in trace.rebound.items()})
        if update and not self.particles.is_pooled:
            self._clip_and_set_aside()
        return outcome

    def _trace(self, key: Any, batches: Batches, batch_idx: int, update: bool) -> Outcome | None:
        cache = self._cache
        cache.traces.pop(key, None)
        if cache.traced >= _ADVANCE + cache.replays // PAYBACK:
            cache.objection = None if cache.traces else "the step keeps changing"
            return None
        cache.traced += 1
        guards = cache.harmless.pop(key, None)
        index = UnreadIndex() if guards and guards.changed() is None else batch_idx
        batches, tensors, _ = flattened(batches, copy=True)
        attempt, outcome = Attempt(tensors, index), None
        try:
            outcome = self._traced(attempt, batches, batch_idx, update)
        except NotVectorizable:
            if index is batch_idx:
                raise
        trace = attempt.trace
        if attempt.objection or not outcome:
            cache.objection = str(attempt.objection or "the step reads batch_idx")
        elif trace and not trace.metrics.all_batched:
            cache.objection = "a metric runs for each particle"
        elif trace and trace.checked and self.particles.device.type != "cpu":
            cache.objection = "a replay would wait for the device"
        elif trace and index is batch_idx:
            cache.harmless[key] = trace.guards
        elif trace:
            cache.traces[key] = trace
        return outcome

    def _guards(self, given: Collection[Any], others: Mapping[str, Any], tracer: Tracer) -> Guards:
        return SureGuards(self._module, given, others, tracer.refuse)


def _in_a_debugger() -> bool:
    """A breakpoint in the step must be met."""
    return sys.gettrace() is not None
