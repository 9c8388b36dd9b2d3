"""The values that a sweep may give each key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optuna import Trial

from lightning_particles.cli.errors import UsageError


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    @property
    def labels(self) -> list[Any]:
        """What Optuna stores. A column of TensorBoard's table has one type, so a mixed list is all text."""
        kinds = {float if type(value) is int else type(value) for value in self.values}
        if kinds in ({float}, {bool}):
            return self.values
        return [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in self.values]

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

    @property
    def examples(self) -> list[Any]:
        return [self.low, self.high]

    def suggest(self, trial: Trial, key: str) -> Any:
        if self.whole:
            return trial.suggest_int(key, int(self.low), int(self.high), log=self.log)
        return trial.suggest_float(key, self.low, self.high, log=self.log)

    def value(self, label: Any) -> Any:
        return label


def read_axis(key: str, written: Any) -> Choices | Range:
    name = f"sweep.space[{key!r}]"
    if isinstance(written, list) and written:
        choices = Choices(written)
        if len(set(choices.labels)) < len(written):
            raise UsageError(f"{name} lists a value twice; give each once.")
        return choices
    if not isinstance(written, Mapping) or written.keys() - {"log"} != {"low", "high"}:
        raise UsageError(f"{name} must be a list of values, or {{low: ..., high: ..., log: false}}; got {written!r}.")
    low, high, log = written["low"], written["high"], written.get("log", False)
    if not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)) or not low < high:
        raise UsageError(f"{name} needs two finite numbers with low below high; got {low!r} and {high!r}.")
    if not isinstance(log, bool):
        raise UsageError(f"{name} has log={log!r}; use true or false.")
    if log and low <= 0:
        raise UsageError(f"{name} has log: true, which needs low above 0; got {low!r}.")
    return Range(low, high, log)
