"""Teams: consecutive particles that pool their gradients, and so are one model and one row of the storage."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.world import World


@dataclass(frozen=True)
class Teams(Shard):
    """A shard whose rows are teams. A team that spans ranks is a row on each, and its first member's rank owns it.

    Attributes:
        members: The shard of their particles.
        bounds: The row in `members` at which each team begins, and the end of the last.
    """

    members: Shard
    bounds: tuple[int, ...]

    @classmethod
    def of(cls, members: Shard, sizes: Sequence[int]) -> "Teams":
        bounds, rows_by_rank = (0, *accumulate(sizes)), []
        for rows in members.rows_by_rank:
            first = bisect_right(bounds, rows.start) - 1
            rows_by_rank.append(range(first, bisect_right(bounds, rows[-1]) if rows else first))
        return cls(members.first_index, tuple(rows_by_rank), members.rank, members, bounds)

    @property
    def total(self) -> int:
        return len(self.bounds) - 1

    @property
    def indices(self) -> range:
        return self.members.indices

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.bounds)]

    @property
    def is_pooled(self) -> bool:
        """Whether any team has more than one member."""
        return self.total < self.members.total

    @property
    def replicas(self) -> int:
        return int(bool(self.rows) and self.bounds[self.rows.start] < self.members.rows.start)

    def index(self, row: int) -> int:
        """The global index of a team's first member."""
        return self.first_index + self.bounds[row]

    def row_of(self, index: int) -> int:
        return bisect_right(self.bounds, index - self.first_index) - 1

    def holders(self, row: int) -> list[int]:
        """The ranks that hold a member of the team."""
        return [rank for rank, rows in enumerate(self.rows_by_rank) if row in rows]

    def within(self, whole: "Teams") -> slice:
        """Where this rank's teams of a part are among its teams of the whole."""
        start = whole.row_of(self.indices.start) - whole.rows.start if self.rows else 0
        return slice(start, start + len(self.rows))

    def local(self, world: World) -> list["Team"]:
        """This rank's teams. Every rank calls this, since a team that spans ranks gets a process group of its own."""
        spanning = sorted({rows.start for rows in self.rows_by_rank if rows})
        worlds = {row: world.among(self.holders(row)) for row in spanning if len(self.holders(row)) > 1}
        alone, own, teams = world.among([world.rank]), self.members.rows, []
        for row in self.rows:
            start, stop = self.bounds[row], self.bounds[row + 1]
            rows = range(max(start, own.start) - own.start, min(stop, own.stop) - own.start)
            teams.append(Team(rows, stop - start, self.index(row), worlds.get(row, alone), self.owner(row)))
        return teams


@dataclass(frozen=True)
class Team:
    """One rank's part of a team.

    Attributes:
        rows: Those of its members among the rank's particles.
        size: Its members on all ranks.
        index: The global index of the first of those, whose edits of the team's tensors count, as rank 0's under DDP.
        world: The ranks that hold a member, and `owner` that of the first.
        has_lead: Whether its first row is the lead, which holds the team's optimizer state on this rank. That is so
            except in a later chunk of the team.
    """

    rows: range
    size: int
    index: int
    world: World
    owner: int
    has_lead: bool = True


def even_sizes(particles: int, teams: int) -> list[int]:
    return [len(rows) for rows in spread(particles, 0, teams).rows_by_rank]
