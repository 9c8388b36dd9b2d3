"""Works out, before a fit, which searched names evolve and which shape the model, and the shapes to try."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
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

Snapshot = dict[Key, Any]
# The lowest position of a name for whose value 0 the model leaves out a layer.
_ABOVE_ZERO = 1e-6
_NAMES_A_FLOOR = re.compile("eta_min|min_lr")


@dataclass(frozen=True)
class Shape:
    """One group of particles.

    Attributes:
        fixed: Its values of the names that shape the model.
        values: Those with which to build its model. None if the model as it was passed will do.
        bindings: What each name does in it.
        needs_building: For a model that must stay as it is: the names that do not fully reach it.
    """

    fixed: dict[str, Any]
    values: dict[str, Any] | None
    bindings: dict[str, Binding] = field(default_factory=dict)
    needs_building: tuple[str, ...] = ()


class Analysis:
    """One species' search. Every rank does the same, with no collective.

    Args:
        optimize: Gives a module's optimizers, and leaves no trace.
        data: The data module, if there is one.
    """

    def __init__(
        self,
        factory: ModelFactory,
        search: Mapping[str, Distribution],
        optimize: Callable[[Any], Optimization],
        data: Any,
    ) -> None:
        self._factory, self._search, self._optimize, self._data = factory, search, optimize, data
        self._model = factory.module
        self._settings = direct.numeric_settings(optimize(factory.light_copy()))
        # These are set in the optimizer itself, whatever the model calls them.
        self._direct = {name for name, each in search.items() if name in self._settings and all_numbers(each)}
        self._as_passed: Snapshot | None = None
        self._noise: set[Key] | None = None

    def plan(self, particles: int, key: int, given: Sequence[Shape] = ()) -> list[Shape]:
        """With `given`, the shapes exist already, and only their effects are found."""
        search, factory = self._search, self._factory
        architectures = {name for name, each in search.items() if name not in self._direct and not _can_evolve(each)}
        if given and (other := (architectures - given[0].fixed.keys()) | (given[0].fixed.keys() - search.keys())):
            raise _other_shapes(min(other))
        for name, value in (item for each in given for item in each.fixed.items()):
            if not search[name].holds(value):
                raise _other_shapes(name)
        architectures = set(given[0].fixed) if given else architectures
        while True:
            if architectures or not factory.is_instance:
                self._direct -= architectures
                self._direct -= {name for name in self._direct if self._constructor_decides(name)}
            self._check_names(architectures)
            varied = {name: each for name, each in search.items() if name in architectures}
            tried = given or [Shape(fixed, {}) for fixed in design(varied, particles, key)]
            evident: set[str] = set()
            found = [self._shape(each, evident) for each in tried]
            more = {name for each in found for name, binding in each.bindings.items() if binding.shapes} - architectures
            if not more:
                return found
            if given:
                raise _other_shapes(min(more))
            architectures |= more

    def _constructor_decides(self, name: str) -> bool:
        """Once the model is built anew, an argument that it uses means what the model makes of it."""
        factory = self._factory
        return bool(factory.argument_paths(name)) and (
            readers.uses_in_constructor(self._model, name)
            or (not factory.is_instance and bool(factory.constructor and factory.constructor.paths(name)))
            or bool(readers.methods_naming(self._model, [name], lambda method: method != "__init__"))
        )

    def _check_names(self, architectures: Collection[str]) -> None:
        factory, names = self._factory, [name for name in self._search if name not in self._direct]
        arguments = [name for name in names if factory.argument_paths(name)]
        if arguments and factory.is_instance and self._as_passed is None:
            self._try_rebuilding()
        for name in names:
            paths = factory.argument_paths(name) or factory.attribute_paths(name)
            if name in arguments and factory.constructor is None and readers.uses_in_constructor(self._model, name):
                if name in architectures or not readers.methods_naming(self._model, paths, readers.runs_in_training):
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
            factory.constructor, self._as_passed = None, {}

    def _shape(self, shape: Shape, evident: set[str]) -> Shape:
        """`evident` are the names that were seen to matter in another shape."""
        search, fixed, keep_model = self._search, shape.fixed, shape.values is None
        values = {name: each.samples()[0] for name, each in search.items() if name not in self._direct}
        values |= {name: value for name, value in ((shape.values or {}) | fixed).items() if name in values}
        reference = self._observe(values) if values else {}
        if self._noise is None:
            self._noise = differing(reference, self._observe(values)) if values else set()
        bindings = {
            name: Binding(shapes=True) if name in evident else self._binding(name, values, reference, name in fixed)
            for name in values
        }
        evident |= {name for name in fixed if bindings[name].shapes}
        current = {name: self._current(name) for name in values}
        lacking = self._out_of_reach(reference, bindings, current)
        rebuilds = not keep_model and bool(fixed or shape.values or lacking)
        bindings |= {name: self._as_attribute(name) for name in lacking if keep_model}
        bindings = {
            name: replace(each, base=(values if rebuilds else current)[name]) for name, each in bindings.items()
        }
        module = self._factory.make(values)[0] if rebuilds and self._direct else self._model
        bindings |= {name: direct.binding_of_setting(name, module, bindings, self._optimize) for name in self._direct}
        return Shape(
            fixed, values if rebuilds else None, {name: bindings[name] for name in search}, lacking * keep_model
        )

    def _binding(self, name: str, values: dict[str, Any], reference: Snapshot, stays: bool) -> Binding:
        distribution, own = self._search[name], values[name]
        others = [each for each in distribution.samples() if repr(each) != repr(own)]
        if not isinstance(distribution, Choice | IntUniform):
            others = [others[0], *[0.0] * (distribution.at(0) == 0)]
        binding = None
        for other in others:
            try:
                changed = self._observe(values | {name: other})
            except ValueError:
                if not stays:
                    raise
                continue  # a combination that is not tried
            found = binding_of(reference, changed, differing(reference, changed) - (self._noise or set()), (own, other))
            if binding and other == 0 and not isinstance(distribution, Choice):
                binding = replace(binding, floor=_ABOVE_ZERO * found.shapes)
            elif found.shapes or (stays and found.settings):
                return replace(found, shapes=True)
            binding = binding or found
        if binding is None:
            return Binding(shapes=True)
        # A hook that reads the value once would keep it, and one scheduler serves a whole stack.
        own = list(filter(readers.is_on_root, binding.paths))
        once = readers.kept_at_the_start(self._model, own) or readers.named_by_a_schedule(self._model, own)
        if binding.is_rate and (floor := _floor(reference, binding)):
            rank_zero_warn(
                f"The scheduler's lowest rate, {floor:.3g}, scales with the searched {name!r}, so a model built "
                "with the winner's value has another one. Write it as a share of the rate, or leave it at 0."
            )
        return replace(
            binding, shapes=bool(once) and not binding.settings, built=bool(self._factory.argument_paths(name))
        )

    def _out_of_reach(
        self, reference: Snapshot, bindings: Mapping[str, Binding], current: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """The names whose values cannot simply be put into the model as it was passed, which may lack their layer."""
        passed, lacking = self._as_passed, []
        for name, binding in bindings.items():
            no_rate = binding.is_rate and not (is_number(current[name]) and current[name] > 0)
            lacking += [name] * (binding.shapes or no_rate or bool(passed and binding.touched - passed.keys()))
        followed = set().union(self._noise or (), *(each.touched for each in bindings.values()))
        if passed and not lacking and differing(passed, reference) - followed:
            lacking = [name for name, binding in bindings.items() if binding.built and not current[name]] or list(
                bindings
            )
        return tuple(lacking)

    def _current(self, name: str) -> Any:
        """The name's value in the model as it was passed, or None if it has several."""
        factory = self._factory
        if not factory.is_instance and factory.argument_paths(name):
            return self._search[name].samples()[0]
        return factory.current(name)

    def _as_attribute(self, name: str) -> Binding:
        return Binding(tuple(self._factory.attribute_paths(name)))

    def _observe(self, values: Mapping[str, Any]) -> Snapshot:
        try:
            return self._snapshot(self._factory.make(values)[0])
        except Exception as error:
            raise refusals.build_failed(values, type(self._model).__name__, error) from error

    def _snapshot(self, module: Any) -> Snapshot:
        return snapshot(module, self._optimize(module))


def _other_shapes(name: str) -> ValueError:
    return ValueError(
        f"search differs in {name!r}, which shapes the model, from the search that built this swarm's particles; "
        "pass that search, or start a new SwarmModule."
    )


def _floor(snapshot: Snapshot, binding: Binding) -> float:
    """The highest bound that a scheduler puts under the rate, whatever that is."""
    bounds = [
        key for key in snapshot.keys() - binding.touched if key[0] == SCHEDULER and _NAMES_A_FLOOR.search(key[-1])
    ]
    return max((snapshot[key] for key in bounds if is_number(snapshot[key])), default=0.0)


def _structure(module: Any) -> dict[str, Any]:
    found = snapshot(module, Optimization())
    layers = {key[1]: value[0] for key, value in found.items() if key[0] == LAYER}
    return layers | {key[1]: value[0] for key, value in found.items() if key[0] == TENSOR}


def _can_evolve(distribution: Distribution) -> bool:
    values = distribution.values if isinstance(distribution, Choice) else distribution.samples()
    return all_numbers(distribution) and distribution.size > 1 and any(isinstance(each, float) for each in values)


def _builds_a_loader(method: str) -> bool:
    return method.endswith("_dataloader")
