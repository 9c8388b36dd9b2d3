"""The ranges that a search draws from."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import EnumType
from functools import cached_property
from typing import Any

import numpy as np

from lightning_particles.search import labels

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
        for name in ("low", "high"):
            if type(end := getattr(self, name)) is not int:
                object.__setattr__(self, name, int(end) if isinstance(end, numbers.Integral) else float(end))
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
    """One of some values, which reach the model as they are given.

    Args:
        values: Numbers, strings, booleans, `None`, classes, functions, enum members, or lists and tuples of those.
            An enum stands for all its members.

    >>> Choice(["relu", None, [8, 8]]).at(0.9)
    [8, 8]
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.values, str | bytes) or not isinstance(self.values, Sequence | np.ndarray | EnumType):
            raise TypeError(f"Choice needs a list of values, as in Choice([64, 128]); got {self.values!r}.")
        if not 0 < len(self.values) <= _MOST_CHOICES:
            raise ValueError(f"Choice needs from 1 to {_MOST_CHOICES:,} values; for a wide range, use IntUniform.")
        object.__setattr__(self, "values", tuple(map(_checked, self.values)))
        for text, value in self._objects.items():
            labels.remember(text, value)

    @cached_property
    def _objects(self) -> dict[str, Any]:
        """The classes, functions and enum members among the values, by label."""
        found: dict[str, Any] = {}
        for value in filter(labels.has_label, _leaves(self.values)):
            number = 1
            while found.setdefault(labels.label(value, number), value) is not value:
                number += 1
        return found

    @cached_property
    def plain(self) -> tuple[Any, ...]:
        """The values, with labels in the place of objects. The package works with these."""
        return self._as_plain(self.values)

    def at(self, position: float) -> Any:
        return self.plain[min(len(self.values) - 1, int(position * len(self.values)))]

    @property
    def size(self) -> float:
        return len(distinct(self.plain))

    def holds(self, value: Any) -> bool:
        return bool(self.matching(value))

    def matching(self, value: Any) -> list[Any]:
        """The plain values that equal this one. Older checkpoints hold a list as a tuple."""
        wanted = self._as_plain(value)
        equal = [each for each in self.plain if _as_tuples(each) == _as_tuples(wanted)]
        return sorted(equal, key=lambda each: repr(each) != repr(wanted))

    def given(self, value: Any) -> Any:
        """One of the `plain` values as the user gave it."""
        return map_leaves(lambda leaf: self._objects.get(leaf, leaf) if isinstance(leaf, str) else leaf, value)

    def samples(self) -> list[Any]:
        return distinct([*super().samples(), *self.plain[:4]])

    def _as_plain(self, value: Any) -> Any:
        names = {id(each): text for text, each in self._objects.items()}
        return map_leaves(lambda leaf: names.get(id(leaf), leaf), value)


def as_given(search: Mapping[str, Any], values: Mapping[str, Any], model: Any = None) -> dict[str, Any]:
    """With the classes, functions and enum members that the labels among these values stand for.

    A search that came from a checkpoint has only labels. Those stay unless they can be found again for the `model`.
    """
    found = dict(values)
    for name, value in values.items():
        if isinstance(choice := search.get(name, search.get(name.removeprefix("search/"))), Choice):
            found[name] = choice.given(value)
            with suppress(ValueError):
                found[name] = as_object(found[name], model)
    return found


def as_object(value: Any, model: Any) -> Any:
    """A copy of a value, in which no label is left."""
    return map_leaves(lambda leaf: labels.found_again(leaf, model) if labels.is_label(leaf) else leaf, value)


def has_labels(value: Any) -> bool:
    return any(map(labels.is_label, _leaves([value])))


def has_objects(value: Any) -> bool:
    return any(map(labels.has_label, _leaves([value])))


def shown(values: Mapping[str, Any]) -> str:
    """For a message, as in `hidden=32, activation=ReLU`."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return (
            f"{value:.4g}" if type(value) is float else labels.short(value) if labels.is_label(value) else repr(value)
        )

    return ", ".join(f"{name}={text(value)}" for name, value in values.items())


def all_numbers(distribution: Distribution) -> bool:
    return not isinstance(distribution, Choice) or all(map(is_number, distribution.plain))


def as_number(distribution: Distribution, value: Any) -> float:
    """For a logger. Unless all the values of a `Choice` are numbers, each is logged as its place in the list."""
    if isinstance(distribution, Choice) and not all_numbers(distribution):
        return float(list(map(repr, distribution.plain)).index(repr(distribution.matching(value)[0])))
    return float(value)


def distinct(values: Sequence[Any]) -> list[Any]:
    """In order. To `==`, True and 1 would be one value."""
    return list({repr(value): value for value in values}.values())


def map_leaves(function: Any, value: Any) -> Any:
    """New lists and tuples, with the function's results in the place of all else."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, each) for each in value)
    return function(value)


def _leaves(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        yield from _leaves(value) if type(value) in (list, tuple) else [value]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _checked(value: Any) -> Any:
    """With Python's own numbers, strings, lists and tuples, since a checkpoint could not hold a subclass."""
    if labels.has_label(value):
        return value
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, Sequence | np.ndarray):
        return (tuple if isinstance(value, tuple | np.ndarray | range) else list)(map(_checked, value))
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (bool, int, type(None)) or (type(value) is float and math.isfinite(value)):
        return value
    raise TypeError(
        f"Choice takes finite numbers, strings, booleans, None, classes, functions, enum members and lists; got "
        f"{value!r}. For an object, search its class, or a function that makes it."
    )


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
