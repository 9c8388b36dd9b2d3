"""Many local minima: gradient steps between swarm steps, beside either alone at equal evaluations."""

from __future__ import annotations

from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.quality.landscapes import Landscape, Point, ackley, rastrigin
from benchmarks.quality.task import Clock, Options, Outcome, Task
from benchmarks.quality.training import quiet_trainer
from lightning_particles import PSO, SwarmModule

PARTICLES, MOVES, STEPS_BETWEEN = 32, 100, 10
RESTARTS = {"gradient restarts, few and long": 1, "gradient restarts, many and short": MOVES}


def evaluations(moves: int) -> int:
    """For each particle: every gradient step, every scoring, and the start. A gradient comes free with its value."""
    return moves * (STEPS_BETWEEN + 1) + 1


def hybrid(landscape: Landscape, options: Options, seed: int) -> Outcome:
    clock, steps = Clock(), _moves(options) * STEPS_BETWEEN
    with clock.running():
        swarm = _swarm(landscape, seed, every_n_steps=STEPS_BETWEEN, fitness_batches=1)
        quiet_trainer(steps).fit(swarm, DataLoader(TensorDataset(torch.zeros(steps))))  # the loss reads no data
    return clock.outcome(swarm.best_fitness)


def pso_alone(landscape: Landscape, options: Options, seed: int) -> Outcome:
    clock = Clock()
    with clock.running():
        swarm = _swarm(landscape, seed, gradient=False)
        quiet_trainer(evaluations(_moves(options)) - 1).fit(swarm)
    return clock.outcome(swarm.best_fitness)


def restarts(landscape: Landscape, options: Options, seed: int, rounds: int) -> Outcome:
    """Plain PyTorch, with all the starts in one batch. The lowest value ever seen counts."""
    clock, optimum, lowest = Clock(), landscape.optimum(seed), torch.inf
    rounds = min(rounds, _moves(options))
    # Another stream than the optimum's, or the first start would lie in line with it.
    generator = torch.Generator().manual_seed(seed + 2**20)
    x = (2 * torch.rand(PARTICLES * rounds, landscape.dimensions, generator=generator) - 1) * landscape.limit
    with clock.running():
        for _ in range(evaluations(_moves(options)) // rounds):
            heights = landscape.function(x.requires_grad_() - optimum)
            (gradient,) = torch.autograd.grad(heights.sum(), x)
            lowest = min(lowest, float(heights.detach().min()))
            x = (x.detach() - landscape.lr * gradient).clamp(-landscape.limit, landscape.limit)
    return clock.outcome(lowest)


def _moves(options: Options) -> int:
    return 2 if options.quick else MOVES


def _swarm(landscape: Landscape, seed: int, **arguments: object) -> SwarmModule:
    model = Point(landscape, landscape.optimum(seed))
    return SwarmModule(model, PARTICLES, rule=PSO.classic(), **landscape.swarm_arguments(seed), **arguments)


def _task(name: str, landscape: Landscape) -> Task:
    methods = {label: partial(restarts, landscape, rounds=rounds) for label, rounds in RESTARTS.items()}
    methods |= {"PSO alone": partial(pso_alone, landscape), "PSO with gradient steps": partial(hybrid, landscape)}
    setting = (
        f"Shifted, {landscape.dimensions}-D, in ±{landscape.limit:g}; `PSO.classic()` with {PARTICLES} particles, SGD "
        f"at {landscape.lr:g}, {STEPS_BETWEEN} steps between moves; {PARTICLES * evaluations(MOVES):,} evaluations."
    )
    return Task(name, setting, "lowest value", methods, seeds=7, by_median=True)


TASKS = [_task("rastrigin", Landscape(rastrigin, 20, 5.12, 0.002)), _task("ackley", Landscape(ackley, 20, 32.0, 0.1))]
