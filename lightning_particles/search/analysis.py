"""Works out, before a fit, which searched names evolve, which set the architecture, and the architectures to try."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from lightning_particles.runtime.collector import collected
from lightning_particles.search import direct, refusals
from lightning_particles.search.architectures import design, spares, with_those_of
from lightning_particles.search.bindings import Binding
from lightning_particles.search.builds import READ_ONCE, Builds, CannotBuild, Snapshot, reads_rate_once
from lightning_particles.search.distributions import Choice, Distribution, all_numbers, is_number
from lightning_particles.search.factory import ModelFactory
from lightning_particles.search.rehearsal import SHARED, timeline
from lightning_particles.search.snapshots import COMMON, GROUP, OPTIMIZER, SCHEDULER, differing
from lightning_particles.search.starts import Start, within
from lightning_particles.search.surroundings import Surroundings
from lightning_particles.search.verification import Verdict, Verification, ends

_OPTIMIZATION = (GROUP, OPTIMIZER, SCHEDULER)


@dataclass(frozen=True)
class ArchitecturePlan:
    """What the analysis found for the particles of one architecture.

    Attributes:
        fixed: Its values of the names that set the architecture.
        values: The values with which to build its model. None if the model as it was passed will do.
        bindings: What each name does in it.
        needs_building: For a model that must stay as it is: the names that do not fully reach it.
        starts: The values with which some of its teams begin.
    """

    fixed: dict[str, Any]
    values: dict[str, Any] | None
    bindings: dict[str, Binding] = field(default_factory=dict)
    needs_building: tuple[str, ...] = ()
    starts: tuple[Start, ...] = ()


class _Again(Exception):
    """A name has turned out to be of another kind, so the architectures are chosen again."""


@dataclass(frozen=True)
class _Trial:
    plan: ArchitecturePlan
    verdict: Verdict
    verification: Verification


class Analysis:
    """Analyses one species' search, with no collective.

    Args:
        evolved: The names that evolved in the fit from which the model has its weights and buffers.

    Attributes:
        reasons: For each real number that cannot evolve, why.
        warnings: What the user should hear.
        dropped: How many architectures could not be built or run.
    """

    def __init__(
        self,
        factory: ModelFactory,
        search: Mapping[str, Distribution],
        surroundings: Surroundings,
        evolved: Collection[str] = (),
    ) -> None:
        self._factory, self._search, self._surroundings = factory, search, surroundings
        self._model = factory.module
        self._builds = Builds(factory, surroundings, evolved)
        self._settings = direct.numeric_settings(surroundings.optimize(factory.light_copy()))
        # These are set in the optimizer itself, since the model has no name for them.
        self._direct: set[str] = set()
        self._fixed: set[str] = set()
        # The names that a build has shown to change the architecture.
        self._confirmed: set[str] = set()
        self._is_given = self._may_be_the_trials_fault = False
        self.reasons: dict[str, str] = {}
        self.warnings: list[str] = []
        self.dropped = 0

    def plan(
        self, teams: int, key: int, count: int | None = None, starts: Sequence[Mapping[str, Any]] = ()
    ) -> list[ArchitecturePlan]:
        """For that many teams, and `count` architectures if that is given."""
        self._resolve_names()
        self._fixed = {name for name, each in self._search.items() if name not in self._direct and not _is_real(each)}
        first = self._starts(starts)
        while True:
            varied = {name: each for name, each in self._search.items() if name in self._fixed}
            designed, homes = with_those_of(first, design(varied, teams, key, count), varied, count or teams)
            try:
                plans = self._settle(map(_new, designed), map(_new, spares(varied, key, designed)), len(designed))
            except _Again:
                continue
            own = {repr(each.fixed): [] for each in plans}  # type: ignore[var-annotated]
            for home, start in homes:
                own.get(repr(home), []).append(start)
            return [replace(each, starts=tuple(own[repr(each.fixed)])) for each in plans]

    def replan(
        self, given: Sequence[ArchitecturePlan], starts: Sequence[Mapping[str, Any]] = ()
    ) -> list[ArchitecturePlan]:
        """For architectures that exist already: their bindings."""
        self._is_given = True
        self._resolve_names()
        self._fixed = set(given[0].fixed)
        self._direct -= self._fixed
        self._check_given(given)
        while True:
            try:
                plans = self._settle(given, (), len(given))
            except _Again:
                continue
            return [replace(each, starts=tuple(self._starts(starts))) for each in plans]

    def extend(self, added: Sequence[dict[str, Any]]) -> list[ArchitecturePlan]:
        """After `replan`: those of these further architectures that can be built and run."""
        plans = []
        for fixed in added:
            try:
                trial = self._try(_new(fixed), is_first=False)
            except CannotBuild as error:
                self.warnings.append(refusals.dropped(fixed, f"cannot be built ({error.cause})"))
                continue
            if trial.verdict.early_error and not self._may_be_the_trials_fault:
                self.warnings.append(refusals.dropped(fixed, f"cannot run (in a trial, {trial.verdict.early_error})"))
            else:
                plans.append(self._completed(trial.plan))
        return plans

    # What the names stand for

    def _resolve_names(self) -> None:
        factory, data = self._factory, self._surroundings.data
        for name, range_ in self._search.items():
            is_setting = name in self._settings and all_numbers(range_)
            if factory.argument_paths(name) or (
                not is_setting and any(map(_is_on_root, factory.attribute_paths(name)))
            ):
                self._builds.try_rebuilding()
            if is_setting and not factory.has_argument(name):
                source = direct.source_of(name, self._model, self._surroundings.optimize)
                if source is None or not _is_real(range_):
                    self._direct.add(name)
                    continue
                factory.aliases[name] = source
            elif not factory.argument_paths(name) and (source := factory.argument_behind(name)):
                factory.aliases[name] = source
            if factory.argument_paths(name):
                self._builds.try_rebuilding()
            if not factory.argument_paths(name) and not factory.attribute_paths(name):
                raise refusals.unknown(name, factory, self._settings, data)
            if name.rpartition(".")[2] == "batch_size":
                raise refusals.shared_by_all(name, "the data")
            if data is not None and name in inspect.signature(type(data)).parameters:
                ours = factory.current(name) if factory.is_instance else None
                if ours is None or getattr(data, name, data.hparams.get(name, ours)) == ours:
                    raise refusals.also_the_datas(name, data)

    def _check_given(self, given: Sequence[ArchitecturePlan]) -> None:
        """Refuse a search that could not have led to these architectures."""
        search = self._search
        lasting = {name for name, each in search.items() if not _is_real(each) and name not in self._settings}
        if changed := (lasting - self._fixed) | (self._fixed - search.keys()):
            raise refusals.other_architectures(min(changed))
        for plan in given:
            for name, value in plan.fixed.items():
                if not search[name].holds(value):
                    raise refusals.other_architectures(name)

    def _starts(self, asked: Sequence[Mapping[str, Any]]) -> list[Start]:
        found = [Start(dict(each)) for each in asked]
        own = {}
        for name, range_ in self._search.items():
            if name in self._direct:
                values = [direct.written(name, self._surroundings.optimize(self._factory.light_copy()))]
            else:
                values = self._factory.own_values(name)
            if len(values) != 1 or not (matching := within(range_, values[0])):
                return found
            own[name] = matching[0]
        return found if own in asked else [*found, Start(own, is_explicit=False)]

    def _set_directly(self, name: str) -> None:
        self._direct.add(name)
        self._fixed.discard(name)
        self._factory.aliases.pop(name, None)
        raise _Again

    def _keep_with_particles(self, reasons: Mapping[str, str]) -> None:
        """These names cannot evolve. If the particles exist already, they go on as well as can be done."""
        if self._is_given:
            for name in reasons.keys() & self._settings.keys():
                self._set_directly(name)
            self.reasons |= reasons
        elif reasons:
            self.reasons |= reasons
            self._fixed |= reasons.keys()
            raise _Again

    # Trying architectures

    def _settle(
        self, plans: Iterable[ArchitecturePlan], others: Iterable[ArchitecturePlan], count: int
    ) -> list[ArchitecturePlan]:
        """That many of the `plans`. One that cannot be built or run gives its place to one of the `others`."""
        self.warnings = []
        working: list[_Trial] = []
        failing: list[_Trial] = []
        unbuilt: list[tuple[dict[str, Any], CannotBuild]] = []
        for plan in chain(plans, others):
            if len(working) == count or len(failing) > 2 * count:
                break
            try:
                trial = self._try(plan, is_first=not (working or failing))
            except CannotBuild as error:
                if self._is_given:
                    raise
                unbuilt.append((plan.fixed, error))
            else:
                (failing if trial.verdict.early_error and not self._is_given else working).append(trial)
        dropped = [(fixed, f"cannot be built ({error.cause})") for fixed, error in unbuilt]
        if working:
            dropped += [(each.plan.fixed, f"cannot run (in a trial, {each.verdict.early_error})") for each in failing]
        elif not failing:
            raise unbuilt[0][1]
        # What strikes all architectures is a fault of the trial, or a bug that the fit will raise.
        trials = working or failing[:count]
        self._may_be_the_trials_fault = all(each.verdict.early_error for each in trials)
        if len({repr([seen.value for seen in each.verdict.built if seen.kind == SHARED]) for each in trials}) > 1:
            raise refusals.put_into_the_data(min(self._fixed))
        if all(each.verdict.doubt for each in trials):
            unsure = [name for name, each in trials[0].verdict.bindings.items() if not each.settings]
            why = f"what the model does with it cannot be checked ({trials[0].verdict.doubt})"
            self._keep_with_particles({} if self._is_given else dict.fromkeys(unsure, why))
        elif self._surroundings.gradient:
            self._check_effects(trials)
        self._warn_of_attributes(trials[0].plan.bindings)
        self.warnings += [refusals.dropped(fixed, why) for fixed, why in dropped]
        self.dropped = len(dropped)
        return [self._completed(each.plan) for each in trials]

    def _try(self, plan: ArchitecturePlan, is_first: bool) -> _Trial:
        search, fixed, builds = self._search, plan.fixed, self._builds
        names = [name for name in search if name not in self._direct]
        current = {name: self._current(name) for name in names}
        values = {name: search[name].samples()[0] for name in names}
        # The search scales the rate that was written. An older checkpoint set the others in the optimizer too.
        written = self._settings.keys() if self._is_given else self._settings.keys() & {"lr"}
        values |= {name: each for name, each in current.items() if name in written and is_number(each) and each}
        values |= {name: value for name, value in ((plan.values or {}) | fixed).items() if name in values}
        reference = builds.snapshot(values, with_common=is_first) if values else {}
        bindings, reasons = {}, {}
        for name in names:
            if name in self._confirmed:
                bindings[name] = Binding(sets_architecture=True)
                continue
            bindings[name], reason = builds.binding(name, search[name], values, reference, name in fixed)
            if is_first and self._means_the_setting(name, bindings[name], values):
                self._set_directly(name)
            if bindings[name].sets_architecture and name not in fixed:
                reasons[name] = reason
        self._confirmed.update(name for name, each in bindings.items() if each.sets_architecture and not self._is_given)
        self._keep_with_particles(reasons)

        out_of_reach = self._out_of_reach(values, reference, bindings, current)
        rebuilds = plan.values is not None and bool(fixed or plan.values or out_of_reach)
        needs_building = out_of_reach if plan.values is None else tuple(reasons)
        for name in needs_building:
            if name in self._settings:
                self._set_directly(name)
            bindings[name] = Binding(tuple(self._factory.attribute_paths(name)))
        bases = values if rebuilds else current
        bindings = {name: replace(each, base=bases[name]) for name, each in bindings.items()}

        verification = Verification(self._surroundings, builds.independent, search, values)
        evolving = {name: each for name, each in bindings.items() if name not in fixed and name not in needs_building}
        verdict = verification.verdict(evolving) if values else Verdict()
        self._keep_with_particles(verdict.reasons)
        found = ArchitecturePlan(fixed, values if rebuilds else None, bindings | verdict.bindings, needs_building)
        return _Trial(found, verdict, verification)

    def _means_the_setting(self, name: str, binding: Binding, values: Mapping[str, Any]) -> bool:
        """Whether a setting of the optimizer is meant, although the model has an argument of that name."""
        if (
            name not in self._settings
            or not all_numbers(self._search[name])
            or (self._is_given and name in self._fixed)
        ):
            return False
        if not binding.touched and binding.sets_architecture:  # it has one value, or no other can be built
            return False
        if any(key[0] in _OPTIMIZATION for key in binding.touched):
            return False
        if name == "lr":  # a hook may set the rate from it
            verification = Verification(self._surroundings, self._builds.independent, self._search, values)
            return not verification.matters(name, ends(self._search[name])[1])
        return not self._fixed - {name} if self._factory.is_instance else not binding.touched

    @collected()
    def _completed(self, plan: ArchitecturePlan) -> ArchitecturePlan:
        bindings = dict(plan.bindings)
        module = self._factory.make(plan.values)[0] if plan.values and self._direct else self._model
        for name in self._direct:
            bindings[name], warning = direct.binding_of_setting(
                name, module, plan.bindings, self._surroundings.optimize
            )
            if name == "lr" and reads_rate_once(self._builds.own):
                warning = f"search has 'lr', but {READ_ONCE}. Make it an argument of the model, to keep each value."
            self.warnings += [warning] if warning and warning not in self.warnings else []
        return replace(plan, bindings={name: bindings[name] for name in self._search})

    def _check_effects(self, trials: Sequence[_Trial]) -> None:
        """For the names that only stand in attributes: does training read them?"""
        for name in trials[0].plan.bindings:
            own = [(each, each.plan.bindings[name]) for each in trials]
            acts = any(
                each.sets_architecture or any(key[0] in _OPTIMIZATION for key in each.touched) for _, each in own
            )
            if acts or any(each.verification.matters_at_all(name) for each, _ in own):
                continue
            trial, paths = own[0][0], own[0][1].attributes
            if self._factory.obstacle and any(map(_is_on_root, paths)) and not self._is_given:
                raise refusals.not_rebuilt(name, self._factory)
            # A callback may read it, and so may a step that the trial left out.
            is_sure = timeline(self._surroundings)[1] and not self._surroundings.has_users_callbacks
            is_sure = is_sure and not self._is_given and all(map(_is_on_root, paths)) and not own[0][1].buffers
            if is_sure and not trial.verification.is_read(name, paths):
                raise refusals.no_effect(name, self._model)
            self.warnings.append(refusals.made_no_difference(name))

    def _warn_of_attributes(self, bindings: Mapping[str, Binding]) -> None:
        for name, binding in bindings.items():
            if self._factory.obstacle and not binding.settings and any(map(_is_on_root, binding.paths)):
                self.warnings.append(refusals.only_the_attribute(name, self._factory))

    def _out_of_reach(
        self,
        values: Mapping[str, Any],
        reference: Snapshot,
        bindings: Mapping[str, Binding],
        current: Mapping[str, Any],
    ) -> tuple[str, ...]:
        """The names whose values cannot simply be put into the model as it was passed, which may lack their layer."""
        passed = self._builds.as_passed if any(map(self._factory.argument_paths, values)) else {}
        # An argument that was not saved may have reached the optimizer with another value than its default.
        unsaved = {key for key in differing(passed, self._builds.own) if key[0] == GROUP} if passed else set()
        names = []
        for name, binding in bindings.items():
            no_base = binding.settings and not (is_number(current[name]) and (current[name] > 0 or not binding.rate))
            cannot_derive = binding.settings and binding.derived and not current[name]
            is_missing = passed and (binding.touched - passed.keys() or (binding.rate and binding.touched & unsaved))
            if binding.sets_architecture or no_base or cannot_derive or is_missing:
                names.append(name)
        explained = {key for key in reference if key[0] == COMMON}.union(*(each.touched for each in bindings.values()))
        if (
            passed
            and not names
            and self._builds.beyond_noise(differing(passed, reference) - explained, values, reference)
        ):
            # No binding explains the difference. The likeliest cause is an argument that was passed as 0 or None.
            unset = [name for name, binding in bindings.items() if binding.built and not current[name]]
            return tuple(unset or bindings)
        return tuple(names)

    def _current(self, name: str) -> Any:
        """The name's value in the model as it was passed, or None if it has several."""
        factory = self._factory
        if not factory.is_instance and factory.argument_paths(name):
            return factory.built_with(name)
        return factory.current(name)


def _new(fixed: dict[str, Any]) -> ArchitecturePlan:
    return ArchitecturePlan(fixed, {})


def _is_real(distribution: Distribution) -> bool:
    """Whether it has several real numbers. Only such a name may evolve."""
    values = distribution.plain if isinstance(distribution, Choice) else distribution.samples()
    return all_numbers(distribution) and distribution.size > 1 and any(isinstance(each, float) for each in values)


def _is_on_root(path: str) -> bool:
    """Whether only the model's own code would read it, as opposed to that of a layer."""
    return "." not in path.partition("[")[0].removeprefix("hparams.")
