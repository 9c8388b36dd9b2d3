"""Which rank holds which particles."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """One rank's part of a species, group or island. A row counts within that; an index counts over the whole swarm."""

    first_index: int
    rows_by_rank: tuple[range, ...]
    rank: int

    @property
    def total(self) -> int:
        return self.rows_by_rank[-1].stop

    @property
    def rows(self) -> range:
        return self.rows_by_rank[self.rank]

    @property
    def span(self) -> slice:
        return slice(self.rows.start, self.rows.stop)

    @property
    def indices(self) -> range:
        return range(self.first_index + self.rows.start, self.first_index + self.rows.stop)

    def owner(self, row: int) -> int:
        return next(rank for rank, rows in enumerate(self.rows_by_rank) if row in rows)

    @property
    def replicas(self) -> int:
        """How many of this rank's first rows another rank owns. Only `Teams` has any."""
        return 0

    def owned(self, mask: Tensor) -> Tensor:
        """A mask over this rank's rows without those, so that a reduction counts each row once."""
        if not self.replicas:
            return mask
        return mask & (torch.arange(len(mask), device=mask.device) >= self.replicas)

    def part(self, start: int, count: int) -> "Shard":
        """That many rows from `start` on, as a shard of their own."""
        ends = [[min(max(end - start, 0), count) for end in (rows.start, rows.stop)] for rows in self.rows_by_rank]
        return Shard(self.first_index + start, tuple(range(*each) for each in ends), self.rank)


class ShardsParticles(ABC):
    """Marks a strategy under which every rank holds other particles."""

    save_distributed_checkpoint: bool

    @abstractmethod
    def ranks_are_together(self) -> bool:
        """False after an exception that did not strike all ranks at once, when a collective would hang."""


def split(counts: Mapping[str, int], rank: int, world_size: int) -> dict[str, Shard]:
    """Spread every species evenly, since species differ in cost. Leftovers go to the ranks in turn."""
    total = sum(counts.values())
    if total < world_size:
        raise ValueError(
            f"particles={total} cannot be split over {world_size} ranks; use particles>={world_size} or fewer devices. "
            f"For one model over all ranks, use particles={world_size} with team_size={world_size}."
        )
    shards, first_index = {}, 0
    for name, count in counts.items():
        shards[name] = spread(count, rank, world_size, first_index)
        first_index += count
    return shards


def spread(count: int, rank: int, world_size: int, first_index: int = 0) -> Shard:
    each, leftover = divmod(count, world_size)
    sizes = [each + ((other - first_index) % world_size < leftover) for other in range(world_size)]
    rows = tuple(range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True))
    return Shard(first_index, rows, rank)
