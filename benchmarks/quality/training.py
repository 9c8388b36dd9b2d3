"""Fits a plain model or a swarm under the same Trainer."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.quality.data import Data, Pair
from benchmarks.quality.models import Learner, error_of, mlp
from benchmarks.quality.task import Clock, Outcome
from lightning_particles import SwarmModule

BATCH_SIZE, INTERVAL, MOST_EPOCHS = 64, 50, 1000


@dataclass(frozen=True)
class Stopping:
    """The arguments of `EarlyStopping`, for a fit with no set length."""

    patience: int
    min_delta: float = 0.0


class ShuffledBatches:
    """Indexes whole batches, as the swarm does. A DataLoader, or very short epochs, would slow the controls."""

    def __init__(self, pair: Pair, size: int, steps: int) -> None:
        self.pair, self.size, self.steps = pair, size, steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[Tensor]]:
        count = len(self.pair[0])
        order = torch.cat([torch.randperm(count) for _ in range(math.ceil(self.steps * self.size / count))])
        for rows in order.split(self.size)[: self.steps]:
            yield [each.index_select(0, rows) for each in self.pair]


class Best:
    """The weights with the lowest cost so far, kept without touching the disk."""

    def __init__(self) -> None:
        self.cost, self.weights = math.inf, {}

    def offer(self, cost: float, module: nn.Module) -> None:
        if cost < self.cost:
            self.cost, self.weights = cost, {name: each.clone() for name, each in changing_state(module).items()}

    def restore(self, module: nn.Module) -> nn.Module:
        module.load_state_dict(self.weights, strict=False)
        return module


class KeepBest(Best, Callback):
    """Gives a plain model what the swarm has: the best weights that it ever scored."""

    def __init__(self, monitor: str, mode: str) -> None:
        super().__init__()
        self.monitor, self.sign = monitor, 1 if mode == "min" else -1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.offer(self.sign * float(trainer.callback_metrics[self.monitor]), pl_module)


def changing_state(module: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` without frozen parameters."""
    frozen = {name for name, each in module.named_parameters() if not each.requires_grad}
    return {name: each for name, each in module.state_dict().items() if name not in frozen}


def quiet_trainer(steps: int, **options: Any) -> Trainer:
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator="cpu", max_steps=steps, num_sanity_val_steps=0, **{"devices": 1, **silent, **options})


def fit_plain(
    model: Learner,
    data: Data,
    batch_size: int = BATCH_SIZE,
    callbacks: Sequence[Callback] = (),
    fitness: str = "val_loss",
    mode: str = "min",
    interval: int = INTERVAL,
    stopping: Stopping | None = None,
) -> float:
    """Train the model, leave it with its best weights, and return their cost on the fitness data."""
    best, epoch = KeepBest(fitness, mode), len(data.train[0]) // batch_size if stopping else model.steps
    trainer = _validating_trainer(model.steps, stopping, interval, [best, *callbacks])
    trainer.fit(model, ShuffledBatches(data.train, batch_size, epoch), _one_batch(data.fitness))
    best.restore(model)
    return best.cost


def fit_swarm(
    model: Learner,
    data: Data,
    particles: int,
    batch_size: int = BATCH_SIZE,
    stopping: Stopping | None = None,
    **options: Any,
) -> SwarmModule:
    swarm = SwarmModule(model, particles, **options)
    loader = DataLoader(TensorDataset(*data.train), batch_size, shuffle=True, drop_last=True)
    _validating_trainer(model.steps, stopping).fit(swarm, loader, _one_batch(data.fitness))
    return swarm


@torch.no_grad()
def held_out_error(model: nn.Module, data: Data) -> float:
    return error_of(model.eval()(data.held_out[0]), data.held_out[1])


@torch.no_grad()
def on_both_splits(predict: Callable[[Tensor], Tensor], data: Data, clock: Clock) -> Outcome:
    splits = {name: error_of(predict(x), y) for name, (x, y) in data.splits.items()}
    return replace(clock.outcome(splits[data.split]), splits=splits)


@cache
def prepare_process() -> None:
    """One thread, no chatter, and the lazy imports paid for before any method is timed."""
    import optuna

    torch.set_num_threads(1)
    # Dead units leave denormal moments, which would slow the longest runs most.
    torch.set_flush_denormal(True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_particles"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    pair = torch.randn(BATCH_SIZE, 2), torch.zeros(BATCH_SIZE, dtype=torch.int64)
    data = Data(pair, pair, {"test": pair}, "test")
    fit_plain(Learner(mlp(2, 2), steps=2), data)
    fit_swarm(Learner(mlp(2, 2), steps=2), data, 2)


def _validating_trainer(
    steps: int, stopping: Stopping | None, interval: int = INTERVAL, callbacks: Sequence[Callback] = ()
) -> Trainer:
    options = {"val_check_interval": min(steps, interval), "check_val_every_n_epoch": None, "callbacks": [*callbacks]}
    if stopping is None:
        return quiet_trainer(steps, **options)
    options["callbacks"].append(EarlyStopping("val_loss", stopping.min_delta, stopping.patience))
    return quiet_trainer(-1, max_epochs=MOST_EPOCHS, **options)


def _one_batch(pair: Pair) -> DataLoader:
    return DataLoader([pair], batch_size=None)
