"""The vectorized path, which replays its own kernels for as long as it is sure that the step would run them again."""

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.runtime import tracing
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.particles import Group
from lightning_particles.steps.traced import Recorded, Recording, Take
from lightning_particles.trace.forms import flattened
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.reads import UnreadIndex
from lightning_particles.trace.sure import SureGuards
from lightning_particles.trace.tracer import Tape
from lightning_particles.vmap.reasons import NotVectorizable

# About this many replays pay for following one step. A fit may follow a few before any has.
PAYBACK, _ADVANCE = 100, 10


@dataclass
class History:
    """What outlives the path, which is built anew after each of the particles' hooks.

    Attributes:
        objection: Why steps are no longer recorded.
        harmless: The guards of each kind of step that is known to change nothing, and so may be broken off.
    """

    objection: str | None
    harmless: dict[Any, Guards] = field(default_factory=dict)
    recordings: dict[Any, Recording] = field(default_factory=dict)
    followed: int = 0
    replays: int = 0


class Replayed(Recorded):
    """A replay gives the bits of the vectorized step, so any step may be taken either way, and nothing is announced.

    A step is followed twice. Only the second time can show that it ignores `batch_idx`, since a use of that raises.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        short = group.is_rehearsal or 0 <= group.trainer.estimated_stepping_batches < PAYBACK
        self._history: History = group.kept.setdefault(Replayed, History("the fit is short" if short else None))

    def step(self, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        history, outcome = self._history, None
        if (history.recordings or not history.objection) and not tracing.is_observed() and not _in_a_debugger():
            try:
                dense, tensors, form = flattened(batches)
            except NotVectorizable as error:
                history.objection = str(error)
            else:
                batches, key = dense, (form, self._phase(batch_idx, update))
                if (recording := history.recordings.get(key)) and recording.guards.changed() is None:
                    outcome = self._replay(recording, tensors, batch_idx, update)
                if not outcome and not history.objection:
                    outcome = self._follow(key, batches, batch_idx, update)
        return outcome or super().step(batches, batch_idx, update)

    def _replay(self, recording: Recording, batch: Sequence[Tensor], batch_idx: int, update: bool) -> Outcome | None:
        """If a check or a kernel raises, this changes nothing, and the user's code gets to meet the cause itself."""
        inputs = self._prepared(recording, batch, batch_idx)
        earlier = [(inputs[place], inputs[place].clone()) for place in recording.written]
        try:
            with torch.no_grad():
                outputs = recording.run(*inputs)
        except Exception:
            for tensor, values in earlier:
                tensor.copy_(values)
            return None
        self._history.replays += 1
        outcome = self._outcome(recording, outputs)
        self._rebind({name: outputs[place] for name, place in recording.rebound.items()})
        if update:
            self._update()
        return outcome

    def _follow(self, key: Any, batches: Batches, batch_idx: int, update: bool) -> Outcome | None:
        history = self._history
        history.recordings.pop(key, None)
        if history.followed >= _ADVANCE + history.replays // PAYBACK:
            history.objection = None if history.recordings else "the step keeps changing"
            return None
        history.followed += 1
        guards = history.harmless.pop(key, None)
        index = UnreadIndex() if guards and guards.changed() is None else batch_idx
        batches, tensors, _ = flattened(batches, copy=True)
        take, outcome = Take(tensors, index), None
        with suppress(*[NotVectorizable] * (index is not batch_idx)):
            outcome = self._recorded(take, batches, batch_idx, update)
        if take.objection or not outcome:
            history.objection = str(take.objection or "the step reads batch_idx")
        elif (recording := take.recording) and not recording.metrics.all_batched:
            history.objection = "a metric runs for each particle"
        elif recording and recording.checked and self.group.device.type != "cpu":
            history.objection = "a replay would wait for the device"
        elif recording and index is batch_idx:
            history.harmless[key] = recording.guards
        elif recording:
            history.recordings[key] = recording
        return outcome

    def _guards(self, given: Collection[Any], others: Mapping[str, Any], tape: Tape) -> Guards:
        return SureGuards(self._module, given, others, tape.refuse)


def _in_a_debugger() -> bool:
    """A breakpoint in the step must be met."""
    return sys.gettrace() is not None
