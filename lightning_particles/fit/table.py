"""What was tried, and how it did."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lightning_particles.fit.result import IslandResult

COLUMNS = ("particle", "species", "island", "fitness")


def ranked(results: Sequence[IslandResult], sign: float) -> list[dict[str, Any]]:
    """Each particle at its island's latest scoring, and each island's best if that is something else."""
    rows = [row for result in sorted(results, key=lambda each: not each.count) for row in _rows(result, sign)]
    return sorted(rows, key=lambda row: math.inf if math.isnan(row["fitness"]) else sign * row["fitness"])


def _rows(result: IslandResult, sign: float) -> Iterator[dict[str, Any]]:
    def row(particle: int, fitness: float, values: dict[str, Any]) -> dict[str, Any]:
        own = dict(zip(COLUMNS, (particle, result.species, result.number, fitness), strict=True))
        return own | {f"search/{name}" if name in own else name: value for name, value in values.items()}

    scores, best = result.scores, result.winner
    latest = [
        row(scores["first"] + place, fitness, {name: column[place] for name, column in scores["values"].items()})
        for place, fitness in enumerate(scores.get("fitness", torch.zeros(0)).tolist())
    ]
    if best is not None:
        yield (first := row(best.particle, sign * best.cost, best.hyperparameters))
        latest = [each for each in latest if each != first]
    yield from latest
