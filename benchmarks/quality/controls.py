"""What a swarm must match: one model with all its samples, untuned, tuned, and tuned with every aid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.quality import grid, large_batch, store
from benchmarks.quality.models import Learner, MomentumLearner
from benchmarks.quality.setups import Setup
from benchmarks.quality.task import Clock, Options, Outcome
from benchmarks.quality.training import on_both_splits
from lightning_particles import LogUniform

TUNED, STRONG, UNTUNED = "tuned", "strong", "untuned"
TUNINGS = {False: "tuning", True: "strong tuning"}
# No reported fit has this seed, so the choice cannot have favoured one.
TUNING_SEED = 999
ADAMW_DEFAULTS = {"lr": 1e-3, "weight_decay": 1e-2}


@dataclass(frozen=True)
class Tuning:
    """`tried` has each rate and decay with its loss on the fitness data, the best first."""

    tried: Sequence[Sequence[float]]
    cpu_seconds: float

    @property
    def setting(self) -> dict[str, float]:
        return {"lr": self.tried[0][0], "weight_decay": self.tried[0][1]}

    def __str__(self) -> str:
        rate, decay, _ = self.tried[0]
        return f"rate {rate:g} and decay {decay:g}, the best of {len(self.tried)} fits in {self.cpu_seconds:.0f} s."


def tuning(setup: Setup, options: Options, strong: bool) -> Tuning:
    """The strong control may go to twice the highest rate, which its warm-up allows."""
    rates, decays = setup.space["lr"], setup.space["weight_decay"]

    def cost_of(lr: float, weight_decay: float) -> float:
        model = setup.model(options, TUNING_SEED, lr=lr, weight_decay=weight_decay)
        return large_batch.train(model, setup, options, strong)

    def tune() -> dict[str, Any]:
        clock = Clock()
        setup.load(options)
        with clock.running():
            if options.quick:
                tried = [[rates.high / 10, decays.high / 10, cost_of(rates.high / 10, decays.high / 10)]]
            else:
                tried = grid.tried(cost_of, LogUniform(rates.low, 2 * rates.high) if strong else rates, decays)
        return asdict(Tuning(tried, clock.cpu_seconds))

    path = store.folder_of(setup.name, options, both_splits=True) / f"{TUNINGS[strong]}.json"
    return Tuning(**store.kept_json(path, tune))


def tuned(setup: Setup, options: Options, seed: int, strong: bool) -> Outcome:
    """The time is one fit's, without the tuning."""
    found = tuning(setup, options, strong)
    return replace(_fit(setup, options, seed, found.setting, strong), note=str(found))


def untuned(setup: Setup, options: Options, seed: int) -> Outcome:
    """AdamW as it comes, also in place of SGD."""
    with_adamw = replace(setup, learner=Learner) if setup.learner is MomentumLearner else setup
    return _fit(with_adamw, options, seed, ADAMW_DEFAULTS, strong=False)


def _fit(setup: Setup, options: Options, seed: int, setting: Mapping[str, float], strong: bool) -> Outcome:
    data, clock = setup.load(options), Clock()
    model = setup.model(options, seed, **setting)
    with clock.running():
        large_batch.train(model, setup, options, strong)
    return on_both_splits(model.eval(), data, clock)
