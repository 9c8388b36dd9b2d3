"""The default swarm on five networks, beside three ways to spend a budget without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import seed_everything
from torch import nn

from benchmarks.quality import data
from benchmarks.quality.models import Classifier, Regressor, Transformer, conv_net, mlp
from benchmarks.quality.task import PARTICLES, Options, Outcome, Results, Target, Task, lead
from benchmarks.quality.training import fit_plain, fit_swarm

BEST_OF = f"the best of {PARTICLES}"


@dataclass(frozen=True)
class Setup:
    description: str
    load: Callable[[Options], data.Data]
    net: Callable[[], nn.Module]
    steps: int
    module: type[Classifier] = Classifier

    def model(self, options: Options, seed: int, longer: int = 1, **settings: float) -> Classifier:
        """One seed gives every method the same starting weights."""
        seed_everything(seed, verbose=False)
        return self.module(self.net(), options.steps(self.steps) * longer, **settings)


MNIST1D = Setup("MNIST-1D, MLP 40-64-64-10", data.mnist1d, partial(mlp, 40, 64, 64, 10), 1500)
FASHION = Setup("Fashion-MNIST at 14 by 14, MLP 196-48-10", data.fashion, partial(mlp, 196, 48, 10), 1500)
CONV = Setup("MNIST-1D, two convolutions with BatchNorm", data.mnist1d, conv_net, 400)
TRANSFORMER = Setup("Digits, one Transformer layer", data.digits, Transformer, 300)
REGRESSION = Setup(
    "Friedman's first problem, MLP 10-64-64-1", data.friedman, partial(mlp, 10, 64, 64, 1), 500, Regressor
)


def plain(setup: Setup, options: Options, seed: int, longer: int = 1) -> Outcome:
    loaded = setup.load(options)  # before seeding, since generating data reseeds
    return fit_plain(setup.model(options, seed, longer), loaded)


def swarm(setup: Setup, options: Options, seed: int, **arguments: Any) -> Outcome:
    loaded = setup.load(options)
    return fit_swarm(setup.model(options, seed), loaded, **arguments)


def _targets(gain: float | None, results: Results) -> list[Target]:
    if gain is not None:
        return [lead(results, "swarm", BEST_OF, gain)]
    difference, spread = results["swarm"].mean - results[BEST_OF].mean, results[BEST_OF].spread
    return [
        Target(f"not below {BEST_OF} by more than its sd, {spread:.2f}", f"{difference:+.2f}", difference >= -spread)
    ]


def _task(name: str, setup: Setup, gain: float | None = None, measure: str = "accuracy in %") -> Task:
    methods = {
        "one model": partial(plain, setup),
        f"one model, {PARTICLES} times the steps": partial(plain, setup, longer=PARTICLES),
        BEST_OF: partial(swarm, setup, rule=None),
        "swarm": partial(swarm, setup),
    }
    setting = f"{setup.description}, {setup.steps} steps, {PARTICLES} particles."
    return Task(name, setting, measure, methods, partial(_targets, gain), needs_fashion=setup is FASHION)


TASKS = [
    _task("mnist1d", MNIST1D, gain=1.5),
    _task("fashion", FASHION, gain=0.3),
    _task("conv", CONV),
    _task("transformer", TRANSFORMER),
    _task("regression", REGRESSION, measure="R² in %"),
]
