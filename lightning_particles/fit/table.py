"""What was tried, and how it did, as rows for the user."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from lightning_particles.fit.history import records
from lightning_particles.fit.result import IslandResult

COLUMNS = ("particle", "species", "island", "fitness")
Row = dict[str, Any]


def ranked(results: Sequence[IslandResult], sign: float) -> list[Row]:
    """Each particle at its island's latest scoring, and each island's best if that is something else."""
    results = [each for each in results if not each.fold]
    rows = [row for result in sorted(results, key=lambda each: not each.count) for row in _rows(result, sign)]
    return _alike(sorted(rows, key=lambda row: math.inf if math.isnan(row["fitness"]) else sign * row["fitness"]))


def over_time(results: Sequence[IslandResult]) -> list[Row]:
    """Each team at each scoring of the history."""
    rows = []
    for result, record in records(results):
        for team, (particle, fitness) in enumerate(zip(record["particles"], record["fitness"], strict=True)):
            about = {"step": record["step"], "parent": record["parents"][team]}
            values, logged = _at(record["values"], team), _at(record["logged"], team)
            rows.append(dict.fromkeys(("step", "particle")) | _row(result, particle, fitness, values, about, logged))
    return _alike(rows)


def _rows(result: IslandResult, sign: float) -> Iterator[Row]:
    scores, best = result.scores, result.winner
    about = {"step": scores.get("step"), "kind": "live" if result.count else "dropped"}
    latest = {
        particle: (fitness, _at(scores["values"], place), about, _at(scores.get("logged", {}), place))
        for place, fitness in enumerate(scores.get("fitness", torch.zeros(0)).tolist())
        for particle in [scores["first"] + place]
    }
    if best is not None:
        own = sign * best.cost, best.hyperparameters
        if latest.get(best.particle, ())[:2] == own:
            yield _row(result, best.particle, *latest.pop(best.particle))
        else:
            kind = "earlier best" if best.label.startswith("particle") else "mean"
            about = {"step": best.step, "kind": kind if result.count else "dropped"}
            yield _row(result, best.particle, *own, about, best.logged)
    for particle, each in latest.items():
        yield _row(result, particle, *each)


def _row(result: IslandResult, particle: int, fitness: float, values: Row, about: Row, logged: Row) -> Row:
    """No column hides another. A searched name gives way only to the first four, which programs already rely on."""
    row = dict(zip(COLUMNS, (particle, result.species, result.number, fitness), strict=True))
    for prefix, columns in (("search", values), ("swarm", about), ("logged", logged)):
        row |= {f"{prefix}/{name}" if name in row else name: value for name, value in columns.items()}
    return row


def _at(columns: Mapping[str, Sequence[Any]], place: int) -> Row:
    return {name: column[place] for name, column in columns.items()}


def _alike(rows: list[Row]) -> list[Row]:
    """Give every row the same columns, since species may log different names."""
    empty = dict.fromkeys(name for row in rows for name in row)
    return [empty | row for row in rows]
