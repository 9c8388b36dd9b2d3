"""A metric with no gradient: the swarm moves a logit offset for macro-F1 while gradients train the network."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from lightning.pytorch import seed_everything

from benchmarks.quality.data import long_tailed_fashion
from benchmarks.quality.models import OffsetClassifier, mlp
from benchmarks.quality.task import Clock, Options, Outcome, Task
from benchmarks.quality.training import fit_plain, fit_swarm
from lightning_particles import PSO

PARTICLES, STEPS = 8, 1500
SELECTION = {"fitness": "val_f1", "mode": "max"}
OFFSET_BOUNDS = (-3.0, 3.0)


def _model(options: Options, seed: int, log_prior: bool = False) -> OffsetClassifier:
    counts = long_tailed_fashion(options).train[1].bincount()
    seed_everything(seed, verbose=False)
    offset = -(counts / counts.sum()).log() if log_prior else torch.zeros(len(counts))
    return OffsetClassifier(mlp(196, 48, 10), options.steps(STEPS), offset)


def plain(options: Options, seed: int, log_prior: bool) -> Outcome:
    data, model, clock = long_tailed_fashion(options), _model(options, seed, log_prior), Clock()
    with clock.running():
        fit_plain(model, data, **SELECTION)
    return clock.outcome(float(model.f1(*data.held_out)))


def swarm(options: Options, seed: int, **arguments: Any) -> Outcome:
    data, model, clock = long_tailed_fashion(options), _model(options, seed), Clock()
    configs = {"offset": {"operational": True, "bounds": OFFSET_BOUNDS}}
    with clock.running():
        fitted = fit_swarm(model, data, PARTICLES, param_config=configs, **SELECTION, **arguments)
    return clock.outcome(float(fitted.best_module().f1(*data.held_out)))


TASKS = [
    Task(
        "long-tail",
        f"Fashion-MNIST with training classes at 50 to 1, MLP 196-48-10, {STEPS} steps, {PARTICLES} particles. "
        "Every method selects by macro-F1 on balanced data.",
        "macro-F1 in %",
        {
            "gradient alone": partial(plain, log_prior=False),
            "the log-prior correction": partial(plain, log_prior=True),
            "PSO": partial(swarm, rule=PSO()),
            "swarm": swarm,
        },
        needs_fashion=True,
    )
]
