"""The memory of 16 heads over a frozen backbone, beside one model's: `python -m benchmarks.backbone_memory`."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from typing import Any

import lightning as L

from benchmarks.speed.machine import describe_machine
from benchmarks.speed.memory import resident_bytes, tensor_bytes
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import make_trainer, prepare_process
from examples.frozen_backbone import BACKBONE, DigitClassifier, digit_loaders
from lightning_particles import PSO, SwarmModule

PARTICLES = 16


class Gauge(L.Callback):
    """The highest readings at the end of a batch."""

    tensors = resident = 0

    def on_train_batch_end(self, *_: Any) -> None:
        self.tensors = max(self.tensors, tensor_bytes())
        self.resident = max(self.resident, resident_bytes())


def measure(particles: int | None) -> tuple[int, int, int]:
    """The bytes of one model's weights, of all tensors in the fit, and resident. No particles means a plain fit."""
    prepare_process()
    train, validation, _ = digit_loaders(quick=True)
    before, gauge = tensor_bytes(), Gauge()
    model: L.LightningModule = DigitClassifier()
    weights = sum(each.nbytes for each in model.parameters())
    if particles:
        # The first batch ends with a swarm step, so the reading after the second includes the rule's state.
        model = SwarmModule(model, particles, rule=PSO(), batches="shared", every_n_steps=1, seed=0)
    make_trainer("cpu", [gauge]).fit(model, train, validation)
    return weights, gauge.tensors - before, gauge.resident


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.backbone_memory", description=__doc__).parse_args()
    print(describe_machine("cpu"), flush=True)
    # A new process for each, because resident memory remembers what ran before.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, swarm = pool.map_async(measure, [None, PARTICLES], chunksize=1).get(timeout=600)
    (weights, plain_tensors, plain_resident), (_, tensors, resident) = plain, swarm
    ratio = Row(f"all tensors of {PARTICLES} particles over one model's weights", tensors / weights, at_most=1.5)
    rows = [
        Row("one model's weights", weights / 1e6, "MB"),
        Row("all tensors, one model in a plain fit", plain_tensors / 1e6, "MB"),
        Row(f"all tensors, {PARTICLES} particles", tensors / 1e6, "MB"),
        ratio,
        Row("resident, one model in a plain fit", plain_resident / 1e6, "MB"),
        Row(f"resident, {PARTICLES} particles", resident / 1e6, "MB"),
        Row(f"resident, {PARTICLES} particles over one model", resident / plain_resident),
    ]
    note = (
        "Tensors are all distinct storages alive between steps, with gradients, optimizer and rule state. The caller "
        "keeps no reference to the model that it wrapped. Resident memory includes Python and the libraries."
    )
    print(f"\n{Table(f'Linear heads over a frozen {BACKBONE}', rows, note).markdown()}")
    return int(not ratio.met)


if __name__ == "__main__":
    sys.exit(main())
