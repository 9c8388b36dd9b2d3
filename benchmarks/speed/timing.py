"""Clocks, the one Trainer that everybody gets, and running contenders in turn."""

from __future__ import annotations

import gc
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

import lightning as L
import torch
from torch import Tensor

from benchmarks.speed.table import Row

WARM_UP_STEPS = 3
T = TypeVar("T")


def prepare_process() -> None:
    """One thread, and no chatter between the tables."""
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def make_trainer(device: str, callbacks: Iterable[L.Callback], **options: Any) -> L.Trainer:
    settings = {
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(accelerator=device, callbacks=list(callbacks), **(settings | options))


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True)
class Timing:
    """Seconds for one step of the whole population and until the first has ended; final weights, a row a model."""

    step: float
    warm_up: float
    weights: Tensor | None = None


def batches_for(steps: int) -> int:
    """One batch more than is timed, so that the end of the epoch does not count."""
    return WARM_UP_STEPS + steps + 1


class Clock(L.Callback):
    """Create it before any set-up, which counts as the first step's. Outside a Trainer, `tick` before each step."""

    def __init__(self, device: str, steps: int) -> None:
        self._device, self._steps, self._marks = device, steps, [now(device)]

    def tick(self, step: int) -> None:
        if step in (1, WARM_UP_STEPS, WARM_UP_STEPS + self._steps):
            self._marks.append(now(self._device))

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.tick(batch_idx + 1)

    def timing(self, weights: Tensor | None = None) -> Timing:
        created, first, start, stop = self._marks
        return Timing((stop - start) / self._steps, first - created, weights)


def in_turn(contenders: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Alternate between the contenders, so that a busy spell of the machine hits all alike."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            gc.collect()
            results[name].append(contender())
    return results


def medians(contenders: Mapping[str, Callable[[], Timing]], repeats: int) -> dict[str, Timing]:
    """The time to the first step is the first run's, since later ones find their code compiled."""
    return {
        name: Timing(median(run.step for run in runs), runs[0].warm_up, runs[-1].weights)
        for name, runs in in_turn(contenders, repeats).items()
    }


def time_rows(timings: Mapping[str, Timing]) -> list[Row]:
    return [
        Row(f"{name} (first step after {each.warm_up:.2f} s)", 1e3 * each.step, "ms") for name, each in timings.items()
    ]
