"""Holds the copies of a callback to the rule of a search: they act as they would on a model built with its values.

A particle's optimizer has the settings that the user wrote, and the searched ones apply only while it steps. That suits
a callback that multiplies the rate. One that sets a rate of its own, or decides by the rate, gets a warning.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import SWALR

from lightning_particles.fit.evaluated import throw_away
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes, records
from lightning_particles.replica.callbacks import GRADIENT_HOOKS, UserCallback
from lightning_particles.replica.items import split
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.state import State, same_deep
from lightning_particles.runtime import graph, patches
from lightning_particles.runtime.lightning import TRAINER
from lightning_particles.runtime.trees import fresh
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.values import RATES, SearchedValues
from lightning_particles.steps.group import Group
from lightning_particles.sync.watch import OPTIMIZERS

# The positions in each range at which both ways are compared.
_ENDS = (0.03, 0.97)
_RATES_OF_A_SCHEDULER = ("base_lrs", "_last_lr")
# A scheduler that a callback has made or edited is followed for this many steps.
_STEPS = 4
_NOT_TRIED = ("on_save_checkpoint", "on_load_checkpoint")


class SearchedSettings:
    """For one callback, on one rank.

    Attributes:
        refusal: Why the fit has to stop.
    """

    def __init__(self, callback: UserCallback, groups: Sequence[Group]) -> None:
        self._callback, self._groups = callback, groups
        self._first_state = dict(vars(callback.original))
        self._readers: set[str] = set()  # the hooks that have used a searched setting
        self._tried_result: Any = None
        self._has_warned = False
        self.refusal: str | None = None

    @contextmanager
    def around_call(self, module: Any, hook: str, arguments: Sequence[Any]) -> Iterator[None]:
        """A hook is tried on this rank's first particle before it runs, and after it wherever it did something new."""
        group = next((each for each in self._groups if module in each.particles.modules), None)
        if group is None or hook in _NOT_TRIED or self._callback.only_averages:
            yield
            return
        optimization, row = module.trainer.optimization, group.particles.modules.index(module)
        is_tried = row == 0 and self._may_read(hook)
        if is_tried:
            self._compare(group, row, hook, arguments)
        with self._refusing_edits(group, optimization, hook), _noting_use(group, module) as used:
            yield
        if used and (hook not in self._readers or not same_deep(optimization.settings(), self._tried_result)):
            if not is_tried:
                self._compare(group, row, hook, arguments)
            self._readers.add(hook)
            self._tried_result = optimization.settings()

    def _may_read(self, hook: str) -> bool:
        callback = self._callback
        return (
            hook in self._readers
            or OPTIMIZERS in callback.edited.get(hook, ())
            or (callback.was_on_particles and not _runs_in_every_batch(hook))
        )

    @contextmanager
    def _refusing_edits(self, group: Group, optimization: Optimization, hook: str) -> Iterator[None]:
        """Of the settings that the search does more than to scale."""
        places = [(each.key, own) for each in group.space.overridden for own in each.reached(optimization.optimizers)]
        before = [deepcopy(own[split(key)[0]]) for key, own in places]
        schedulers = [each.scheduler for each in optimization.schedulers]
        yield
        edited = {key for (key, own), old in zip(places, before, strict=True) if not same_deep(own[split(key)[0]], old)}
        if schedulers != [each.scheduler for each in optimization.schedulers]:
            edited |= {key for key, _ in places if key == "lr"}
        if "lr" in edited:
            self._refuse(
                hook,
                "changes a searched rate whose scheduler has a floor or a peak of its own, so that the particles' "
                "rates cannot be derived from it; make that part a multiple of the rate, or 0.",
            )
        elif edited:
            self._refuse(
                hook,
                f"sets the optimizer's {min(edited)!r}, which the search sets too; take it out of search, or set it "
                "in a hook of the model from the model's own argument.",
            )

    def _compare(self, group: Group, row: int, hook: str, arguments: Sequence[Any]) -> None:
        space, particles = group.space, group.particles
        names = sorted(set(space.settings.values()))
        for end in [_ENDS[particles.trainer.global_step % 2]] if _runs_in_every_batch(hook) else _ENDS:
            if self._has_warned or not names:
                return
            values = space.values_for({name: [space.search[name].at(end)] for name in names})
            written = self._outcome(group, row, hook, arguments, values)
            # The numbers that it has noted may be rates, or anything else.
            built = (self._outcome(group, row, hook, arguments, values, True, notes) for notes in (False, True))
            if not any(_agree(written, each) for each in built):
                self._has_warned = True
                warnings.warn(
                    f"{self._callback.name}.{hook} acts otherwise than on a model that is built with the searched "
                    f"{' and '.join(map(repr, names))}. It finds the settings that you wrote, and the search scales a "
                    "rate that it sets. Let it multiply the rate that it finds, or move its code into the model.",
                    stacklevel=1,
                )

    def _outcome(
        self,
        group: Group,
        row: int,
        hook: str,
        arguments: Sequence[Any],
        values: SearchedValues,
        is_built: bool = False,
        scales_notes: bool = False,
    ) -> tuple[list[float], list[Any]]:
        """On a throw-away copy: the rates with which it would go on after the call, and all the rest of it."""
        callback, source = self._callback, group.particles.modules[row]
        with throw_away(group, row, [callback], "validation" in hook) as module:
            optimization = vars(module)[TRAINER].optimization
            State(attributes=values.attributes_of(0) | (values.reported_of(0) if is_built else {})).write(module)
            if is_built:
                factor = _build(optimization, values, group.space.scheduled(values, optimization))
                if scales_notes:
                    self._scale_notes(callback.instance_for(module), factor)
            start = attributes.changes(module, {})
            schedulers = _schedulers_of(optimization)
            twins = dict(zip(map(id, source.trainer.optimizers), optimization.optimizers, strict=True))
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # they will show in the real call
                callback.call(module, hook, [twins.get(id(each)) or fresh(each) for each in arguments])
            steps = 0 if same_deep(schedulers, _schedulers_of(optimization)) else _STEPS
            rates = _coming_rates(optimization, group.space, SearchedValues() if is_built else values, steps)
            tensors = [(each.detach(), each.requires_grad) for _, each in named_tensors(module)]
            return rates, [attributes.changes(module, start), tensors]

    def _scale_notes(self, instance: Any, factor: float) -> None:
        own = graph.attributes(instance)
        for name, value in own.items():
            if not attributes.same(value, self._first_state.get(name)):
                own[name] = _scaled(value, factor)

    def _refuse(self, hook: str, what: str) -> None:
        self.refusal = self.refusal or f"{self._callback.name}.{hook} {what}"


