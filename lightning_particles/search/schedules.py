"""What a scheduler makes of a searched rate.

The particles' schedulers all run with one rate, and each particle multiplies the result. That is exact unless the
scheduler has a rate of its own, such as a floor or a fixed peak. `Unscaled` holds that part.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_particles.replica.optimizers import Optimization
from lightning_particles.search.values import SearchedValues, Setting

# A parameter group, as the places of its optimizer and of itself.
Place = tuple[int, int]
_PLATEAU_STEPS = 256
_ROUNDING = 1e-7


@dataclass(frozen=True)
class Course:
    """The rate of one parameter group at each step of one scheduler.

    Attributes:
        floor: The `min_lr` of a `ReduceLROnPlateau`, without which the rates were taken.
        is_whole: Whether the rates reach to the end of the fit.
        is_counted: Whether the scheduler's `last_epoch` tells the step.
    """

    rates: np.ndarray
    floor: float
    is_whole: bool
    is_counted: bool


def courses(module: Any, optimization: Optimization, steps: Mapping[str, float], most: int) -> dict[Any, Course]:
    """Run each scheduler alone, which spends it. `steps` has the fit's length for each interval."""
    found = {}
    for position, config in enumerate(optimization.schedulers):
        scheduler: Any = config.scheduler
        groups, is_plateau = scheduler.optimizer.param_groups, isinstance(scheduler, ReduceLROnPlateau)
        floors = list(scheduler.min_lrs) if is_plateau else [0.0] * len(groups)
        _lift_floor(scheduler)
        length = _PLATEAU_STEPS if is_plateau else steps[config.interval]
        rates = [[float(each["lr"]) for each in groups]]
        with suppress(Exception):  # some refuse to go past their last step
            for _ in range(int(min(length, most))):
                module.lr_scheduler_step(scheduler, 1.0 if is_plateau else None)
                rates.append([float(each["lr"]) for each in groups])
        is_whole = length <= most or len(rates) <= most
        is_alone = sum(each.scheduler.optimizer is scheduler.optimizer for each in optimization.schedulers) == 1
        is_counted = is_alone and getattr(scheduler, "last_epoch", None) in (len(rates) - 1, len(rates))
        for place, column in enumerate(np.array(rates).T):
            key = position, (optimization.optimizers.index(scheduler.optimizer), place)
            found[key] = Course(column, floors[place], is_whole, is_counted)
    return found


@dataclass(frozen=True)
class Unscaled:
    """The parts of a schedule that stay as they are when the rate changes, by scheduler and parameter group.

    Attributes:
        offsets: What is left of the rate at each step if the searched one is 0.
        floors: The lowest rate, and the first one for a searched value of 1.
    """

    offsets: dict[tuple[int, Place], np.ndarray] = field(default_factory=dict)
    floors: dict[tuple[int, Place], tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.offsets or self.floors)

    def lift_floors(self, optimization: Optimization) -> None:
        """`corrections` puts each particle's own in their place."""
        for position, _ in self.floors:
            _lift_floor(optimization.schedulers[position].scheduler)

    def corrections(
        self, searched: SearchedValues, optimization: Optimization, base: float
    ) -> dict[Setting, list[float]]:
        """Further factors, which give the right rates until a scheduler steps. It was built for the value `base`."""
        settings = {}
        for key in self.offsets | self.floors:
            position, (owner, place) = key
            group = optimization.optimizers[owner].param_groups[place]
            rate, factors = float(group["lr"]), searched.columns(optimization.optimizers, group).get("lr")
            if not rate or not factors:
                continue
            if key in self.floors:
                floor, first = self.floors[key]
                rates = [max(rate * each, min(floor, first * base * each)) for each in factors]
            else:
                step = optimization.schedulers[position].scheduler.last_epoch
                offset = float(self.offsets[key][min(step, len(self.offsets[key]) - 1)])
                rates = [max(0.0, offset + (rate - offset) * each) for each in factors]
            # No binding has a setting that spares the group which it names.
            own = Setting("lr", frozenset({(owner, place)}), spared=frozenset({(owner, place)}))
            settings[own] = [new / (rate * old) if old else 1.0 for new, old in zip(rates, factors, strict=True)]
        return settings


def unscaled(
    values: Sequence[float], builds: Sequence[Mapping[Any, Course]], reached: frozenset[Place]
) -> Unscaled | None:
    """From the courses of builds with these values of a rate. None if the rates do not follow it in a straight line."""
    found = Unscaled()
    if any(each.keys() != builds[0].keys() for each in builds):
        return None
    for key, first in builds[0].items():
        own = [each[key] for each in builds]
        if any(len(each.rates) != len(first.rates) for each in own):
            return None
        if key[1] not in reached:
            if not all(_close(each.rates, first.rates) and each.floor == first.floor for each in own):
                return None
            continue
        slope = (own[1].rates - first.rates) / (values[1] - values[0])
        offset = first.rates - slope * values[0]
        if not all(_close(each.rates, offset + slope * value) for each, value in zip(own, values, strict=True)):
            return None
        if not _close(first.rates, slope * values[0]):
            if not (first.is_whole and first.is_counted):
                return None
            found.offsets[key] = offset
        if not _close(np.array([each.floor for each in own]), first.floor * np.array(values) / values[0]):
            if any(each.floor != first.floor for each in own):
                return None
            found.floors[key] = first.floor, float(slope[0])
    return found


def _close(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(np.allclose(one, other, rtol=_ROUNDING, atol=1e-3 * _ROUNDING * float(np.abs(one).max())))


def _lift_floor(scheduler: Any) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.min_lrs, scheduler.eps = [0.0] * len(scheduler.min_lrs), 0.0
