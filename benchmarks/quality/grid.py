"""Tunes a rate and a decay on a grid, one after the other."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lightning_particles import LogUniform

# The grid's lines lie a quarter of a decade apart, and are counted from the top of each range.
PER_DECADE = 4
RATES, FIRST_DECAY, DECAYS = (0, 2, 4, 6, 8), 4, (0, 2, 4, 8)
Point = tuple[int, int]


def tried(cost_of: Callable[[float, float], float], rates: LogUniform, decays: LogUniform) -> list[list[float]]:
    """Each `[rate, decay, cost]` that was tried, the best first.

    Five rates at a tenth of the largest decay come first, and then four decays at the best of them. From there it moves
    while a neighbour is better: a quarter of a decade in the rate, or half a decade in the decay. So the winner lies on
    the edge of what was tried only at the end of a range.
    """
    costs: dict[Point, float] = {}

    def values(point: Point) -> tuple[float, float]:
        rate, decay = (
            float(f"{each.high / 10 ** (at / PER_DECADE):.3g}") for each, at in zip(ranges, point, strict=True)
        )
        return rate, decay

    def best_with(points: Iterable[Point]) -> Point:
        for point in points:
            inside = all(each.low <= value <= each.high for each, value in zip(ranges, values(point), strict=True))
            if inside and point not in costs:
                costs[point] = cost_of(*values(point))
        return min(costs, key=costs.__getitem__)

    ranges = rates, decays
    rate, _ = best_with((each, FIRST_DECAY) for each in RATES)
    best, before = best_with((rate, each) for each in DECAYS), None
    while best != before:
        before = rate, decay = best
        if (best := best_with([(rate - 1, decay), (rate + 1, decay)])) == before:
            best = best_with([(rate, decay - 2), (rate, decay + 2)])
    return [[*values(point), costs[point]] for point in sorted(costs, key=costs.__getitem__)]
