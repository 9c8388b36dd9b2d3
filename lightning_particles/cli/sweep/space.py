"""The values that a sweep may give each key."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optuna import Trial

from lightning_particles.cli import limits
from lightning_particles.cli.errors import UsageError

# Optuna subtracts the ends of a range, and stores whole numbers as floats.
_LARGEST_END, _LARGEST_WHOLE_END = 1e300, 2**53


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    @cached_property
    def labels(self) -> list[Any]:
        """What Optuna stores. A column of TensorBoard's table has one type, so a mixed list is all text."""
        kinds = {float if type(value) is int else type(value) for value in self.values}
        if kinds in ({float}, {bool}):
            return self.values
        texts = [json.dumps(each, ensure_ascii=False) for each in self.values]
        bare = [str(each) if isinstance(each, str) else text for each, text in zip(self.values, texts, strict=True)]
        return bare if len(set(bare)) == len(bare) else texts  # "1" and 1 differ

    @property
    def examples(self) -> list[Any]:
        return self.values

    def suggest(self, trial: Trial, key: str) -> Any:
        return trial.suggest_categorical(key, self.labels)

    def value(self, label: Any) -> Any:
        return self.values[self.labels.index(label)]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def as_whole(self, key: str) -> "Range":
        if max(-self.low, self.high) > _LARGEST_WHOLE_END:
            raise UsageError(f"sweep.space[{key!r}] is too wide; a range of whole numbers must end within 2**53 of 0.")
        return Range(self.low, self.high, self.log, whole=True)

    @property
    def examples(self) -> list[Any]:
        return [self.low, self.high]

    def suggest(self, trial: Trial, key: str) -> Any:
        if self.whole:
            return trial.suggest_int(key, int(self.low), int(self.high), log=self.log)
        return trial.suggest_float(key, self.low, self.high, log=self.log)

    def value(self, label: Any) -> Any:
        return label


class Grid:
    """Every combination of the axes' labels, one at a time."""

    def __init__(self, axes: Mapping[str, Choices | Range]) -> None:
        self._columns = {}
        for key, axis in axes.items():
            if not isinstance(axis, Choices):
                raise UsageError(f"sweep.sampler=grid needs a list for {key!r}; list its values, or use random or tpe.")
            self._columns[key] = axis.labels
        self.size = math.prod(map(len, self._columns.values()))
        if self.size > limits.TRIALS:
            raise UsageError(
                f"The grid of sweep.space has more than {limits.TRIALS:,} points; "
                "list fewer values, or use sweep.sampler=random or tpe."
            )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self._columns, row, strict=True)) for row in itertools.product(*self._columns.values()))


def read_space(space: Mapping[Any, Any]) -> dict[str, Choices | Range]:
    if not space:
        raise UsageError("sweep.space is empty; add a key to search, as in 'model.particles: [4, 8]'.")
    if sum(len(each) if isinstance(each, list) else 2 for each in space.values()) > limits.CHOICES:
        raise UsageError(f"sweep.space lists more than {limits.CHOICES:,} values; use {{low: ..., high: ...}}.")
    return {str(key): _read_axis(str(key), written) for key, written in space.items()}


def _read_axis(key: str, written: Any) -> Choices | Range:
    name = f"sweep.space[{key!r}]"
    if isinstance(written, Mapping) and "class_path" in written:
        return _read_class(key, written)
    if isinstance(written, list) and written:
        choices = Choices(written)
        if len(set(choices.labels)) < len(written):
            raise UsageError(f"{name} lists a value twice; give each once.")
        return choices
    if not isinstance(written, Mapping) or written.keys() - {"log"} != {"low", "high"}:
        raise UsageError(f"{name} must be a list of values, or {{low: ..., high: ..., log: false}}; got {written!r}.")
    low, high, log = written["low"], written["high"], written.get("log", False)
    if not all(type(end) in (int, float) and abs(end) <= _LARGEST_END for end in (low, high)) or not low < high:
        raise UsageError(f"{name} needs two numbers within 1e300 of 0, with low below high; got {low!r} and {high!r}.")
    if not isinstance(log, bool):
        raise UsageError(f"{name} has log={log!r}; use true or false.")
    if log and low <= 0:
        raise UsageError(f"{name} has log: true, which needs low above 0; got {low!r}.")
    return Range(low, high, log)


def _read_class(key: str, written: Mapping[str, Any]) -> Choices | Range:
    """A range as `model.search` may have it."""
    kind, arguments = str(written["class_path"]).rpartition(".")[2], written.get("init_args")
    if kind not in ("Uniform", "LogUniform", "IntUniform", "Choice") or not isinstance(arguments, Mapping):
        raise UsageError(f"sweep.space[{key!r}] must be Uniform, LogUniform, IntUniform or Choice, with init_args.")
    if kind == "Choice":
        return _read_axis(key, arguments.get("values"))
    axis = _read_axis(key, {"log": kind == "LogUniform", **arguments})
    assert isinstance(axis, Range)
    return axis.as_whole(key) if kind == "IntUniform" else axis
