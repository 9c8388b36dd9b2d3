"""What a searched name does in a model, found by building the model with two values and comparing."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_particles.search.distributions import is_number
from lightning_particles.search.snapshots import ATTRIBUTE, GROUP, OPTIMIZER, SCHEDULER, Described, Key
from lightning_particles.search.values import RATES, Setting

_NUMBER = re.compile(r"[\d.]+(e[-+]?\d+)?")


@dataclass(frozen=True)
class Binding:
    """Where a searched name acts in a model and its optimizers.

    Attributes:
        paths: The attributes that hold the value.
        settings: The settings of the optimizer that hold it or, for a rate, are proportional to it.
        sets_architecture: Whether another value takes a new model. If not, setting the two above is enough.
        base: The value with which the particles' optimizers are built.
        floor: The lowest position. It is above 0 if the model leaves out a layer for the value 0.
        built: Whether the constructor sets the paths.
        touched: All the entries of a snapshot that change with the value.
    """

    paths: tuple[str, ...] = ()
    settings: tuple[Setting, ...] = ()
    sets_architecture: bool = False
    base: Any = None
    floor: float = 0.0
    built: bool = False
    touched: frozenset[Key] = field(default=frozenset(), repr=False)

    @property
    def is_rate(self) -> bool:
        return any(setting.key == "lr" for setting in self.settings)


def binding_of(one: Mapping[Key, Any], other: Mapping[Key, Any], changed: set[Key], values: tuple[Any, Any]) -> Binding:
    """From the snapshots of two builds with these `values`, which differ in the entries that are `changed`."""

    def holds(key: Key) -> bool:
        return key in one and key in other and all(map(_is, (one[key], other[key]), values))

    def scales(key: Key) -> bool:
        numbers = one.get(key), other.get(key), *values
        return all(map(is_number, numbers)) and math.isclose(one[key] * values[1], other[key] * values[0], rel_tol=1e-6)

    optimizing = {key for key in changed if key[0] in (GROUP, OPTIMIZER, SCHEDULER)}
    paths = {key for key in changed if key[0] == ATTRIBUTE and holds(key)}
    # Before a scheduler, a group's rate is its `initial_lr`.
    starts = {key for key in optimizing if key[0] == GROUP and key[3] == _start_of(one, key)}
    settings: dict[str, set[tuple[int, int]]] = {}
    if starts and all(scales(key) and (key[0] == SCHEDULER or key[-1] in RATES) for key in optimizing):
        settings["lr"] = {key[1:3] for key in starts}
    elif all(key[0] == GROUP and key[3] not in RATES and holds(key) for key in optimizing):
        for key in optimizing:
            settings.setdefault(key[3], set()).add(key[1:3])
    explained = set(paths)
    if settings:
        # An object that only makes the optimizer, such as a partial, has done its work by now.
        explained |= optimizing | {key for key in changed if isinstance(one.get(key), Described)}
    if type(values[0]) is float:
        explained |= {key for key in changed if _is_label(one.get(key), other.get(key))}
    return Binding(
        tuple(sorted(key[1] for key in paths)),
        tuple(Setting(key, frozenset(groups)) for key, groups in sorted(settings.items())),
        sets_architecture=bool(changed - explained),
        touched=frozenset(changed),
    )


def _start_of(snapshot: Mapping[Key, Any], key: Key) -> str:
    return "initial_lr" if (*key[:3], "initial_lr") in snapshot else "lr"


def _is_label(one: Any, other: Any) -> bool:
    """Texts that differ only in a number, as the name of a run does."""
    return isinstance(one, str) and isinstance(other, str) and _NUMBER.sub("", one) == _NUMBER.sub("", other)


def _is(found: Any, value: Any) -> bool:
    return type(found) in (bool, int, float, str, type(None)) and found == value
