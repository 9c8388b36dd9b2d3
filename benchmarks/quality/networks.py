"""An unknown rate and decay: the swarm beside the strongest ways to spend the same samples without it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.quality import large_batch
from benchmarks.quality.boosting import boosted
from benchmarks.quality.data import Data
from benchmarks.quality.models import error_of, loss_of
from benchmarks.quality.report import table
from benchmarks.quality.setups import FLAT, PARTICLES, SETUPS, Setup
from benchmarks.quality.task import Clock, Options, Outcome, Results, Rows, Task
from benchmarks.quality.training import fit_swarm, held_out_error
from benchmarks.quality.trials import RATE_AND_DECAY
from lightning_particles import PullToMean, SwarmModule

ISLANDS = 4
# Each particle has a start of its own, and keeps its own best weights.
APART = {"rule": None, "islands": PARTICLES}


def swarm(setup: Setup, options: Options, seed: int, **arguments: Any) -> Outcome:
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, {}, search=RATE_AND_DECAY, **arguments)
    model = fitted.ensemble() if "islands" in arguments else fitted.best_module()
    return clock.outcome(held_out_error(model, setup.load(options)))


def pull_to_mean(setup: Setup, options: Options, seed: int) -> Rows:
    """It cannot search, since it only draws the values to the middle of their ranges. So it is given good ones."""
    clock = Clock()
    fitted = _fit(setup, options, seed, clock, {"lr": 0.01, "weight_decay": 0.01}, rule=PullToMean())
    return {"PullToMean, rate 0.01": clock.outcome(held_out_error(fitted.best_module(), setup.load(options)))}


def independent(setup: Setup, options: Options, seed: int) -> Rows:
    """Models that never mix, stacked as the swarm's are. The last row trains anew with the search's best setting."""
    data, clock = setup.load(options), Clock()
    search = _fit(setup, options, seed, clock, {}, search=RATE_AND_DECAY, **APART)
    rows = {"random search": clock.outcome(held_out_error(search.best_module(), data))}
    picking = Clock(**vars(clock))
    with picking.running():
        members = _picked(search.ensemble().members, data)
    with torch.no_grad():
        outputs = torch.stack([member(data.held_out[0]) for member in members]).mean(0)
    rows["random search, greedy ensemble"] = picking.outcome(error_of(outputs, data.held_out[1]))
    again = _fit(setup, options, seed, clock, search.best_hyperparameters, **APART)
    return rows | {f"ensemble of {PARTICLES} starts, tuned": clock.outcome(held_out_error(again.ensemble(), data))}


def overview(results: Mapping[str, Results]) -> str:
    """Each row's error and time over the tuned model's, as geometric means over the tasks that have the row."""
    results = {name: each for name, each in results.items() if name in SETUPS and large_batch.TUNED in each}
    lines = []
    for row in dict.fromkeys(row for each in results.values() for row in each):
        pairs = {name: (each[row], each[large_batch.TUNED]) for name, each in results.items() if row in each}
        flat = [pair for name, pair in pairs.items() if name in FLAT]
        columns = [(flat, "mean"), *((pairs.values(), figure) for figure in ("mean", "seconds", "cpu_seconds"))]
        ratios = [[getattr(own, key) / getattr(control, key) for own, control in each] for each, key in columns]
        lines.append([row, *(f"{statistics.geometric_mean(each):.3f}" if each else "" for each in ratios)])
    header = ["method", "error, MLPs", "error, all", "wall time", "CPU time"]
    return f"### Over the tuned model, as geometric means\n\n{table(header, lines)}\n" if lines else ""


def _fit(
    setup: Setup, options: Options, seed: int, clock: Clock, settings: Mapping[str, float], **arguments: Any
) -> SwarmModule:
    data = setup.load(options)
    with clock.running():
        return fit_swarm(setup.model(options, seed, **settings), data, PARTICLES, setup.batch_size, **arguments)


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


def _task(name: str, setup: Setup) -> Task:
    methods = {
        "large batch": partial(large_batch.tuned, setup),
        "independent": partial(independent, setup),
        "PullToMean": partial(pull_to_mean, setup),
        "swarm": partial(swarm, setup),
        "islands": partial(swarm, setup, islands=ISLANDS),
    }
    if name in FLAT:
        methods["gradient boosting"] = partial(boosted, setup)
    setting = f"{setup.description}, {setup.steps} steps, {PARTICLES} particles with batches of {setup.batch_size}."
    return Task(name, setting, setup.measure, methods, needs_fashion=name == "fashion")


TASKS = [_task(name, setup) for name, setup in SETUPS.items()]
