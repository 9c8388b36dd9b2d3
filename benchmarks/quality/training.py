"""Fits a plain model or a swarm under the same Trainer, and times it."""

from __future__ import annotations

import logging
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.quality.data import Data, Pair
from benchmarks.quality.models import Classifier, mlp
from benchmarks.quality.task import PARTICLES, Outcome
from lightning_particles import SwarmModule
from lightning_particles.fit.settings import DEFAULT_INTERVAL

BATCH_SIZE = 64


class ShuffledBatches:
    """Indexes whole batches, as the swarm does. A DataLoader would slow the controls by fetching sample by sample."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    def __len__(self) -> int:
        return len(self.pair[0]) // BATCH_SIZE

    def __iter__(self) -> Iterator[list[Tensor]]:
        for rows in torch.randperm(len(self.pair[0])).split(BATCH_SIZE)[: len(self)]:
            yield [each.index_select(0, rows) for each in self.pair]


class KeepBest(Callback):
    """Gives a plain model what the swarm has: the best weights that it ever scored, kept without touching the disk."""

    def __init__(self, monitor: str, mode: str) -> None:
        self.monitor, self.sign, self.cost = monitor, 1 if mode == "min" else -1, math.inf
        self.weights: dict[str, Tensor] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cost = self.sign * float(trainer.callback_metrics[self.monitor])
        if cost < self.cost:
            self.cost, self.weights = cost, {name: each.clone() for name, each in pl_module.state_dict().items()}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.weights:
            pl_module.load_state_dict(self.weights)


def quiet_trainer(steps: int, **options: Any) -> Trainer:
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator="cpu", max_steps=steps, num_sanity_val_steps=0, **{"devices": 1, **silent, **options})


def select_plain(model: Classifier, data: Data, fitness: str = "val_loss", mode: str = "min") -> float:
    """Train the model, leave it with its best weights, and return their cost on the fitness data."""
    best = KeepBest(fitness, mode)
    _validating_trainer(model.steps, callbacks=[best]).fit(model, ShuffledBatches(data.train), _one_batch(data.fitness))
    return best.cost


def fit_plain(model: Classifier, data: Data, **selection: str) -> Outcome:
    start = time.perf_counter()
    select_plain(model, data, **selection)
    return reported(model, data, start)


def fit_swarm(model: Classifier, data: Data, **options: Any) -> Outcome:
    start = time.perf_counter()
    swarm = SwarmModule(model, PARTICLES, **options)
    loader = DataLoader(TensorDataset(*data.train), BATCH_SIZE, shuffle=True, drop_last=True)
    _validating_trainer(model.steps).fit(swarm, loader, _one_batch(data.fitness))
    return reported(swarm.best_module(), data, start)


@torch.no_grad()
def reported(model: Classifier, data: Data, start: float) -> Outcome:
    seconds = time.perf_counter() - start
    return Outcome(float(model.eval().score(*data.held_out)), seconds)


def prepare_process() -> None:
    """One thread, no chatter, and the lazy imports paid for before any method is timed."""
    torch.set_num_threads(1)
    # Dead units leave denormal moments, which would slow the longest runs most.
    torch.set_flush_denormal(True)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    pair = torch.randn(BATCH_SIZE, 2), torch.zeros(BATCH_SIZE, dtype=torch.int64)
    for fit in (fit_plain, fit_swarm):
        fit(Classifier(mlp(2, 2), steps=2), Data(pair, pair, pair))


def _validating_trainer(steps: int, **options: Any) -> Trainer:
    """A plain model is scored as often as a particle is."""
    interval = min(steps, DEFAULT_INTERVAL)
    return quiet_trainer(steps, val_check_interval=interval, check_val_every_n_epoch=None, **options)


def _one_batch(pair: Pair) -> DataLoader:
    return DataLoader([pair], batch_size=None)
