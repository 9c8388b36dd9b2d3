"""Which particles form each island, and what outlives a fit of it.

A species has a group of particles for each shape, and a group has one island or more. Each is a range of indices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_particles.fit.result import Champion, fittest
from lightning_particles.population.shard import Shard, spread


@dataclass(eq=False)
class Record:
    """One island. It is the same on every rank.

    Attributes:
        number: Counts the islands of the species.
        main: The name of its group's main model.
        count: Its particles. An island whose shape gave them up has none.
        scores: The latest scoring: the `first` index, and each particle's `fitness` and searched `values`.
        ranking: Each particle's fitness at the latest scoring on the schedule. Only that may steer a fit.
        mark: The best cost when the shapes were last compared, which was after `judged` swarm steps.
    """

    name: str
    species: str
    number: int
    main: str
    count: int
    champion: Champion = field(default_factory=Champion)
    scores: dict[str, Any] = field(default_factory=dict)
    ranking: Any = None
    mark: float | None = None
    judged: int = 0

    def summary(self) -> dict[str, Any]:
        fields = {"face" if key == "main" else key: value for key, value in vars(self).items()}
        return fields | {"champion": self.champion.summary()}

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> "Record":
        (champion := Champion()).load_summary(summary["champion"])
        fields = {"main" if key == "face" else key: value for key, value in summary.items()}
        return cls(**{**fields, "champion": champion})


def island_name(species: str, number: int) -> str:
    return f"{species}_island_{number}"


def arrange(
    species: str, mains: Sequence[str], particles: int, islands: int, earlier: Sequence[Record] = ()
) -> list[Record]:
    """Islands of equal size, and at least one for each group. The first of each group inherits its best so far."""
    total = max(islands, len(mains))
    if total > particles:
        raise ValueError(
            f"particles={particles} is too few for the {total} shapes of {species!r}; use particles>={total}."
        )
    records: list[Record] = []
    for number, rows in enumerate(spread(particles, 0, total).rows_by_rank):
        main = mains[number * len(mains) // total]
        name = species if total == 1 else island_name(species, number)
        first = all(each.main != main for each in records)
        best = fittest(*(each.champion.result for each in earlier if first and each.main == main))
        records.append(Record(name, species, number, main, len(rows), Champion(best)))
    return records


def is_arranged(records: Sequence[Record], particles: int, islands: int) -> bool:
    """Whether these islands of one species are what the settings ask for."""
    live = [each for each in records if each.count]
    return sum(each.count for each in live) == particles and len(live) == max(
        islands, len({each.main for each in live})
    )


def shards(records: Sequence[Record], by_species: Mapping[str, Shard]) -> tuple[dict[str, Shard], dict[str, Shard]]:
    """Those of the groups and of the islands, by name. A rank keeps its indices however they are grouped."""
    groups: dict[str, Shard] = {}
    islands: dict[str, Shard] = {}
    for species, whole in by_species.items():
        own, start = [each for each in records if each.species == species and each.count], 0
        for record in own:
            if record.main not in groups:
                groups[record.main] = whole.part(start, sum(each.count for each in own if each.main == record.main))
            islands[record.name] = whole.part(start, record.count)
            start += record.count
    return groups, islands
