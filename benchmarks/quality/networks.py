"""An unknown rate and decay: the swarm beside the strongest ways to spend the same samples without it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality import controls, store
from benchmarks.quality.boosting import boosted
from benchmarks.quality.data import Data, fashion
from benchmarks.quality.models import loss_of
from benchmarks.quality.setups import BASIC, FLAT, PARTICLES, SETUPS, Setup
from benchmarks.quality.task import Clock, Options, Outcome, Rows, Task
from benchmarks.quality.training import fit_plain, fit_swarm, on_both_splits
from benchmarks.quality.trials import OTHER_START
from lightning_particles import PSO, PullToMean, ScheduleReplay, SwarmModule

SEARCH, NO_SEARCH, REPLAY = "search", "no search", "replay"
ISLANDS = 4
# Each particle has a start of its own, and keeps its own best weights.
APART = {"rule": None, "islands": PARTICLES}


def search(setup: Setup, options: Options, seed: int, **arguments: Any) -> Outcome:
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, {}, search=setup.space, **arguments)
    return replace(on_both_splits(fitted.best_module(), setup.load(options), clock), schedule=fitted.best_schedule)


def no_search(setup: Setup, options: Options, seed: int) -> Outcome:
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, controls.tuning(setup, options, strong=False).setting)
    return on_both_splits(fitted.best_module(), setup.load(options), clock)


def islands(setup: Setup, options: Options, seed: int) -> Outcome:
    """An island has at least two particles."""
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, {}, search=setup.space, islands=min(ISLANDS, setup.particles // 2))
    return on_both_splits(fitted.ensemble(), setup.load(options), clock)


def replay(setup: Setup, options: Options, seed: int) -> Outcome:
    """The search's schedule, in a plain fit from a new start with all the particles' samples."""
    data, clock = setup.load(options), Clock()
    schedule = store.rows_of(_task(setup), SEARCH, options, seed)[SEARCH].schedule
    model = setup.model(options, seed + OTHER_START, **schedule[-1][1])
    arguments = {"interval": setup.interval(options), "stopping": setup.stopping(options)}
    with clock.running():
        fit_plain(model, data, setup.pooled_batch_size, [ScheduleReplay(schedule)], **arguments)
    return on_both_splits(model.eval(), data, clock)


def pull_to_mean(setup: Setup, options: Options, seed: int) -> Rows:
    """It cannot search, since it only draws the values to the middle of their ranges. So it is given good ones."""
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, {"lr": 0.01, "weight_decay": 0.01}, rule=PullToMean())
    return {"PullToMean, rate 0.01": on_both_splits(fitted.best_module(), setup.load(options), clock)}


def independent(setup: Setup, options: Options, seed: int) -> Rows:
    """Models that never mix, stacked as the swarm's are. The last row trains anew with the search's best setting."""
    data, clock = setup.load(options), Clock()
    fitted = _fit(setup, options, seed, clock, {}, search=setup.space, **APART)
    rows = {"random search": on_both_splits(fitted.best_module(), data, clock)}
    picking = Clock(**vars(clock))
    with picking.running():
        members = _picked(fitted.ensemble().members, data)

    def mean_output(x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in members]).mean(0)

    rows["random search, greedy ensemble"] = on_both_splits(mean_output, data, picking)
    again = _fit(setup, options, seed, clock, fitted.best_hyperparameters, **APART)
    return rows | {f"ensemble of {PARTICLES} starts, tuned": on_both_splits(again.ensemble(), data, clock)}


def _fit(
    setup: Setup, options: Options, seed: int, clock: Clock, settings: Mapping[str, float], **arguments: Any
) -> SwarmModule:
    data = setup.load(options)
    model = setup.model(options, seed, **settings)
    with clock.running():
        return fit_swarm(model, data, setup.particles, setup.batch_size, setup.stopping(options), **arguments)


@torch.no_grad()
def _picked(models: Sequence[nn.Module], data: Data) -> list[nn.Module]:
    """Forward selection with replacement on the fitness data (Caruana et al., 2004), cut where it was best."""
    x, y = data.fitness
    outputs, picks, costs = torch.stack([model.eval()(x) for model in models]), [], []
    for count in range(1, len(models) + 1):
        means = (outputs[picks].sum(0) + outputs) / count
        cost, pick = torch.stack([loss_of(mean, y) for mean in means]).nan_to_num(torch.inf).min(0)
        picks.append(int(pick))
        costs.append(float(cost))
    return [models[pick] for pick in picks[: costs.index(min(costs)) + 1]]


def _task(setup: Setup) -> Task:
    methods = {
        controls.TUNED: partial(controls.tuned, setup, strong=False),
        controls.STRONG: partial(controls.tuned, setup, strong=True),
        controls.UNTUNED: partial(controls.untuned, setup),
        SEARCH: partial(search, setup),
        NO_SEARCH: partial(no_search, setup),
        "islands": partial(islands, setup),
        "PSO": partial(search, setup, rule=PSO()),
        REPLAY: partial(replay, setup),
    }
    if setup.name in BASIC:
        methods |= {"independent": partial(independent, setup), "PullToMean": partial(pull_to_mean, setup)}
    if setup.name in FLAT:
        methods["gradient boosting"] = partial(boosted, setup)
    length = f"stopped early with a patience of {setup.patience}" if setup.patience else f"{setup.steps} steps"
    tunings = controls.TUNINGS
    return Task(
        setup.name,
        f"{setup.description}, {length}, {setup.particles} particles with batches of {setup.batch_size}.",
        setup.measure,
        methods,
        needs_fashion=setup.load is fashion,
        both_splits=True,
        tunings={name: partial(controls.tuning, setup, strong=strong) for strong, name in tunings.items()},
        needs={
            controls.TUNED: tunings[False],
            controls.STRONG: tunings[True],
            NO_SEARCH: tunings[False],
            REPLAY: SEARCH,
        },
    )


TASKS = [_task(setup) for setup in SETUPS.values()]
