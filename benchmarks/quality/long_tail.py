"""A metric with no gradient: the swarm moves a logit offset for macro-F1 while gradients train the network."""

from __future__ import annotations

from functools import partial

import torch
from lightning.pytorch import seed_everything

from benchmarks.quality.data import long_tailed_fashion
from benchmarks.quality.models import OffsetClassifier
from benchmarks.quality.networks import FASHION
from benchmarks.quality.task import PARTICLES, Options, Outcome, Results, Target, Task, lead
from benchmarks.quality.training import fit_plain, fit_swarm

SELECTION = {"fitness": "val_f1", "mode": "max"}
OFFSET_BOUNDS = (-3.0, 3.0)


def _model(options: Options, seed: int, log_prior: bool = False) -> OffsetClassifier:
    counts = long_tailed_fashion(options).train[1].bincount()
    seed_everything(seed, verbose=False)
    offset = -(counts / counts.sum()).log() if log_prior else torch.zeros(len(counts))
    return OffsetClassifier(FASHION.net(), options.steps(FASHION.steps), offset)


def plain(options: Options, seed: int, log_prior: bool) -> Outcome:
    return fit_plain(_model(options, seed, log_prior), long_tailed_fashion(options), **SELECTION)


def swarm(options: Options, seed: int) -> Outcome:
    configs = {"offset": {"operational": True, "bounds": OFFSET_BOUNDS}}
    return fit_swarm(_model(options, seed), long_tailed_fashion(options), param_config=configs, **SELECTION)


def _targets(results: Results) -> list[Target]:
    return [lead(results, "swarm", "gradient alone", 3), lead(results, "swarm", "the log-prior correction", 0)]


TASKS = [
    Task(
        "long-tail",
        f"{FASHION.description}, trained on classes at 50 to 1, {FASHION.steps} steps, {PARTICLES} particles. "
        "Every method selects by macro-F1 on balanced data.",
        "macro-F1 in %",
        {
            "gradient alone": partial(plain, log_prior=False),
            "the log-prior correction": partial(plain, log_prior=True),
            "swarm": swarm,
        },
        _targets,
        needs_fashion=True,
    )
]
