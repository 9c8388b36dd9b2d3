"""The best that an island has found. It is the same on every rank, and outlives a fit."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lightning_particles.population.candidate import Candidate
from lightning_particles.runtime.trees import on_cpu


@dataclass
class Champion:
    """What outlives the scorings.

    Attributes:
        best: The best candidate of the scheduled scorings.
        leader: The best of the latest scoring. That may be one off the schedule, for a checkpoint or an early stop,
            which must not steer a resumed run; so it is kept apart from `best`.
    """

    best: Candidate | None = None
    leader: Candidate | None = None

    @property
    def result(self) -> Candidate | None:
        return fittest(self.best, self.leader)

    def summary(self) -> dict[str, Any]:
        """Plain data. The face's frozen weights are not in it; they are in the state dict around it."""
        return {key: each and _saved(each) for key, each in vars(self).items()}

    def load_summary(self, summary: Mapping[str, Any]) -> None:
        vars(self).update({key: summary[key] and Candidate(**on_cpu(summary[key], copy=True)) for key in vars(self)})


def fittest(*candidates: Candidate | None) -> Any:
    """The first with the lowest cost, or None if there is none."""
    return min(filter(None, candidates), key=lambda candidate: candidate.cost, default=None)


def _saved(candidate: Candidate) -> dict[str, Any]:
    return on_cpu({field.name: copy.copy(getattr(candidate, field.name)) for field in fields(candidate)})