def _runs_in_every_batch(hook: str) -> bool:
    return "batch" in hook or hook in GRADIENT_HOOKS


@contextmanager
def _noting_use(group: Group, module: Any) -> Iterator[list[str]]:
    optimization = module.trainer.optimization
    names = set(group.space.settings.values())
    places = [(each, "param_groups") for each in optimization.optimizers]
    places += [(each.scheduler, name) for each in optimization.schedulers for name in _RATES_OF_A_SCHEDULER]
    paths = [path for name in names for path in group.space.bindings[name].paths]
    with records.noting_use(module, paths) as used, patches.noting_attributes(places, used.append):
        yield used


def _build(optimization: Optimization, values: SearchedValues, scheduled: SearchedValues) -> float:
    """Put the values in for good, and return the factor of the first rate that they change."""
    optimizers = optimization.optimizers
    factors = {id(each): values.columns(optimizers, each).get("lr", [1.0])[0] for each in optimization.groups}
    for each, used in [(each, scheduled.used(optimizers, each, 0)) for each in optimization.groups]:
        each.update({key: each[key] * factors[id(each)] for key in RATES if key in each} | used)
    for _, _, part in graph.walk([each.scheduler for each in optimization.schedulers], _inner_schedulers):
        for name in vars(part).keys() & _RATES_OF_A_SCHEDULER:
            pairs = zip(getattr(part, name), part.optimizer.param_groups, strict=False)
            setattr(part, name, [rate * factors[id(each)] for rate, each in pairs])
    return next((each for each in factors.values() if each != 1), 1.0)


def _schedulers_of(optimization: Optimization) -> list[Any]:
    return [optimization.schedule_state()["schedulers"], [id(each.scheduler) for each in optimization.schedulers]]


def _inner_schedulers(scheduler: Any) -> list[graph.Edge]:
    return [(None, None, each) for each in vars(scheduler).get("_schedulers", ())]


def _scaled(value: Any, factor: float) -> Any:
    """With the numbers in it multiplied, and the rates of a scheduler."""
    if type(value) is float:
        return value * factor
    if type(value) in (list, tuple):
        return type(value)(_scaled(each, factor) for each in value)
    if type(value) is dict:
        return {key: _scaled(each, factor) for key, each in value.items()}
    own = graph.attributes(value)
    own.update({name: _scaled(own[name], factor) for name in own.keys() & _RATES_OF_A_SCHEDULER})
    return value


def _coming_rates(optimization: Optimization, space: SearchSpace, values: SearchedValues, steps: int) -> list[float]:
    """The real rates now, and after each of some steps of the schedulers."""
    schedulers = [each.scheduler for each in optimization.schedulers]
    rates = []
    for _ in range(steps + 1):
        scheduled = space.scheduled(values, optimization)
        for each in optimization.groups:
            rates.append(float((each | scheduled.used(optimization.optimizers, each, 0)).get("lr", 0)))
        # `Group.step_scheduler` gives SWALR its own rate.
        for scheduler in (each for each in schedulers if steps and not isinstance(each, ReduceLROnPlateau | SWALR)):
            with suppress(Exception):  # some refuse to go past their last step
                scheduler.step()
    return rates


def _agree(one: tuple[list[float], list[Any]], other: tuple[list[float], list[Any]]) -> bool:
    if len(one[0]) != len(other[0]) or not same_deep(one[1], other[1]):
        return False
    return all(math.isclose(first, second, rel_tol=1e-5) for first, second in zip(one[0], other[0], strict=True))
