"""A few numbers for each particle that keep the distances between particles (a count sketch: Charikar et al., 2002)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_particles.fit.report import Report
from lightning_particles.population.keys import derive, uniform_rows
from lightning_particles.population.world import as_rows, widest_float

# Distances come out within about 1 / sqrt(2 * WIDTH). It is prime, so that a matrix's column spreads over all buckets.
WIDTH = 251
# The columns that one draw of signs covers, and the numbers widened at a time. They bound the temporaries.
_COLUMNS = WIDTH * 1024
_TILE_ON_CPU, _TILE_ELSEWHERE = 1 << 18, 1 << 23


@dataclass(frozen=True)
class Sketch:
    """Where a species' particles are, equal on every rank.

    Attributes:
        points: `[all particles, at most WIDTH]`. With that few weights, they are the weights. A dead particle is NaN.
        names: The parameters that it covers. Sketches compare only if these are equal.
        size: How many weights those hold.
    """

    points: Tensor
    names: tuple[str, ...]
    size: int

    @property
    def centre(self) -> Tensor:
        return self.points.nanmean(0)

    @property
    def diversity(self) -> float:
        return self.length(self.points - self.centre)

    def length(self, vectors: Tensor) -> float:
        """The root mean square of the weights behind these rows, without the dead ones. NaN if none is left."""
        return math.sqrt(float(vectors.square().sum(-1).nanmean()) / self.size)


@torch.no_grad()
def sketch(species: Report) -> Sketch | None:
    """This is collective. None if the species has no operational parameter."""
    tables = {block.name: as_rows(block.position) for block in species.blocks() if not block.searched}
    size = sum(table.shape[1] for table in tables.values())
    if not size:
        return None
    if size <= WIDTH:
        local = torch.cat([table.cpu().double() for table in tables.values()], dim=1)
    else:
        local = torch.stack([project(table, derive("sketch", name)) for name, table in tables.items()]).sum(0)
    points = species.world.gather_rows(local, species.shard)
    points[species.fitness.isnan() | ~points.isfinite().all(1)] = torch.nan
    return Sketch(points, tuple(tables), size)


def project(table: Tensor, key: int) -> Tensor:
    """Give each column a random sign, and add it to one of WIDTH buckets. The signs are drawn anew, never stored."""
    device, wide = table.device, widest_float(table.device)
    result = torch.zeros(len(table), WIDTH, dtype=wide, device=device)
    if not len(table):
        return result
    for left in range(0, table.shape[1], _COLUMNS):
        columns = table[:, left : left + _COLUMNS]
        width = columns.shape[1]
        signs = (uniform_rows(derive(key, left), range(1), 1, (width,), device) < 0.5).to(wide).mul_(2).sub_(1)
        height = max(1, (_TILE_ON_CPU if table.is_cpu else _TILE_ELSEWHERE) // width)
        for target, rows in zip(result.split(height), columns.split(height), strict=True):
            target += pad(rows * signs, (0, -width % WIDTH)).view(len(rows), -1, WIDTH).sum(1)
    # Otherwise all short parameters would crowd into the first buckets.
    return result.roll(key % WIDTH, dims=1)
