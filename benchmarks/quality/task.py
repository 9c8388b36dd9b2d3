"""What a task of the benchmark is made of."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Options:
    """`split` names the data that is reported on. Neither choice is trained on, or used as fitness."""

    fashion: Path
    cache: Path
    split: str = "test"
    quick: bool = False
    seeds: int | None = None

    def steps(self, full: int) -> int:
        return min(full, 20) if self.quick else full

    def trials(self, full: int) -> int:
        return min(full, 2) if self.quick else full

    def seed_range(self, default: int, both_splits: bool = False) -> range:
        """Unless one fit serves both, the splits share no seed, since a test function has no other data to hold out."""
        first = 0 if both_splits or self.split == "test" else 1000
        return range(first, first + (self.seeds or (1 if self.quick else default)))


@dataclass(frozen=True)
class Outcome:
    """One method on one seed.

    Attributes:
        cpu_seconds: On one thread, this is what the wall time would be on an idle machine.
        progress: For a method that can stop early, the CPU seconds and the score at each point where it could.
        splits: The score on each split, where one fit serves both.
        schedule: For a search, its `best_schedule`.
        note: What to print under the table. It is the same for every seed.
    """

    score: float
    seconds: float
    cpu_seconds: float
    progress: Sequence[Sequence[float]] = ()
    splits: Mapping[str, float] = field(default_factory=dict)
    schedule: Sequence[Sequence[Any]] = ()
    note: str = ""


@dataclass
class Clock:
    """Adds up the time spent in its blocks, so that scoring on held-out data is never counted."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - wall
            self.cpu_seconds += time.process_time() - cpu

    def outcome(self, score: float, progress: Sequence[Sequence[float]] = ()) -> Outcome:
        return Outcome(score, self.seconds, self.cpu_seconds, progress)


@dataclass(frozen=True)
class Summary:
    """One row's outcomes over the seeds."""

    outcomes: list[Outcome] = field(default_factory=list)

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

    @property
    def cpu_seconds(self) -> float:
        return statistics.median(each.cpu_seconds for each in self.outcomes)


Rows = Mapping[str, Outcome]
Method = Callable[[Options, int], Outcome | Rows]
Results = Mapping[str, Summary]


@dataclass(frozen=True)
class Task:
    """Methods are called with the options and a seed, and must be picklable. One may fill several rows of the table.

    Attributes:
        by_median: Whether the scores span orders of magnitude, so that the median says more than the mean.
        alone: Whether it starts processes of its own, and so must not run beside other tasks.
        both_splits: Whether its outcomes have `splits`.
        tunings: Steps that all seeds and splits share. Each keeps its own result in the cache.
        needs: For a method that builds on a tuning or on another method, the name of that.
    """

    name: str
    setting: str
    measure: str
    methods: Mapping[str, Method]
    seeds: int = 5
    by_median: bool = False
    needs_fashion: bool = False
    alone: bool = False
    both_splits: bool = False
    tunings: Mapping[str, Callable[[Options], object]] = field(default_factory=dict)
    needs: Mapping[str, str] = field(default_factory=dict)
