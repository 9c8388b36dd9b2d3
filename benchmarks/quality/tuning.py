"""An unknown learning rate and weight decay: one fit with `search=`, beside a plain fit for each of as many trials."""

from __future__ import annotations

import math
import time
from functools import partial

from benchmarks.quality.networks import FASHION, MNIST1D, Setup, swarm
from benchmarks.quality.task import PARTICLES, Options, Outcome, Results, Target, Task, lead
from benchmarks.quality.training import reported, select_plain
from lightning_particles import LogUniform

SPACE = {"lr": LogUniform(1e-4, 1e-1), "weight_decay": LogUniform(1e-4, 1.0)}
# Optuna's default of 10 would leave all the trials random, and TPE unused.
TPE_STARTUP_TRIALS = PARTICLES // 2
CONTROLS = ("random search", "Optuna's TPE")


def trials(setup: Setup, options: Options, seed: int, tpe: bool) -> Outcome:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    loaded, samplers = setup.load(options), optuna.samplers
    start = time.perf_counter()
    sampler = (
        samplers.TPESampler(n_startup_trials=TPE_STARTUP_TRIALS, seed=seed) if tpe else samplers.RandomSampler(seed)
    )
    study, best, lowest = optuna.create_study(sampler=sampler), None, math.inf
    for _ in range(PARTICLES):
        trial = study.ask()
        settings = {name: trial.suggest_float(name, each.low, each.high, log=True) for name, each in SPACE.items()}
        model = setup.model(options, seed, **settings)
        cost = select_plain(model, loaded)
        study.tell(trial, cost)
        if best is None or cost < lowest:
            best, lowest = model, cost
    return reported(best, loaded, start)


def _targets(results: Results) -> list[Target]:
    targets = []
    for control in CONTROLS:
        share = results["swarm"].seconds / results[control].seconds
        quicker = Target(f"at most 0.25 of the time of {control}", f"{share:.2f}", share <= 0.25)
        targets += [lead(results, "swarm", control, 0), quicker]
    return targets


def _task(name: str, setup: Setup) -> Task:
    methods = {
        CONTROLS[0]: partial(trials, setup, tpe=False),
        CONTROLS[1]: partial(trials, setup, tpe=True),
        "swarm": partial(swarm, setup, search=SPACE),
    }
    ranges = " and ".join(f"{key} from {each.low:g} to {each.high:g}" for key, each in SPACE.items())
    setting = (
        f"{setup.description}, {setup.steps} steps, {ranges}; {PARTICLES} particles or unpruned trials, "
        f"of which TPE draws the first {TPE_STARTUP_TRIALS} at random."
    )
    return Task(name, setting, "accuracy in %", methods, _targets, needs_fashion=setup is FASHION)


TASKS = [_task("tune-mnist1d", MNIST1D), _task("tune-fashion", FASHION)]
