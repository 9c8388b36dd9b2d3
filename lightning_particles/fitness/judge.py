"""Measures one species' fitness, on whichever path is right."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_particles.fit.face import Lineage
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.fitness.sources import FitnessBatch, resolve
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import Role
from lightning_particles.population.storage import named_tensors
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.stepper import Colony, console
from lightning_particles.vmap.axis import NotVectorizable


class Judge:
    """Scoring is vectorized only where training is, since particles that are looped over may differ in anything."""

    def __init__(
        self, lineage: Lineage, colony: Colony, settings: Settings, batches: list[FitnessBatch], validated: bool
    ) -> None:
        self._lineage, self._colony, self._settings = lineage, colony, settings
        cohort = colony.cohort
        self._scorer = Scorer(cohort.trainer, derive(cohort.seed, "fitness"))
        self._batched = True
        self._speaks = cohort.trainer.is_global_zero
        self._start = {
            name: tensor.detach()
            for name, tensor in named_tensors(lineage.face)
            if cohort.storage.roles.get(name) is not Role.FROZEN
        }
        find = partial(resolve, settings.fitness, batches, validated)
        self.fitness = self._scorer.one(find, lineage.face, self._start, {})

    def cost(self, fitness: Tensor) -> Tensor:
        """Signed so that lower is better, with all that is not finite last."""
        return (fitness if self._settings.mode == "min" else -fitness).nan_to_num(*[torch.inf] * 3)

    def check(self, space: SearchSpace) -> None:
        """Probe the vectorized path, and look for searched values that could game the fitness."""
        face, ends = self._lineage.face, {name: [each.at(0.25), each.at(0.75)] for name, each in space.search.items()}
        for name, paths in space.paths.items() if self._settings.gradient else ():
            low, high = (
                self._scorer.one(self.fitness, face, self._start, dict.fromkeys(paths, at)) for at in ends[name]
            )
            if low.isfinite() and low != high:
                rank_zero_warn(
                    f"The fitness, {self.fitness.describe()}, depends directly on the searched {name!r}. If that is a "
                    "weight or smoothing of the loss, the search will favour whichever value makes the number small; "
                    "use a fitness that does not read it."
                )
        tuned = {path: ends[name] for name, paths in space.paths.items() for path in paths}
        self._try_batched(lambda: self._scorer.probe(self.fitness, face, self._start, tuned))

    def particles(self) -> Tensor:
        cohort, storage = self._colony.cohort, self._colony.cohort.storage
        if not len(cohort):
            return torch.zeros(0, dtype=torch.float64)
        shared = {name: tensor.expand(len(cohort), *tensor.shape) for name, tensor in storage.shared.items()}
        scores = self._try_batched(
            lambda: self._scorer.many(
                self.fitness, cohort.modules[0], storage.stacked | shared, {}, cohort.tuning.attributes
            )
        )
        if scores is not None:
            return scores
        return _column(
            [self._scorer.one(self.fitness, each, storage.row(row), {}) for row, each in enumerate(cohort.modules)]
        )

    def candidates(self, candidates: list[Candidate]) -> Tensor:
        """Their attributes may differ in the searched ones alone."""
        if not candidates:
            return torch.zeros(0, dtype=torch.float64)
        face, changes = self._lineage.face, [self._lineage.attributes_for(each.attributes) for each in candidates]

        def together() -> Tensor:
            stacked = {name: torch.stack([each.tensors[name] for each in candidates]) for name in candidates[0].tensors}
            tuned = {path: [each[path] for each in changes] for path in self._colony.cohort.tuning.attributes}
            return self._scorer.many(self.fitness, face, stacked, changes[0], tuned)

        scores = self._try_batched(together) if len(candidates) > 1 else None
        if scores is not None:
            return scores
        pairs = zip(candidates, changes, strict=True)
        return _column([self._scorer.one(self.fitness, face, each.tensors, own) for each, own in pairs])

    def _try_batched(self, attempt: Callable[[], Tensor | None]) -> Tensor | None:
        if not self._batched or self._colony.reason is not None:
            return None
        try:
            return attempt()
        except NotVectorizable as error:
            self._batched = False
            if not self._settings.gradient:
                self._colony.fall_back(str(error), quietly=not self._speaks)
            elif self._speaks:
                console.info(f"Scoring the particles of {self._colony.name!r} one by one, because {error}.")
        return None


def _column(scores: list[Tensor]) -> Tensor:
    return torch.stack(scores).cpu().double()
