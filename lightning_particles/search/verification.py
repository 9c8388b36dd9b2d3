"""Holds searched values to one rule: a particle trains as a plain model that is built with its values would."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime.collector import collected
from lightning_particles.search import refusals
from lightning_particles.search.bindings import Binding
from lightning_particles.search.distributions import Choice, Distribution, distinct
from lightning_particles.search.factory import set_values
from lightning_particles.search.rehearsal import (
    AT_THE_START,
    ERROR,
    FIRST_EPOCH,
    SETTINGS,
    SHARED,
    UPDATE,
    Observation,
    Rehearsal,
)
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.surroundings import Surroundings
from lightning_particles.search.values import SearchedValues

# The relative difference that rounding explains. An update is the small difference of two large numbers.
_ROUNDING = {UPDATE: 1e-2, SETTINGS: 1e-6}
_USUAL_ROUNDING = 1e-5
# If two runs of one model are further apart than this, nothing can be told from comparing runs.
_MOST_NOISE = 1e-2
Record = list[Observation]
Values = dict[str, Any]


class _Unusable(type):
    """Its instances take the place of a value, and raise even if they are only compared."""

    def _refuse(cls, *_: Any) -> Any:
        raise TypeError("the value is used")

    __eq__ = __ne__ = __bool__ = __call__ = _refuse
    __hash__ = type.__hash__


_UNUSABLE = _Unusable("Unusable", (), {"__module__": __name__})


@dataclass
class Verdict:
    """What the rehearsals of one architecture showed.

    Attributes:
        bindings: Of the names that may evolve, each in the way that agreed with a built model.
        reasons: For each of the others, why it may not.
        built: The record of the model that was built with values of all of them.
        doubt: Why agreement proves little, if the model raised or is not reproducible.
    """

    bindings: dict[str, Binding] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    built: Record = field(default_factory=list)
    doubt: str = ""

    @property
    def early_error(self) -> str | None:
        """What the built model raised before its second epoch."""
        early = (each for each in self.built if each.place in (AT_THE_START, FIRST_EPOCH))
        return next((each.value for each in early if each.kind == ERROR), None)


class Verification:
    """For one architecture.

    Args:
        make: Builds a model that shares no tensor with another.
        values: Those of the architecture, with which every name is built that is not being tried.
    """

    def __init__(
        self,
        surroundings: Surroundings,
        make: Callable[[Mapping[str, Any]], Any],
        search: Mapping[str, Distribution],
        values: Mapping[str, Any],
    ) -> None:
        self._surroundings, self._make, self._search, self._values = surroundings, make, search, dict(values)
        self._noise: dict[str, float] | None = None
        self._records: dict[str, Record] = {}
        self._sets_settings = False

    def verdict(self, bindings: Mapping[str, Binding]) -> Verdict:
        """Usually one pair of runs clears all these names at once."""
        verdict = Verdict(built=self._built(bindings, self._tried(bindings)[0]))
        if not bindings or self._difference(bindings) is None:
            verdict.bindings = dict(bindings)
        else:
            for name in sorted(bindings, key=lambda name: not bindings[name].settings):
                self._admit(name, bindings[name], verdict)
        if errors := [each.value for each in verdict.built if each.kind == ERROR]:
            verdict.doubt = f"in a trial, {errors[0]}"
        elif max((self._noise or {}).values(), default=0) > _MOST_NOISE:
            verdict.doubt = "two trials with the same seed differ"
        return verdict

    @cached_property
    def _whole(self) -> Record:
        return self._record(self._values, observes_all=True)

    def matters_at_all(self, name: str) -> bool:
        range_ = self._search[name]
        others = range_.samples() if isinstance(range_, Choice) else [range_.at(0.97)]
        others = [each for each in (*others, range_.at(0.03)) if repr(each) != repr(self._values[name])]
        return not others or any(self.matters(name, each) for each in distinct(others))

    def matters(self, name: str, other: Any) -> bool:
        """Whether training is another with this value of the name."""
        return self._trains_otherwise(name, lambda: self._make(self._values | {name: other}))

    def is_read(self, name: str, paths: Iterable[str]) -> bool:
        """Whether anything fails without the value. It may be a threshold that these batches did not reach."""

        def without_it() -> Any:
            set_values(module := self._make(self._values), dict.fromkeys(paths, _UNUSABLE))
            return module

        return self._trains_otherwise(name, without_it)

    @collected()
    def _trains_otherwise(self, name: str, make: Callable[[], Any]) -> bool:
        whole = self._whole
        try:
            found = Rehearsal(self._surroundings, make(), observes_all=True).run()
        except Exception:  # the model or its optimizer cannot be built so
            return True
        different = next((pair for pair in zip_longest(whole, found) if _distance(*pair)), None)
        if different and any(each and each.kind == SHARED for each in different):
            raise refusals.put_into_the_data(name)
        return different is not None

    def _admit(self, name: str, binding: Binding, verdict: Verdict) -> None:
        differences = []
        for way in binding.ways():
            difference = self._difference(verdict.bindings | {name: way})
            if difference is None:
                verdict.bindings[name] = way
                return
            if difference.kind == SHARED:
                raise refusals.put_into_the_data(name)
            differences.append(difference)
        what = differences[0].value if differences[0].kind == ERROR else f"{differences[0].kind} came out otherwise"
        verdict.reasons[name] = f"a model does not follow a change of it (in a trial, {what} {differences[0].place})"

    def _difference(self, bindings: Mapping[str, Binding]) -> Observation | None:
        """The first thing in which a model that gets these names' values from the package differs from a built one."""
        own, foreign = self._tried(bindings)
        found = self._difference_at(bindings, own, foreign)
        # A rate that is set by hand may have a floor, which only one end of the range reaches.
        return found or (self._difference_at(bindings, foreign, own) if self._sets_settings else None)

    def _difference_at(self, bindings: Mapping[str, Binding], own: Values, foreign: Values) -> Observation | None:
        expected = self._built(bindings, own)
        found = self._applied(bindings, own, foreign)
        if _first_difference(expected, found, {}) is None:
            return None
        if self._noise is None:
            self._noise = {}
            again = self._record(self._values | own, _filled(bindings))
            for one, other in zip(expected, again, strict=False):
                self._noise[one.kind] = max(self._noise.get(one.kind, 0.0), _distance(one, other))
        return _first_difference(expected, found, self._noise)

    def _built(self, bindings: Mapping[str, Binding], own: Values) -> Record:
        key = repr(sorted(own.items()))
        if key not in self._records:
            self._records[key] = self._record(self._values | own, _filled(bindings))
        return self._records[key]

    @collected()
    def _record(self, values: Mapping[str, Any], filled: Iterable[str] = (), observes_all: bool = False) -> Record:
        return list(Rehearsal(self._surroundings, self._make(values), None, set(filled), observes_all).run())

    @collected()
    def _applied(self, bindings: Mapping[str, Binding], *tried: Values) -> Record:
        space = SearchSpace({name: self._search[name] for name in bindings}, bindings, {}, {})
        own, foreign = (space.values_for({name: [each[name]] for name in each}) for each in tried)

        def values(optimization: Optimization, is_own: bool) -> SearchedValues:
            space.lift_floors(optimization)
            return space.scheduled(own if is_own else foreign, optimization)

        module = self._make(self._values | {name: each.base for name, each in bindings.items() if each.settings})
        set_values(module, space.at_base())
        rehearsal = Rehearsal(self._surroundings, module, values, _filled(bindings))
        record = list(rehearsal.run())
        self._sets_settings |= rehearsal.sets_settings
        return record

    def _tried(self, bindings: Mapping[str, Binding]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A particle's own values, at the end of each range that is far from the base, and those at the other end."""
        own, foreign = {}, {}
        for name, binding in bindings.items():
            own[name], foreign[name] = ends(self._search[name])
            if binding.settings and binding.base <= math.sqrt(abs(own[name] * foreign[name])):
                own[name], foreign[name] = foreign[name], own[name]
        return own, foreign


def ends(values: Distribution) -> tuple[Any, Any]:
    """A low value and a high one. The very ends of a range are often special, as a dropout probability of 1 is."""
    if isinstance(values, Choice):
        return min(values.plain), max(values.plain)
    return values.at(0.03), values.at(0.97)


def _filled(bindings: Mapping[str, Binding]) -> set[str]:
    return {name for each in bindings.values() for name in each.buffers}


def _first_difference(expected: Record, found: Record, noise: Mapping[str, float]) -> Observation | None:
    for one, other in zip_longest(expected, found):
        kind = (one or other).kind
        if _distance(one, other) > _ROUNDING.get(kind, _USUAL_ROUNDING) + 10 * noise.get(kind, 0.0):
            return other if one is None or (other and other.kind in (ERROR, SHARED)) else one
    return None


def _distance(one: Observation | None, other: Observation | None) -> float:
    """Relative to their size. It is infinite between things that do not compare."""
    if one is None or other is None or one.kind != other.kind:
        return math.inf
    if one.kind == ERROR:  # the rest of the text may hold a value
        return 0.0 if one.value.partition(":")[0] == other.value.partition(":")[0] else math.inf
    if isinstance(one.value, str) or len(one.value) != len(other.value):
        return 0.0 if one.value == other.value else math.inf
    if [math.isfinite(each) for each in one.value] != [math.isfinite(each) for each in other.value]:
        return math.inf
    first, second = ([each for each in own.value if math.isfinite(each)] for own in (one, other))
    return math.dist(first, second) / (max(math.hypot(*first), math.hypot(*second)) or 1.0)
