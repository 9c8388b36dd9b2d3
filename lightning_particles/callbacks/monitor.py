"""`SwarmMonitor`: how each species fares, and what its swarm steps do."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch
from torch import Tensor
from typing_extensions import override

from lightning_particles.callbacks.base import SwarmCallback, tag, writers
from lightning_particles.callbacks.health import Health
from lightning_particles.callbacks.paths import Paths
from lightning_particles.callbacks.sketch import Sketch, sketch
from lightning_particles.fit.report import Report
from lightning_particles.fit.settings import check_count
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.search.distributions import as_number
from lightning_particles.swarm.board import add_histogram, declare_metric


@dataclass
class _Watch:
    """What the monitor keeps for one island during one fit."""

    species: Report
    paths: Paths = field(default_factory=Paths)
    health: Health = field(default_factory=Health)
    positions: Sketch | None = None


class SwarmMonitor(SwarmCallback):
    """Logs each species' fitness, leader, diversity and moves, and warns of a collapse or of moves that keep hurting.

    Any logger gets the numbers. TensorBoard also gets histograms, pictures of the paths, and an HParams entry.

    Args:
        every_n_swarm_steps: Observe only one swarm step in this many. Each that is observed costs one more scoring.
    """

    def __init__(self, every_n_swarm_steps: int = 1) -> None:
        check_count("every_n_swarm_steps", every_n_swarm_steps)
        self.every_n_swarm_steps: int = int(every_n_swarm_steps)
        self._forget()

    def _forget(self) -> None:
        """The Trainer keeps its callbacks, which must not keep the population alive."""
        self._watches: list[_Watch] = []
        self._logged: dict[str, dict[str, float]] = {}
        self._observing = False
        self._observations = 0
        self._observed_step = self._drawn_step = -1

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        declare_metric(trainer, "swarm/best_fitness")

    @override
    def on_swarm_start(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._forget()
        self._watches = [_Watch(each) for each in species]
        if any(each.view for each in species):
            self._observe(trainer)

    @override
    def on_regrouped(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._watches = [_Watch(each) for each in species]

    @override
    def on_before_move(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._observing = species[0].moves % self.every_n_swarm_steps == 0
        if self._observing:
            self._observe(trainer)
            # Pictures are slow and large, so they come at doubling intervals.
            if self._observations.bit_count() == 1:
                self._draw(trainer)

    @override
    def on_after_move(self, trainer: Trainer, species: Sequence[Report]) -> None:
        if self._observing:
            _log(trainer, {watch.species.name: _effect_of_move(watch) for watch in self._watches})

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The last scoring comes after `on_train_end`."""
        if not self._watches:
            return
        if trainer.global_step != self._observed_step:
            self._observe(trainer)
        elif (standings := self._standings()) != self._logged:
            _log(trainer, standings)
        self._draw(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    def _observe(self, trainer: Trainer) -> None:
        """Log the latest scoring. This is collective."""
        self._observed_step = trainer.global_step
        self._logged = self._standings()
        self._observations += 1
        values = {name: dict(each) for name, each in self._logged.items()}
        for watch in self._watches:
            species = watch.species
            if not species.view:
                watch.positions = None
                continue
            watch.positions = sketch(species)
            for writer in writers(trainer):
                add_histogram(writer, tag(species.name, "fitness"), _alive(species.fitness), trainer.global_step)
            if watch.positions:
                values[species.name]["diversity"] = watch.positions.diversity
                if writers(trainer):
                    watch.paths.add(watch.positions)
        _log(trainer, values)

    def _standings(self) -> dict[str, dict[str, float]]:
        """Of each species, and of each of its islands if it has several."""
        species: dict[str, list[Report]] = {}
        for watch in self._watches:
            species.setdefault(watch.species.result.species, []).append(watch.species)
        values = {each.species.name: _standing([each.species]) for each in self._watches}
        values |= {name: _standing(islands) for name, islands in species.items()}
        if len(values) > 1:
            first = min((each.species for each in self._watches), key=_leading_cost)
            for name in values:
                values[name]["leads"] = float(first.view is not None and name in (first.name, first.result.species))
        return values

    def _draw(self, trainer: Trainer) -> None:
        # Older releases of TensorBoard come without Pillow.
        if self._drawn_step == trainer.global_step or not find_spec("PIL"):
            return
        self._drawn_step = trainer.global_step
        for watch in self._watches:
            for name, picture in watch.paths.pictures().items():
                for writer in writers(trainer):
                    writer.add_image(tag(watch.species.name, name), picture, trainer.global_step, dataformats="HWC")


def _leading_cost(island: Report) -> float:
    return island.view.leader.cost if island.view else math.inf


def _standing(islands: Sequence[Report]) -> dict[str, float]:
    first = min(islands, key=_leading_cost)
    scored = [each for each in islands if each.view]
    values = {"restarts": float(sum(each.deaths for each in islands))}
    view = first.view
    if view is None:
        return values
    sign = first.sign
    alive = _alive(torch.cat([each.fitness for each in islands]))
    fittest = min(scored, key=lambda each: each.view.best_particle.cost)
    values |= {
        "best_fitness": sign * min(each.view.best.cost for each in scored),
        "leader_fitness": sign * view.leader.cost,
        "mean_fitness": float(alive.mean()),
        "worst_fitness": sign * float((sign * alive).max()),
        "best_particle": float(fittest.view.best_particle.particle),
        "mean_leads": float(view.leader is not view.best_particle),
    }
    for name, ranges in first.space.ranges.items():
        numbers = [as_number(ranges, value) for each in scored for value in each.result.scores["values"][name]]
        values[f"search/{name}/leader"] = as_number(ranges, view.leader.hyperparameters[name])
        for label, pick in (("min", min), ("median", statistics.median_low), ("max", max)):
            values[f"search/{name}/{label}"] = pick(numbers)
    return values


def _effect_of_move(watch: _Watch) -> dict[str, float]:
    """This is collective. It leaves out restarted particles, whose jump is not the rule's doing."""
    species, before = watch.species, watch.positions
    if species.rule is None or species.view is None:
        return {}
    fitness = species.fitness_now()
    values = {"fitness_change": float((fitness - species.fitness).nanmean())}
    watch.health.check_move(species, species.fitness, fitness)
    after = sketch(species)
    if before and after and before.names == after.names:
        values["speed"] = after.length(after.points - before.points)
        watch.health.check_spread(species, before, after)
    return values


def _alive(fitness: Tensor) -> Tensor:
    return fitness[fitness.isfinite()]


def _log(trainer: Trainer, values: Mapping[str, Mapping[str, float]]) -> None:
    """Straight to the loggers, since `log_every_n_steps` would drop most swarm steps."""
    metrics = {
        tag(species, name): value
        for species, own in values.items()
        for name, value in own.items()
        if math.isfinite(value)
    }
    if metrics and trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
