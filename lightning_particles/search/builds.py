"""Builds one species' model with other values, and compares the results."""

from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from typing import Any

import torch

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.trainer_proxy import plain_copy
from lightning_particles.runtime.collector import collected
from lightning_particles.search import refusals, schedules
from lightning_particles.search.bindings import BUILDS_FOR_A_CURVE, Binding, binding_of, may_be_derived
from lightning_particles.search.distributions import Choice, Distribution, IntUniform
from lightning_particles.search.factory import ModelFactory
from lightning_particles.search.snapshots import (
    ATTRIBUTE,
    BUFFER,
    COMMON,
    GROUP,
    LAYER,
    OPTIMIZER,
    SCHEDULER,
    TENSOR,
    Key,
    differing,
    snapshot,
)
from lightning_particles.search.surroundings import Surroundings
from lightning_particles.search.user_edits import AttributeEdits
from lightning_particles.search.verification import ends

Snapshot = dict[Key, Any]
# The lowest position of a name for whose value 0 the model is another one.
_ABOVE_ZERO = 2.0**-20
# A schedule is followed this far, and to the end of the fit if it has a part that does not scale with the rate.
_SOME_STEPS, _MOST_STEPS = 20_000, 1_000_000
READ_ONCE = "Rprop reads its rate only in the first step, so that later values would do nothing"


class CannotBuild(ValueError):
    """`cause` is what the model raised, as text."""

    cause = ""


