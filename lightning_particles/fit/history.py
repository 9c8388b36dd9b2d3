"""The scores of every swarm step, and which team came from which.

A record is one island's scoring as plain data, with a list over its teams under each of `particles` (the first
member), `parents`, `fitness`, and each name in `values` and `logged`. A parent is a particle of the record before.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_particles.fit.result import IslandResult, Record

# A history keeps at most this many swarm steps, and fewer of a large population.
_MOST_STEPS, _FEWEST_STEPS, _MOST_ROWS = 256, 4, 20_000
# Teams join in the first swarm steps, so one in this many of the kept steps is from the very start.
_SHARE_OF_START = 16


def _latest(result: IslandResult) -> Record | None:
    """The island's latest scoring. A checkpoint of format 1 or 2 does not say when that was."""
    scores = result.scores
    if "step" not in scores:
        return None
    places = [particle - scores["first"] for particle in scores["teams"]]

    def by_team(columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        return {name: [column[place] for place in places] for name, column in columns.items()}

    return {
        "step": scores["step"],
        "particles": scores["teams"],
        "parents": [scores["parents"][place] if scores["parents"] else None for place in places],
        "fitness": scores["fitness"][places].tolist(),
        "values": by_team(scores["values"]),
        "logged": by_team(scores["logged"]),
    }


def records(results: Sequence[IslandResult]) -> list[tuple[IslandResult, Record]]:
    """All that were kept, and the latest scoring if it came after those, in the order of steps and particles."""
    found = []
    for result in (each for each in results if not each.fold):
        found += [(result, record) for record in result.history]
        if record := _unrecorded(result):
            found.append((result, record))
    return sorted(found, key=lambda pair: (pair[1]["step"], pair[1]["particles"][0]))


def record(results: Sequence[IslandResult], swarm_steps: int) -> None:
    """Keep the latest scoring of each island, which came after that many swarm steps, unless it is thinned out."""
    results = [each for each in results if not each.fold]
    limit = min(_MOST_STEPS, max(_FEWEST_STEPS, _MOST_ROWS // sum(each.count for each in results)))
    stride = 1 << (swarm_steps // limit).bit_length()

    def is_kept(number: int) -> bool:
        return number <= max(1, limit // _SHARE_OF_START) or number % stride == 0

    if not is_kept(swarm_steps):
        return
    for result in results:
        if result.count and (new := _unrecorded(result)):
            result.history += (new | {"number": swarm_steps},)
            sizes = result.team_sizes
            result.parents = [first for first, size in zip(new["particles"], sizes, strict=True) for _ in range(size)]
    if dropped := {each["step"] for result in results for each in result.history if not is_kept(each["number"])}:
        _thin(results, dropped)


def _unrecorded(result: IslandResult) -> Record | None:
    """The latest scoring, if it came after the last record."""
    record = _latest(result)
    return None if record and result.history and record["step"] <= result.history[-1]["step"] else record


def _thin(results: Sequence[IslandResult], dropped: set[int]) -> None:
    """Drop the records of these steps. A team that descends from one of them gets that one's parent."""
    by_step: dict[int, list[tuple[IslandResult, Record]]] = {}
    for result in results:
        for each in result.history:
            by_step.setdefault(each["step"], []).append((result, each))
        result.history = ()
    skipped: dict[int, int] = {}
    for step in sorted(by_step):
        linked = [
            (result, each | {"parents": [skipped.get(parent, parent) for parent in each["parents"]]})
            for result, each in by_step[step]
        ]
        skipped = {}
        for result, each in linked:
            if step in dropped:
                skipped.update(zip(each["particles"], each["parents"], strict=True))
            else:
                result.history += (each,)
