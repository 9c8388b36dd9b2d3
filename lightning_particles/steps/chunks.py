"""Runs a few particles at a time, where the activations of all would not fit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.population.shard import spread
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime.trees import map_tensors, zip_trees
from lightning_particles.steps.alike import check_alike
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.loop import Loop
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.reasons import NotVectorizable


class Chunked(Backend):
    """Gives each chunk a backend of its own, and keeps their optimizers' settings those of the first."""

    together = True

    def __init__(self, particles: Particles, kind: type[Backend], size: int) -> None:
        super().__init__(particles)
        check_alike(particles, [dict(module.named_parameters()) for module in particles.modules])
        count = math.ceil(len(particles) / size)
        self._spans = [slice(rows.start, rows.stop) for rows in spread(len(particles), 0, count).rows_by_rank]
        self._backends: list[Backend] = []
        self._refusal: str | None = None
        try:
            for span in self._spans:
                self._backends.append(kind(particles.part(span)))
        except NotVectorizable:
            self.release()
            raise

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        if self._refusal:
            raise NotVectorizable(self._refusal)
        parts = [backend.particles for backend in self._backends]
        self._share_schedule([part.optimizations[0] for part in parts[1:]])
        outcomes = []
        for place, span in enumerate(self._spans):
            own = batches.select(span)
            try:
                outcomes.append(self._backends[place].compute_gradients(own, batch_idx, will_update))
            except NotVectorizable as error:
                if place == 0:
                    raise
                # The chunks before this one cannot take their step back, so the rest must finish it.
                self._refusal = str(error)
                self._loop_from(place)
                outcomes.append(self._backends[place].compute_gradients(own, batch_idx, will_update))
        for name, like in self.particles.storage.shared.items():
            if any(name in part.shared_gradients for part in parts):
                stacks = [part.shared_gradients.pop(name, like.new_zeros(len(part), *like.shape)) for part in parts]
                self.particles.shared_gradients[name] = torch.cat(stacks)
        return _joined(outcomes, [len(part) for part in parts])

    def update(self) -> None:
        for backend in self._backends:
            backend.update()

    def follow_values(self) -> None:
        for backend, span in zip(self._backends, self._spans, strict=True):
            backend.particles.searched = self.particles.searched.of(span)
            backend.follow_values()

    def held_gradients(self) -> set[str] | None:
        return self._backends[0].held_gradients()

    def flush_metrics(self) -> None:
        for backend in self._backends:
            backend.flush_metrics()

    def release(self) -> None:
        while self._backends:
            self._backends.pop().release()
        self._share_schedule(self.particles.optimizations[1:])

    def _loop_from(self, first: int) -> None:
        for place in range(first, len(self._backends)):
            self._backends[place].release()
            self._backends[place] = Loop(self._backends[place].particles)


def _joined(outcomes: Sequence[Outcome], sizes: Sequence[int]) -> Outcome:
    """Stacked if all are, and alike in what they hold; otherwise row by row."""
    names = [(list(each.outputs.stacked or ()), [entry.name for entry in each.entries[0]]) for each in outcomes]
    if all(each.outputs.separate is None for each in outcomes) and all(each == names[0] for each in names):
        columns = zip(*(each.entries[0] for each in outcomes), strict=True)
        entries = [replace(column[0], value=zip_trees(_cat, [entry.value for entry in column])) for column in columns]
        return Outcome(Batches(stacked=zip_trees(_cat, [each.outputs.stacked for each in outcomes])), [entries])
    rows = [(each, row) for each, size in zip(outcomes, sizes, strict=True) for row in range(size)]
    return Outcome(Batches(separate=[each.outputs.of(row) for each, row in rows]), [_entries(*each) for each in rows])


def _cat(leaves: Sequence[Any]) -> Any:
    return torch.cat(list(leaves)) if isinstance(leaves[0], Tensor) else leaves[0]


def _entries(outcome: Outcome, row: int) -> list[Entry]:
    if outcome.outputs.separate is not None:
        return outcome.entries[row]
    return [replace(entry, value=map_tensors(lambda stack: stack[row], entry.value)) for entry in outcome.entries[0]]