class Builds:
    """No model outlives the call that builds it.

    Attributes:
        as_passed: The snapshot of a build with the model's own arguments, once `try_rebuilding` has made one.
    """

    def __init__(self, factory: ModelFactory, surroundings: Surroundings, evolved: Collection[str]) -> None:
        self._factory, self._surroundings, self._evolved = factory, surroundings, evolved
        self._edits: AttributeEdits | None = None
        self._has_tried = not factory.is_instance
        # The entries in which even two builds with equal values differ.
        self._noise: set[Key] | None = None
        self.as_passed: Snapshot = {}
        self.own = self._snapshot(factory.light_copy(), with_common=False)

    @collected()
    def try_rebuilding(self) -> None:
        """If the model's saved arguments do not give it again, the factory is left without a constructor."""
        factory = self._factory
        if self._has_tried:
            return
        self._has_tried = True
        try:
            again = factory.construct({})
            ours, theirs = _structure(self.own), _structure(snapshot(again, Optimization()))
            if other := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
                factory.obstacle = f"its saved hyperparameters give another {other[0]!r}"
            else:
                self._edits = AttributeEdits(factory.module, again)
                self._edits.apply(again)
                self.as_passed = self._snapshot(again, with_common=False)
        except Exception as error:
            factory.obstacle = f"its saved hyperparameters raise {type(error).__name__}: {error}"
        if factory.obstacle:
            factory.constructor = None

    @property
    def noise(self) -> set[Key]:
        return self._noise or set()

    def beyond_noise(self, keys: Set[Key], values: Mapping[str, Any], reference: Snapshot) -> Set[Key]:
        """Those of these entries that two builds with equal values have alike. `reference` is one with `values`."""
        if keys and self._noise is None:
            with_common = any(key[0] == COMMON for key in reference)
            self._noise = differing(reference, self.snapshot(values, with_common))
        return keys - self.noise

    def independent(self, values: Mapping[str, Any]) -> Any:
        """A model that can train without changing another. A constructor may have kept a backbone for all it builds."""
        module = plain_copy(self._make(values))
        own = dict(named_tensors(self._factory.module))
        with torch.no_grad():
            for name, tensor in named_tensors(module):
                is_unseeded = not self.noise.isdisjoint([(TENSOR, name), (BUFFER, name)])
                if is_unseeded and name in own and own[name].shape == tensor.shape:
                    tensor.copy_(own[name])
        return module

    @collected()
    def snapshot(self, values: Mapping[str, Any], with_common: bool) -> Snapshot:
        """`with_common` adds what all particles would get from the model, such as its loaders."""
        try:
            return self._snapshot(self._make(values), with_common)
        except Exception as error:
            failure = CannotBuild(refusals.build_failed(values, type(self._factory.module).__name__, error))
            failure.cause = f"{type(error).__name__}: {error}"
            raise failure from error

    def binding(
        self, name: str, range_: Distribution, values: Mapping[str, Any], reference: Snapshot, is_fixed: bool
    ) -> tuple[Binding, str]:
        """What the name does, and if it then cannot evolve, why. `reference` is the snapshot with `values`."""
        with_common = any(key[0] == COMMON for key in reference)
        builds, tried, changed = [reference], [values[name]], set[Key]()

        def with_build(other: Any) -> Binding:
            builds.append(self.snapshot({**values, name: other}, with_common))
            tried.append(other)
            changed.update(differing(reference, builds[-1]) - self.noise)
            found = binding_of(builds, tried, changed)
            if self.beyond_noise(found.unexplained, values, reference) != found.unexplained:
                changed.difference_update(self.noise)
                found = binding_of(builds, tried, changed)
            if common := sorted(key[1] for key in changed if key[0] == COMMON):
                raise refusals.shared_by_all(name, common[0])
            return found

        is_real = not isinstance(range_, Choice | IntUniform)
        others = [ends(range_)[1], ends(range_)[0], range_.at(0.6)] if is_real else range_.samples()
        binding = None
        for other in (each for each in others if repr(each) != repr(values[name])):
            try:
                binding = with_build(other)
            except CannotBuild as error:
                if is_fixed:
                    continue  # no particle needs this combination
                return Binding(sets_architecture=True), f"the model cannot be built with {other!r} ({error.cause})"
            if is_fixed and (binding.sets_architecture or binding.settings):
                return replace(binding, sets_architecture=True), ""
            may_be_a_curve = all(may_be_derived(reference, key) for key in binding.unexplained)
            if not may_be_a_curve or (is_real and not binding.unexplained and len(builds) < BUILDS_FOR_A_CURVE):
                break
        if binding is None:
            return Binding(sets_architecture=True), ""
        if binding.sets_architecture:
            return binding, f"it changes {_place(min(binding.unexplained, key=repr))}"
        if is_real and range_.at(0) == 0:  # a model may leave out a layer for 0
            try:
                is_other = with_build(0.0).sets_architecture
            except CannotBuild:
                is_other = True
            binding = replace(binding, floor=_ABOVE_ZERO if is_other else 0.0)
        if drawn := self._drawn_buffer(name, binding):
            return replace(
                binding, sets_architecture=True
            ), f"it changes the buffer {drawn!r}, which is random or loaded"
        if binding.rate and reads_rate_once(reference):
            return replace(binding, sets_architecture=True), READ_ONCE
        binding = replace(binding, built=bool(self._factory.argument_paths(name)))
        strict = tuple(path for path in binding.paths if not self._takes_a_tensor(path))
        if not binding.settings and len(strict) < len(binding.paths):
            binding = replace(binding, unread=strict)
        if binding.rate and any(key[0] == SCHEDULER for key in reference):
            return self._with_schedule(name, binding, values, [values[name], *reversed(ends(range_))])
        return binding, ""

    def _with_schedule(
        self, name: str, binding: Binding, values: Mapping[str, Any], tried: list[float]
    ) -> tuple[Binding, str]:
        def unscaled(tried: list[float], most: int) -> schedules.Unscaled | None:
            assert binding.rate is not None and binding.rate.groups is not None
            builds = [self._courses({**values, name: each}, most) for each in tried]
            return schedules.unscaled(tried, builds, binding.rate.groups)

        tried = list(dict.fromkeys(tried))
        found = unscaled(tried[-2:], _SOME_STEPS)
        if found is None or found:
            found = unscaled(tried, _MOST_STEPS) if self._factory.module.automatic_optimization else None
        if found is None:
            return replace(binding, sets_architecture=True), "the scheduler does more with it than scale its rates"
        return replace(binding, unscaled=found), ""

    @collected()
    def _courses(self, values: Mapping[str, Any], most: int) -> dict[Any, schedules.Course]:
        surroundings, module = self._surroundings, self._make(values)
        optimization = surroundings.optimize(module)
        with surroundings.quietly():
            return schedules.courses(module, optimization, surroundings.length, most)

    def _takes_a_tensor(self, path: str) -> bool:
        """A config may check the types of its entries, as OmegaConf's does."""
        base, keys = items.split(path)
        try:
            items.with_item(attributes.values(self._factory.module).get(base), keys, torch.zeros(()))
        except Exception:
            return False
        return True

    @collected()
    def _drawn_buffer(self, name: str, binding: Binding) -> str | None:
        """One of the binding's buffers that the user's model has otherwise than a build does."""
        if not binding.buffers or name in self._evolved or not self._factory.argument_paths(name):
            return None
        # A function's or a class's model was built with other random numbers, but with the same values.
        usual = self.as_passed or self._snapshot(self._factory.construct(self._factory.given), with_common=False)
        own = (key for key in differing(self.own, usual) if key in usual and key[0] == BUFFER)
        return next((key[1] for key in own if key[1] in binding.buffers), None)

    def _make(self, values: Mapping[str, Any]) -> Any:
        module, recipe = self._factory.make(values)
        if self._edits and recipe.arguments:
            self._edits.apply(module, recipe.attributes)
        return module

    def _snapshot(self, module: Any, with_common: bool) -> Snapshot:
        found = snapshot(module, self._surroundings.optimize(module))
        if with_common and (common := self._surroundings.common_to_all(module)):
            found |= {(COMMON, source): text for source, text in common.items()}
        return found


def reads_rate_once(build: Snapshot) -> bool:
    """No rehearsal shows this, since any optimizer may rightly keep something of the steps with an earlier value."""
    return any(key[0] == OPTIMIZER and value[0] == "Rprop" for key, value in build.items())


def _structure(build: Snapshot) -> dict[str, Any]:
    """The class of each layer and the shape of each tensor, by name."""
    return {key[1]: value[0] for key, value in build.items() if key[0] in (LAYER, TENSOR)}


def _place(key: Key) -> str:
    if key[0] == GROUP:
        return f"the optimizer's {key[3]}"
    return f"the {key[0]} {key[1]!r}" if key[0] in (ATTRIBUTE, BUFFER, LAYER, TENSOR) else f"the {key[0]}"
