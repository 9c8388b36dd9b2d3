"""Works out, before a fit, which searched names evolve, which set the architecture, and the architectures to try."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search import direct, readers, refusals
from lightning_particles.search.architectures import design
from lightning_particles.search.bindings import Binding, binding_of
from lightning_particles.search.distributions import Choice, Distribution, IntUniform, all_numbers, is_number
from lightning_particles.search.factory import ModelFactory
from lightning_particles.search.snapshots import LAYER, SCHEDULER, TENSOR, Key, differing, snapshot

# The lowest position of a name for whose value 0 the model leaves out a layer.
_ABOVE_ZERO = 1e-6
_NAMES_A_FLOOR = re.compile("eta_min|min_lr")


@dataclass(frozen=True)
class ArchitecturePlan:
    """What the analysis found for the particles of one architecture.

    Attributes:
        fixed: Its values of the names that set the architecture.
        values: The values with which to build its model. None if the model as it was passed will do.
        bindings: What each name does in it.
        needs_building: For a model that must stay as it is: the names that do not fully reach it.
    """

    fixed: dict[str, Any]
    values: dict[str, Any] | None
    bindings: dict[str, Binding] = field(default_factory=dict)
    needs_building: tuple[str, ...] = ()


class Analysis:
    """Analyses one species' search. Every rank does the same, with no collective.

    Args:
        optimize: Gives a module's optimizers, without side effects.
        data: The data module, if there is one.
    """

    def __init__(
        self, factory: ModelFactory, search: Mapping[str, Distribution], optimize: direct.Optimize, data: Any
    ) -> None:
        self._factory = factory
        self._search = search
        self._optimize = optimize
        self._data = data
        self._model = factory.module
        self._settings = direct.numeric_settings(optimize(factory.light_copy()))
        # These are set in the optimizer itself, whatever the model calls them.
        self._direct = {name for name, each in search.items() if name in self._settings and all_numbers(each)}
        # The snapshot of a build with the model's own arguments. It is empty if the model cannot be built again.
        self._as_passed: dict[Key, Any] | None = None
        # The entries in which even two builds with equal values differ.
        self._noise: set[Key] | None = None

    def plan(self, particles: int, key: int, given: Sequence[ArchitecturePlan] = ()) -> list[ArchitecturePlan]:
        """With `given`, the architectures exist already, and only their bindings are found."""
        search = self._search
        fixed_names = {name for name, each in search.items() if name not in self._direct and not _can_evolve(each)}
        if given:
            self._check_given(given, fixed_names)
            fixed_names = set(given[0].fixed)
        # Building may show that more names set the architecture. The architectures are then chosen again.
        while True:
            if fixed_names or not self._factory.is_instance:
                self._direct -= fixed_names
                self._direct -= {name for name in self._direct if self._constructor_decides(name)}
            self._check_names(fixed_names)
            varied = {name: each for name, each in search.items() if name in fixed_names}
            tried = given or [ArchitecturePlan(fixed, {}) for fixed in design(varied, particles, key)]
            confirmed: set[str] = set()
            plans = [self._analyse(each, confirmed) for each in tried]
            found = {name for each in plans for name, binding in each.bindings.items() if binding.sets_architecture}
            if found <= fixed_names:
                return plans
            if given:
                raise refusals.other_architectures(min(found - fixed_names))
            fixed_names |= found

    def _check_given(self, given: Sequence[ArchitecturePlan], fixed_names: set[str]) -> None:
        """Refuse a search that could not have led to these architectures."""
        earlier = given[0].fixed.keys()
        if changed := (fixed_names - earlier) | (earlier - self._search.keys()):
            raise refusals.other_architectures(min(changed))
        for plan in given:
            for name, value in plan.fixed.items():
                if not self._search[name].holds(value):
                    raise refusals.other_architectures(name)

    def _constructor_decides(self, name: str) -> bool:
        """Once the model is built anew, an argument that it uses means what the model makes of it."""
        factory = self._factory
        return bool(factory.argument_paths(name)) and (
            readers.uses_in_constructor(self._model, name)
            or (not factory.is_instance and bool(factory.constructor and factory.constructor.paths(name)))
            or bool(readers.methods_naming(self._model, [name], lambda method: method != "__init__"))
        )

    def _check_names(self, fixed_names: Collection[str]) -> None:
        factory = self._factory
        names = [name for name in self._search if name not in self._direct]
        arguments = [name for name in names if factory.argument_paths(name)]
        if arguments and factory.is_instance and self._as_passed is None:
            self._try_rebuilding()
        for name in names:
            paths = factory.argument_paths(name) or factory.attribute_paths(name)
            if name in arguments and factory.constructor is None and readers.uses_in_constructor(self._model, name):
                if name in fixed_names or not readers.methods_naming(self._model, paths, readers.runs_in_training):
                    raise refusals.not_rebuilt(name, factory)
                rank_zero_warn(f"{refusals.not_rebuilt(name, factory)} Until then, only the attribute is set.")
            if not paths:
                raise refusals.unknown(name, factory, self._settings, self._data)
            loaders = readers.methods_naming(self._model, filter(readers.is_on_root, paths), _builds_a_loader)
            if loaders or readers.key_of(name) == "batch_size":
                raise refusals.shared_by_all(name, f"the loader of {loaders[0]}" if loaders else "the data")

    def _try_rebuilding(self) -> None:
        factory = self._factory
        try:
            again = factory.construct({})
            self._as_passed = self._snapshot(again)
        except Exception as error:
            factory.obstacle = f"its saved hyperparameters raise {type(error).__name__}: {error}"
        else:
            ours, theirs = (_structure(each) for each in (self._model, again))
            if other := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
                factory.obstacle = f"its saved hyperparameters give another {other[0]!r}"
        if factory.obstacle:
            factory.constructor = None
            self._as_passed = {}

    def _analyse(self, plan: ArchitecturePlan, confirmed: set[str]) -> ArchitecturePlan:
        """Find the bindings in one architecture.

        Args:
            confirmed: The names that an earlier call saw change the architecture. This call adds to them.
        """
        search, fixed = self._search, plan.fixed
        values = {name: each.samples()[0] for name, each in search.items() if name not in self._direct}
        values |= {name: value for name, value in ((plan.values or {}) | fixed).items() if name in values}
        reference = self._snapshot_with(values) if values else {}
        if self._noise is None:
            self._noise = differing(reference, self._snapshot_with(values)) if values else set()
        bindings = {}
        for name in values:
            if name in confirmed:
                bindings[name] = Binding(sets_architecture=True)
            else:
                bindings[name] = self._binding(name, values, reference, is_fixed=name in fixed)
        confirmed.update(name for name in fixed if bindings[name].sets_architecture)

        current = {name: self._current(name) for name in values}
        out_of_reach = self._out_of_reach(reference, bindings, current)
        if plan.values is None:  # the model must stay as it is
            rebuilds = False
            needs_building = out_of_reach
            bindings |= {name: Binding(tuple(self._factory.attribute_paths(name))) for name in out_of_reach}
        else:
            rebuilds = bool(fixed or plan.values or out_of_reach)
            needs_building = ()
        bases = values if rebuilds else current
        bindings = {name: replace(each, base=bases[name]) for name, each in bindings.items()}

        module = self._factory.make(values)[0] if rebuilds and self._direct else self._model
        bindings |= {name: direct.binding_of_setting(name, module, bindings, self._optimize) for name in self._direct}
        in_order = {name: bindings[name] for name in search}
        return ArchitecturePlan(fixed, values if rebuilds else None, in_order, needs_building)

    def _binding(self, name: str, values: dict[str, Any], reference: dict[Key, Any], is_fixed: bool) -> Binding:
        """Build the model with other values of one name, and compare it with the `reference`."""
        distribution, value = self._search[name], values[name]
        others = [each for each in distribution.samples() if repr(each) != repr(value)]
        if not isinstance(distribution, Choice | IntUniform):
            others = [others[0]]
            if distribution.at(0) == 0:  # a model may leave out a layer for 0
                others.append(0.0)
        binding = None
        for other in others:
            try:
                build = self._snapshot_with(values | {name: other})
            except ValueError:
                if not is_fixed:
                    raise
                continue  # no particle needs this combination
            found = binding_of(reference, build, differing(reference, build) - (self._noise or set()), (value, other))
            if binding and other == 0 and not isinstance(distribution, Choice):
                binding = replace(binding, floor=_ABOVE_ZERO if found.sets_architecture else 0.0)
            elif found.sets_architecture or (is_fixed and found.settings):
                return replace(found, sets_architecture=True)
            elif binding is None:
                binding = found
        if binding is None:
            return Binding(sets_architecture=True)
        # A hook that reads the value once would keep it, and one scheduler serves a whole stack.
        paths = list(filter(readers.is_on_root, binding.paths))
        read_once = readers.kept_at_the_start(self._model, paths) or readers.named_by_a_schedule(self._model, paths)
        if binding.is_rate and (lowest := _lowest_rate(reference, binding)):
            rank_zero_warn(
                f"The scheduler's lowest rate, {lowest:.3g}, scales with the searched {name!r}, so a model built "
                "with the winner's value has another one. Write it as a share of the rate, or leave it at 0."
            )
        is_argument = bool(self._factory.argument_paths(name))
        return replace(binding, sets_architecture=read_once and not binding.settings, built=is_argument)

    def _out_of_reach(
        self, reference: dict[Key, Any], bindings: Mapping[str, Binding], current: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """The names whose values cannot simply be put into the model as it was passed, which may lack their layer."""
        passed = self._as_passed
        names = []
        for name, binding in bindings.items():
            no_rate = binding.is_rate and not (is_number(current[name]) and current[name] > 0)
            if binding.sets_architecture or no_rate or (passed and binding.touched - passed.keys()):
                names.append(name)
        explained = set().union(self._noise or (), *(each.touched for each in bindings.values()))
        if passed and not names and differing(passed, reference) - explained:
            # No binding explains the difference. The likeliest cause is an argument that was passed as 0 or None.
            unset = [name for name, binding in bindings.items() if binding.built and not current[name]]
            return tuple(unset or bindings)
        return tuple(names)

    def _current(self, name: str) -> Any:
        """The name's value in the model as it was passed, or None if it has several."""
        factory = self._factory
        if not factory.is_instance and factory.argument_paths(name):
            return self._search[name].samples()[0]
        return factory.current(name)

    def _snapshot_with(self, values: Mapping[str, Any]) -> dict[Key, Any]:
        try:
            return self._snapshot(self._factory.make(values)[0])
        except Exception as error:
            raise refusals.build_failed(values, type(self._model).__name__, error) from error

    def _snapshot(self, module: Any) -> dict[Key, Any]:
        return snapshot(module, self._optimize(module))


def _lowest_rate(build: dict[Key, Any], binding: Binding) -> float:
    """The highest bound that a scheduler puts under the rate, whatever the searched value is."""
    bounds = [key for key in build.keys() - binding.touched if key[0] == SCHEDULER and _NAMES_A_FLOOR.search(key[-1])]
    return max((build[key] for key in bounds if is_number(build[key])), default=0.0)


def _structure(module: Any) -> dict[str, Any]:
    """The class of each layer and the shape of each tensor, by name."""
    found = snapshot(module, Optimization())
    layers = {key[1]: value[0] for key, value in found.items() if key[0] == LAYER}
    return layers | {key[1]: value[0] for key, value in found.items() if key[0] == TENSOR}


def _can_evolve(distribution: Distribution) -> bool:
    values = distribution.values if isinstance(distribution, Choice) else distribution.samples()
    return all_numbers(distribution) and distribution.size > 1 and any(isinstance(each, float) for each in values)


def _builds_a_loader(method: str) -> bool:
    return method.endswith("_dataloader")
