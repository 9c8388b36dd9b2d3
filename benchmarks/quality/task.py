"""What a task of the benchmark is made of."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

PARTICLES = 8


@dataclass(frozen=True)
class Options:
    """`split` names the data that is reported on. Neither choice is trained on, or used as fitness."""

    fashion: Path
    split: str = "test"
    quick: bool = False
    seeds: int | None = None

    def steps(self, full: int) -> int:
        return min(full, 20) if self.quick else full

    def seed_range(self, default: int) -> range:
        """The splits share no seed, since a test function has no other data to hold out."""
        first = 0 if self.split == "test" else 1000
        return range(first, first + (self.seeds or (1 if self.quick else default)))


@dataclass(frozen=True)
class Outcome:
    score: float
    seconds: float


@dataclass(frozen=True)
class Summary:
    """One method's outcomes over the seeds."""

    outcomes: list[Outcome]

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.outcomes]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def median(self) -> float:
        return statistics.median(self.scores)

    @property
    def spread(self) -> float:
        """The sample standard deviation, and 0 for one seed."""
        return statistics.stdev(self.scores) if len(self.outcomes) > 1 else 0.0

    @property
    def seconds(self) -> float:
        return statistics.median(each.seconds for each in self.outcomes)


@dataclass(frozen=True)
class Target:
    claim: str
    measured: str
    met: bool


Method = Callable[[Options, int], Outcome]
Results = Mapping[str, Summary]


@dataclass(frozen=True)
class Task:
    """Methods are called with the options and a seed, and must be picklable.

    Attributes:
        by_median: Whether the scores span orders of magnitude, so that the median says more than the mean.
        alone: Whether it starts processes of its own, and so must not run beside other tasks.
    """

    name: str
    setting: str
    measure: str
    methods: Mapping[str, Method]
    targets: Callable[[Results], list[Target]]
    seeds: int = 5
    by_median: bool = False
    needs_fashion: bool = False
    alone: bool = False


def lead(results: Results, method: str, control: str, least: float) -> Target:
    gain = results[method].mean - results[control].mean
    claim = f"at least {least:+g} over {control}" if least else f"at least as good as {control}"
    return Target(claim, f"{gain:+.2f}", gain >= least)
