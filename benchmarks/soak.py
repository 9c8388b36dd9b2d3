"""Resident memory over a long fit with metrics, swarm steps and validation: `python -m benchmarks.soak`."""

from __future__ import annotations

import argparse
import sys
import time
from statistics import median
from typing import Any

import lightning as L
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.speed.features import ClassifierWithAccuracy
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.memory import resident_bytes, tensor_bytes
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import make_trainer, prepare_process
from benchmarks.speed.workloads import CLASSES, SMALL, Batch
from lightning_particles import PSO, SwarmModule

PARTICLES = 4
# Memory is read once an epoch. The first fifth of the readings is warm-up, while the allocator's pools fill.
EPOCHS, WARM_UP_EPOCHS = 50, 10
FLAT_MB = 2.0


class SoakModel(ClassifierWithAccuracy):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.val_accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        x, y = batch
        logits: Tensor = self.net(x)
        self.val_accuracy.update(logits, y)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_accuracy", self.val_accuracy)


class Gauge(L.Callback):
    def __init__(self) -> None:
        self.resident: list[float] = []
        self.tensors: list[float] = []

    def on_train_epoch_end(self, trainer: L.Trainer, *_: Any) -> None:
        # The census itself takes memory the first time, so it also runs once well before the readings that count.
        if trainer.current_epoch + 1 in (1, WARM_UP_EPOCHS, EPOCHS):
            self.tensors.append(tensor_bytes() / 1e6)
        self.resident.append(resident_bytes() / 1e6)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="500 steps in place of 10,000")
    batches = (500 if parser.parse_args().quick else 10_000) // EPOCHS
    prepare_process()
    print(describe_machine("cpu"), flush=True)

    gauge, start = Gauge(), time.perf_counter()
    swarm = SwarmModule(SoakModel(SMALL.start(0)), PARTICLES, rule=PSO(), seed=0)
    trainer = make_trainer("cpu", [gauge], max_epochs=EPOCHS)
    trainer.fit(swarm, SMALL.shuffled(batches), DataLoader(SMALL.dataset(128, seed=1), 64))

    settled = gauge.resident[WARM_UP_EPOCHS - 1 :]
    growth = Row("growth after warm-up", median(settled[-3:]) - median(settled[:3]), "MB", at_most=FLAT_MB)
    epochs = [1, *range(WARM_UP_EPOCHS, EPOCHS + 1, WARM_UP_EPOCHS)]
    rows = [
        *(Row(f"resident after {epoch * batches:,} steps", gauge.resident[epoch - 1], "MB") for epoch in epochs),
        Row("range after warm-up", max(settled) - min(settled), "MB"),
        growth,
        Row("growth of live tensors after warm-up", 1e3 * (gauge.tensors[-1] - gauge.tensors[-2]), "kB"),
    ]
    note = (
        f"{trainer.global_step:,} steps and {EPOCHS} validations in {time.perf_counter() - start:.0f} s, on the "
        f"{'vectorized' if swarm.vectorized else 'loop'} path. Warm-up is the first {WARM_UP_EPOCHS * batches:,} steps."
    )
    print(f"\n{Table(f'Memory of {PARTICLES} particles of {SMALL.network}, under PSO()', rows, note).markdown()}")
    return int(not growth.met)


if __name__ == "__main__":
    sys.exit(main())
