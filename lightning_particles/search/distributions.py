"""The ranges that a search draws from."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any


# No dataclass itself: LightningCLI takes a dataclass in a type hint to stand for itself alone.
class Distribution(ABC):
    """The values of a searched name, onto which a position from 0 to 1 is mapped."""

    @abstractmethod
    def at(self, position: float) -> float: ...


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


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
