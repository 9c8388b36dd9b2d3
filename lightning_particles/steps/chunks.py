"""Runs a few particles at a time, where the activations of all would not fit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from lightning_particles.vmap.reasons import NotVectorizable, OutOfMemory


class Chunked(Backend):
    """Gives each chunk a backend of its own, and keeps their optimizers' settings those of the first."""

    together = True

    def __init__(self, particles: Particles, kind: type[Backend], size: int) -> None:
        super().__init__(particles)
        check_alike(particles, [dict(module.named_parameters()) for module in particles.modules])
        self._spans = _team_spans(particles, size) if particles.is_pooled else _even_spans(range(len(particles)), size)
        self._backends: list[Backend] = []
        self._refusal: tuple[type[NotVectorizable], str] | None = None
        try:
            for span in self._spans:
                self._backends.append(kind(particles.part(span)))
        except NotVectorizable:
            self.release()
            raise

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        if self._refusal:
            kind, reason = self._refusal
            raise kind(reason)
        self._share_schedule([backend.particles.optimizations[0] for backend in self._backends[1:]])
        return self._each(lambda backend, span: backend.compute_gradients(batches.select(span), batch_idx, will_update))

    def gradients_of(self, team: int) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for backend, place in self._holding(team):
            for name, gradients in backend.gradients_of(place).items():
                found.setdefault(name, []).extend(gradients)
        return found

    def set_gradients(self, team: int, gradients: Mapping[str, Tensor]) -> None:
        for backend, place in self._holding(team):
            backend.set_gradients(place, gradients)

    def finish_gradients(self, batch_idx: int) -> Outcome:
        return self._each(lambda backend, span: backend.finish_gradients(batch_idx))

    def update(self) -> None:
        for backend in self._backends:
            backend.update()

    def follow_values(self) -> None:
        for backend, span in zip(self._backends, self._spans, strict=True):
            backend.particles.searched = self.particles.searched.of(self.particles.teams_in(span))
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

    def _each(self, run: Callable[[Backend, slice], Outcome]) -> Outcome:
        # The chunk with a team's lead comes last, since it alone may change what the others start from.
        order = list(range(len(self._spans)))[:: -1 if self.particles.is_pooled else 1]
        outcomes = {}
        for done, place in enumerate(order):
            try:
                outcomes[place] = run(self._backends[place], self._spans[place])
            except NotVectorizable as error:
                if not done and not self._refusal:
                    raise
                # The chunks before this one cannot take their step back, so the rest must finish it.
                self._refusal = OutOfMemory if isinstance(error, OutOfMemory) else NotVectorizable, str(error)
                for later in order[done:]:
                    self._backends[later].release()
                    self._backends[later] = Loop(self._backends[later].particles)
            if place not in outcomes:  # only now has the error let go of the failed step's tensors
                outcomes[place] = run(self._backends[place], self._spans[place])
        self._gather_shared_gradients()
        return _joined([outcomes[place] for place in sorted(order)], [len(each.particles) for each in self._backends])

    def _gather_shared_gradients(self) -> None:
        parts = [backend.particles for backend in self._backends if backend.particles.teams[0].has_lead]
        for name, like in self.particles.storage.shared.items():
            if any(name in part.shared_gradients for part in parts):
                zeros = [like.new_zeros(len(part.teams), *like.shape) for part in parts]
                stacks = [part.shared_gradients.pop(name, own) for part, own in zip(parts, zeros, strict=True)]
                self.particles.shared_gradients[name] = torch.cat(stacks)

    def _holding(self, team: int) -> Iterator[tuple[Backend, int]]:
        """The chunks with members of the team, each with the team's place in it."""
        for backend, span in zip(self._backends, self._spans, strict=True):
            teams = self.particles.teams_in(span)
            if teams.start <= team < teams.stop:
                yield backend, team - teams.start


def _even_spans(rows: range, size: int) -> list[slice]:
    parts = spread(len(rows), 0, math.ceil(len(rows) / size)).rows_by_rank
    return [slice(rows.start + part.start, rows.start + part.stop) for part in parts]


def _team_spans(particles: Particles, size: int) -> list[slice]:
    """Each is some whole teams, or a piece of one."""
    spans: list[slice] = []
    can_grow = False
    for team in particles.teams:
        if can_grow and team.rows.stop - spans[-1].start <= size:
            spans[-1] = slice(spans[-1].start, team.rows.stop)
        else:
            spans += _even_spans(team.rows, size)
            can_grow = len(team.rows) <= size
    return spans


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
