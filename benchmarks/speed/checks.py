"""What a whole search pays when the user's code has to be checked, or repeated by every particle."""

from __future__ import annotations

from functools import partial
from statistics import median
from typing import Any

from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.speed.jobs import Job, warm_up
from benchmarks.speed.options import Options
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import in_turn
from benchmarks.speed.workloads import MEDIUM


def _logs_a_tensor(module: Any) -> None:
    module.log("norm", next(module.parameters()).detach().norm())


def _keeps_a_number(module: Any) -> None:
    module.norm = next(module.parameters()).detach().norm().item()


def _logs_a_number(trainer: Any, module: Any, *_: Any) -> None:
    module.log("norm", next(module.parameters()).detach().norm().item())


def _scales_the_rate(trainer: Any, *_: Any) -> None:
    trainer.optimizers[0].param_groups[0]["lr"] *= 0.999


def check_costs(options: Options) -> Table:
    warm_up(MEDIUM, options)
    search = Job(MEDIUM, options).search

    def with_callback(**hooks: Any) -> float:
        return search(callbacks=[LambdaCallback(**hooks)])

    contenders = {
        "no hook": search,
        "a validation hook that logs a tensor": partial(search, after_validation=_logs_a_tensor),
        "a validation hook that keeps a number": partial(search, after_validation=_keeps_a_number),
        "a callback that logs a number in each epoch": partial(with_callback, on_train_epoch_end=_logs_a_number),
        "a callback that logs a number in each batch": partial(with_callback, on_train_batch_end=_logs_a_number),
        "a callback that scales the rate in each epoch": partial(with_callback, on_train_epoch_end=_scales_the_rate),
        "a callback that scales the rate in each batch": partial(with_callback, on_train_batch_end=_scales_the_rate),
        "two islands, no hook": partial(search, islands=2),
        "two islands, a validation hook that keeps a number": partial(
            search, after_validation=_keeps_a_number, islands=2
        ),
    }
    seconds = {name: median(runs) for name, runs in in_turn(contenders, options.repeats).items()}
    rows = [Row(name, each / seconds["no hook"]) for name, each in seconds.items()]
    return Table(f"Checks in a search of {MEDIUM}", rows, f"Over the time with no hook, {seconds['no hook']:.1f} s.")
