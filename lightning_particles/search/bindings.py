"""What a searched name does in a model, found by building the model with several values and comparing."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_particles.search.curves import Curve, curve_through
from lightning_particles.search.distributions import is_number
from lightning_particles.search.schedules import Unscaled
from lightning_particles.search.snapshots import ATTRIBUTE, BUFFER, GROUP, SCHEDULER, Described, Key
from lightning_particles.search.values import RATES, Setting

_NUMBER = re.compile(r"[\d.]+(e[-+]?\d+)?")
# Two builds fit any curve, and a third might by chance.
BUILDS_FOR_A_CURVE = 4


@dataclass(frozen=True)
class Binding:
    """Where a searched name acts in a model and its optimizers.

    Attributes:
        paths: The attributes that hold the value.
        settings: The settings of the optimizer that hold it or, for a rate, are proportional to it.
        derived: The attributes and settings that are computed from it.
        buffers: The buffers that are.
        unscaled: For a rate, the parts of its schedule that do not scale with it.
        sets_architecture: Whether another value takes a new model. If not, setting all the above is enough.
        base: The value with which the particles' optimizers are built.
        reference: The value that it had in the builds from which the curves of other names come.
        is_read: For a setting, whether training finds its own value in the attributes, and not the base.
        unread: The paths that keep the base in training, since a vectorized step could not put a tensor there.
        floor: The lowest position. It is above 0 if the model is another one for the value 0.
        built: Whether the constructor sets the paths.
        touched: All the entries of a snapshot that change with the value.
        unexplained: Those of them that none of the above accounts for.
    """

    paths: tuple[str, ...] = ()
    settings: tuple[Setting, ...] = ()
    derived: dict[str | Setting, Curve] = field(default_factory=dict)
    buffers: dict[str, Curve] = field(default_factory=dict)
    unscaled: Unscaled = field(default_factory=Unscaled)
    sets_architecture: bool = False
    base: Any = None
    reference: Any = None
    is_read: bool = False
    unread: tuple[str, ...] = ()
    floor: float = 0.0
    built: bool = False
    touched: frozenset[Key] = field(default=frozenset(), repr=False)
    unexplained: frozenset[Key] = field(default=frozenset(), repr=False)

    @property
    def rate(self) -> Setting | None:
        return next((setting for setting in self.settings if setting.key == "lr"), None)

    @property
    def attributes(self) -> tuple[str, ...]:
        return (*self.paths, *(each for each in self.derived if isinstance(each, str)))

    def ways(self) -> Iterator["Binding"]:
        """How the value might be applied, the usual way first. Only a run tells which one suits the model.

        Code that sets the rate from the attribute, as a warm-up does, must find the base there, or the value would
        apply twice. Code that uses it for anything else must find the value.
        """
        yield self
        if self.unread:
            yield replace(self, unread=())
        if self.settings:
            others = tuple(replace(each, reaches_new_groups=not each.reaches_new_groups) for each in self.settings)
            yield from (replace(self, is_read=True), replace(self, settings=others))
            yield replace(self, settings=others, is_read=True)


def binding_of(builds: Sequence[Mapping[Key, Any]], values: Sequence[Any], changed: set[Key]) -> Binding:
    """From the snapshots of builds with these `values`, which differ in the entries that are `changed`."""
    first = builds[0]
    found = {key: [each[key] for each in builds] for key in changed if all(key in each for each in builds)}
    holding = {key for key, own in found.items() if all(map(_is, own, values))}
    paths = {key for key in holding if key[0] == ATTRIBUTE}
    places = {key[1:3] for key in first if key[0] == GROUP}
    # Before a scheduler, a group's rate is its `initial_lr`.
    starts = {key for key in found if key[0] == GROUP and key[3] == _start_of(first, key)}
    reached: dict[str, set[tuple[int, int]]] = {}
    if starts and all(_scales(found[key], values) for key in starts):
        reached["lr"] = {key[1:3] for key in starts}
        # `schedules.py` checks these.
        explained = {key for key in found if key[0] == SCHEDULER or (key[0] == GROUP and key[3] in RATES)}
    else:
        explained = {key for key in holding if key[0] == GROUP and key[3] not in RATES}
        for key in explained:
            reached.setdefault(key[3], set()).add(key[1:3])
    explained |= paths
    if reached:
        # An object that only makes the optimizer, such as a function, has done its work by now.
        explained |= {key for key in changed if key[0] == ATTRIBUTE and isinstance(first.get(key), Described)}
    if type(values[0]) is float:
        explained |= {key for key, own in found.items() if _are_labels(own)}
    curves = {}
    if len(builds) >= BUILDS_FOR_A_CURVE and all(map(is_number, values)):
        computed = (key for key in found.keys() - explained if may_be_derived(first, key))
        curves = {key: curve for key in sorted(computed) if (curve := curve_through(values, found[key]))}
    settings = (
        Setting(key, frozenset(groups), frozenset(places - groups), reaches_new_groups=groups == places)
        for key, groups in sorted(reached.items())
    )
    unexplained = frozenset(changed - explained - curves.keys())
    return Binding(
        paths=tuple(sorted(key[1] for key in paths)),
        settings=tuple(settings),
        derived=_by_target(curves),
        buffers={key[1]: curve for key, curve in curves.items() if key[0] == BUFFER},
        sets_architecture=bool(unexplained),
        reference=values[0],
        touched=frozenset(changed),
        unexplained=unexplained,
    )


def may_be_derived(build: Mapping[Key, Any], key: Key) -> bool:
    """Whether the package could give each particle its own value of this entry."""
    if key[0] == BUFFER:
        return key in build
    return isinstance(build.get(key), float) and (key[0] == ATTRIBUTE or (key[0] == GROUP and key[3] not in RATES))


def _by_target(curves: Mapping[Key, Curve]) -> dict[str | Setting, Curve]:
    found: dict[str | Setting, Curve] = {key[1]: curve for key, curve in curves.items() if key[0] == ATTRIBUTE}
    groups: dict[tuple[str, Curve], set[tuple[int, int]]] = {}
    for key, curve in curves.items():
        if key[0] == GROUP:
            groups.setdefault((key[3], curve), set()).add(key[1:3])
    return found | {Setting(key, frozenset(places)): curve for (key, curve), places in groups.items()}


def _scales(numbers: Sequence[Any], values: Sequence[Any]) -> bool:
    if not all(map(is_number, (*numbers, *values))):
        return False
    pairs = zip(numbers, values, strict=True)
    return all(math.isclose(numbers[0] * value, number * values[0], rel_tol=1e-6) for number, value in pairs)


def _start_of(snapshot: Mapping[Key, Any], key: Key) -> str:
    return "initial_lr" if (*key[:3], "initial_lr") in snapshot else "lr"


def _are_labels(found: Sequence[Any]) -> bool:
    """Texts that differ only in a number, as the name of a run does."""
    return all(isinstance(each, str) for each in found) and len({_NUMBER.sub("", each) for each in found}) == 1


def _is(found: Any, value: Any) -> bool:
    return (type(found) in (bool, int, float, str, type(None)) or isinstance(found, float)) and found == value
