"""What it costs to watch callbacks, and to run their copies on every particle."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.table import Table
from benchmarks.speed.timing import Timing, medians, time_rows
from benchmarks.speed.workloads import MEDIUM


def _counts(trainer: Any, module: Any, *_: Any) -> None:
    module.log("step", float(trainer.global_step))


def _reads(trainer: Any, module: Any, *_: Any) -> None:
    module.log("norm", next(module.parameters()).detach().norm())


def _sets_the_rate(trainer: Any, module: Any, *_: Any) -> None:
    trainer.optimizers[0].param_groups[0]["lr"] *= 0.999


def _clamps(trainer: Any, module: Any, *_: Any) -> None:
    next(module.parameters()).data.clamp_(-10, 10)


def callback_costs(options: Options) -> Table:
    steps = options.steps(100)

    def fit(hook: Any) -> Timing:
        stock = EarlyStopping("train_loss", strict=False)
        own = [LambdaCallback(on_train_batch_end=hook)] if hook else []
        return swarm_fit(MEDIUM, steps, options.device, callbacks=[stock, *own])

    hooks = {
        "a stock callback": None,
        "one that logs without the model": _counts,
        "one that reads a weight": _reads,
        "one that sets the rate": _sets_the_rate,
        "one that clamps a weight": _clamps,
    }
    timings = medians({name: partial(fit, hook) for name, hook in hooks.items()}, options.repeats)
    note = f"{steps} steps. Each callback runs after every batch, and so does the one that times them."
    return Table(f"Callbacks on {MEDIUM}", time_rows(timings), note)
