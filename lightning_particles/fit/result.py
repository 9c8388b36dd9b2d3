"""The best that an island has found. It is the same on every rank, and outlives a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_particles.population.candidate import Candidate
from lightning_particles.replica import attributes
from lightning_particles.runtime.trees import on_cpu


@dataclass
class Champion:
    """What outlives the scorings.

    Attributes:
        best: The best candidate of the scheduled scorings.
        leader: The best of the latest scoring. That may be one off the schedule, at the end or for a checkpoint, which
            must not steer a resumed run; so it is kept apart from `best`.
        verdict: The result, where that is not the fitter of those two. A resumed run drops it.
    """

    best: Candidate | None = None
    leader: Candidate | None = None
    verdict: Candidate | None = None

    @property
    def result(self) -> Candidate | None:
        return self.verdict or fittest(self.best, self.leader)

    def summary(self) -> dict[str, Any]:
        """Plain data. The main model's frozen weights are not in it; they are in the state dict around it."""
        return {key: each and _saved(each) for key, each in vars(self).items()}

    def load_summary(self, summary: Mapping[str, Any], copy: bool = True) -> None:
        vars(self).update({key: summary.get(key) and Candidate(**on_cpu(summary[key], copy)) for key in vars(self)})


def fittest(*candidates: Candidate | None) -> Any:
    """The first with the lowest cost, or None if there is none."""
    return min(filter(None, candidates), key=lambda candidate: candidate.cost, default=None)


def _saved(candidate: Candidate) -> dict[str, Any]:
    return on_cpu(vars(candidate) | {"attributes": attributes.only_plain(candidate.attributes)})
