"""How the particles were trained, so that one plain model can be trained in the same way."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from lightning_particles.fit.feed import Feed
from lightning_particles.fit.island import Island
from lightning_particles.fit.result import IslandResult, Rates
from lightning_particles.population.keys import derive
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.rules.view import Pace
from lightning_particles.steps.group import Group

# Beyond this many changes the smallest ones go, so that a checkpoint does not grow with the length of a fit.
_MOST_CHANGES = 1024


def begin(islands: Sequence[Island], feed: Feed, pace: Pace) -> None:
    """Note the Trainer's settings. Unless the fit resumes, its steps count on from those of the fit before."""
    trainer = feed.trainer
    earlier_steps = max(each.result.scores.get("step", 0) for each in islands) - trainer.global_step
    algorithm = trainer.gradient_clip_algorithm
    common = {
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": algorithm and algorithm.value,
        "precision": trainer.precision,
        "device": feed.world.device.type,
        "limit_val_batches": trainer.limit_val_batches,
        "own_batches": feed.loader is not None and feed.loader.has_own_batches(),
        "horizon": pace.horizon,
        "fitness_key": derive(feed.seed, "fitness batches"),
    }
    for island in islands:
        bases = {name: each.base for name, each in island.space.bindings.items() if each.settings}
        own_rates = feed.resumed and island.result.training.get("own_rates", False)
        island.result.training = common | {"bases": bases, "own_rates": own_rates}
        if not feed.resumed:
            island.result.earlier_steps = earlier_steps


class RateRecorder:
    """Writes the changes of each group's rates and other numeric settings, as the user's code made them."""

    def __init__(self, islands: Sequence[Island]) -> None:
        self._islands = islands
        self._known: dict[str, tuple[Rates, dict[Any, Any]]] = {}

    def note(self, global_step: int) -> None:
        """Before a gradient step."""
        for group, results in _by_group(self._islands):
            rates = results[0].rates
            known, earlier = self._known.get(group.name, (None, {}))
            if known is not rates:
                earlier = {key: value for _, changes in rates for key, value in changes.items()}
            now = dict(_numeric_settings(group.shown))
            if changes := {key: value for key, value in now.items() if earlier.get(key) != value}:
                rates = _thinned((*rates, (global_step + results[0].earlier_steps, changes)))
                for result in results:
                    result.rates = rates
            self._known[group.name] = rates, now


def share_rates(islands: Sequence[Island]) -> None:
    """A rank without a particle of some group has not seen what the model's own code did. This is collective."""
    for group, results in _by_group(islands):
        if group.shard.total > 1 and _teams_differ(group):
            for result in results:
                result.training = result.training | {"own_rates": True}
        if not all(group.shard.rows_by_rank):
            rates = group.world.share_object(results[0].rates, group.shard.owner(0))
            for result in results:
                result.rates = rates


def _teams_differ(group: Group) -> bool:
    optimizations = [group.particles.optimizations[row] for row in group.particles.leads]
    # While a backend is open, only the first particle's settings are up to date.
    current = optimizations[:1] if group.together and group.execution.backend else optimizations
    own = [list(_numeric_settings(each)) for each in current]
    settings = [each for told in group.world.gather_objects(own) for each in told]
    return any(each != settings[0] for each in settings)


def _by_group(islands: Sequence[Island]) -> Iterator[tuple[Group, list[IslandResult]]]:
    for group, members in groupby(islands, lambda island: island.group):
        yield group, [each.result for each in members]


def _numeric_settings(optimization: Optimization) -> Iterator[tuple[tuple[int, str], Any]]:
    for place, settings in enumerate(optimization.groups):
        for key, value in settings.items():
            if isinstance(value, float) or (key == "lr" and isinstance(value, int | Tensor)):
                yield (place, key), float(value)
            elif type(value) is tuple and all(isinstance(each, float) for each in value):
                yield (place, key), tuple(map(float, value))


def _thinned(rates: Rates) -> Rates:
    """Of every second change, the smaller half waits for the next one. A cut of the rate thus keeps its step."""
    if len(rates) <= _MOST_CHANGES:
        return rates
    values: dict[Any, Any] = {}
    sizes = []
    for _, changes in rates:
        sizes.append(max(_distance(values.get(key, 0.0), value) for key, value in changes.items()))
        values |= changes
    candidates = sorted(range(1, len(rates) - 1, 2), key=sizes.__getitem__)
    dropped = set(candidates[: len(candidates) // 2])
    return tuple(
        (step, rates[place - 1][1] | changes if place - 1 in dropped else changes)
        for place, (step, changes) in enumerate(rates)
        if place not in dropped
    )


def _distance(old: Any, new: Any) -> float:
    old, new = (sum(each) if isinstance(each, tuple) else each for each in (old, new))
    return abs(new - old) / (max(abs(old), abs(new)) or 1.0)
