"""The ranges that a search draws from."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_CHOICES = 100_000


# No dataclass itself: LightningCLI takes a dataclass in a type hint to stand for itself alone.
class Distribution(ABC):
    """The values of a searched name, onto which a position from 0 to 1 is mapped."""

    @abstractmethod
    def at(self, position: float) -> Any: ...

    @property
    def size(self) -> float:
        """How many values it has."""
        return math.inf

    def position_of(self, value: float) -> float | None:
        """The inverse of `at`, for a continuous range. A value outside it gets the nearer end."""
        return None

    def holds(self, value: Any) -> bool:
        return is_number(value) and self.at(0) <= value <= self.at(1)

    def samples(self) -> list[Any]:
        """A few distinct values, of which the first two are well apart."""
        return distinct([self.at(position) for position in (0.25, 0.75, 0.0, 1.0)])


@dataclass(frozen=True)
class _Range(Distribution):
    low: float
    high: float

    def __post_init__(self) -> None:
        if not all(is_number(end) and math.isfinite(end) for end in (self.low, self.high)):
            raise TypeError(f"low and high must be finite numbers, got {self.low!r} and {self.high!r}.")
        if not self.low < self.high:
            raise ValueError(f"low must be below high, got low={self.low} and high={self.high}.")


@dataclass(frozen=True)
class Uniform(_Range):
    """
    >>> Uniform(0.0, 0.2).at(0.5)
    0.1
    """

    def at(self, position: float) -> float:
        return min(float(self.high), self.low + (self.high - self.low) * position)

    def position_of(self, value: float) -> float:
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))


@dataclass(frozen=True)
class LogUniform(_Range):
    """
    >>> round(LogUniform(1e-4, 1e-2).at(0.5), 9)
    0.001
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise ValueError(f"LogUniform needs low above 0, got {self.low}; use Uniform for a range that includes 0.")

    def at(self, position: float) -> float:
        return min(float(self.high), self.low * (self.high / self.low) ** position)

    def position_of(self, value: float) -> float:
        return min(1.0, math.log(max(value, self.low) / self.low) / math.log(self.high / self.low))


@dataclass(frozen=True)
class IntUniform(Distribution):
    """A whole number, with both ends included. With `log`, each doubling is as likely as the next.

    >>> [IntUniform(1, 3).at(position) for position in (0.0, 0.5, 1.0)], IntUniform(8, 127, log=True).at(0.51)
    ([1, 2, 3], 32)
    """

    low: int
    high: int
    log: bool = False

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            end = getattr(self, name)
            if isinstance(end, bool) or not isinstance(end, numbers.Integral):
                raise TypeError(f"IntUniform needs a whole number for {name}, got {end!r}; use Uniform for fractions.")
            object.__setattr__(self, name, int(end))
        if not isinstance(self.log, bool):
            raise TypeError(f"log must be True or False, got {self.log!r}; for a step size, use Choice(range(...)).")
        if not self.low < self.high:
            raise ValueError(f"low must be below high, got low={self.low} and high={self.high}.")
        if self.log and self.low < 1:
            raise ValueError(f"IntUniform with log=True needs low of at least 1, got {self.low}.")

    def at(self, position: float) -> int:
        low, stop = self.low, self.high + 1
        return min(self.high, math.floor(low * (stop / low) ** position if self.log else low + (stop - low) * position))

    @property
    def size(self) -> float:
        return self.high - self.low + 1


@dataclass(frozen=True)
class Choice(Distribution):
    """One of some numbers, strings, booleans, `None` or tuples of those.

    >>> Choice(["relu", None, [8, 8]]).at(0.9)
    (8, 8)
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.values, str | bytes) or not isinstance(self.values, Sequence | np.ndarray):
            raise TypeError(f"Choice needs a list of values, as in Choice([64, 128]); got {self.values!r}.")
        if not 0 < len(self.values) <= _MOST_CHOICES:
            raise ValueError(f"Choice needs from 1 to {_MOST_CHOICES:,} values; for a wide range, use IntUniform.")
        object.__setattr__(self, "values", _plain(self.values))

    def at(self, position: float) -> Any:
        return self.values[min(len(self.values) - 1, int(position * len(self.values)))]

    @property
    def size(self) -> float:
        return len(distinct(self.values))

    def holds(self, value: Any) -> bool:
        return value in self.values

    def samples(self) -> list[Any]:
        return distinct([*super().samples(), *self.values[:4]])


def all_numbers(distribution: Distribution) -> bool:
    return not isinstance(distribution, Choice) or all(map(is_number, distribution.values))


def as_number(distribution: Distribution, value: Any) -> float:
    """For a logger. Unless all the values of a `Choice` are numbers, each is logged as its place in the list."""
    if isinstance(distribution, Choice) and not all_numbers(distribution):
        return float(list(map(repr, distribution.values)).index(repr(value)))
    return float(value)


def distinct(values: Sequence[Any]) -> list[Any]:
    """In order. To `==`, True and 1 would be one value."""
    return list({repr(value): value for value in values}.values())


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return "".join(value)  # no subclass, which a checkpoint could not hold
    if isinstance(value, Sequence | np.ndarray):
        return tuple(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (bool, int, type(None)) or (type(value) is float and math.isfinite(value)):
        return value
    raise TypeError(
        f"Choice takes finite numbers, strings, booleans, None and tuples, which a checkpoint can hold; got {value!r}. "
        "Search its name, and look that up in a function that you pass as model."
    )


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
