"""What a per-particle learning rate, a metric and own batches add to a gradient step."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.speed.agreement import agreement
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import batches_for, medians, time_rows
from benchmarks.speed.workloads import CLASSES, MEDIUM, Batch, Classifier
from lightning_particles import LogUniform


class ClassifierWithAccuracy(Classifier):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, y = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y)
        self.accuracy(logits, y)
        self.log("train_loss", loss)
        self.log("train_accuracy", self.accuracy)
        return loss


def extras(options: Options) -> Table:
    steps = options.steps(100)
    fit = partial(swarm_fit, MEDIUM, steps, options.device)
    rate, metric = "a per-particle learning rate", "one torchmetrics accuracy"
    contenders = {
        "plain": fit,
        rate: partial(fit, search={"lr": LogUniform(1e-4, 1e-2)}),
        metric: partial(fit, module=ClassifierWithAccuracy),
    }
    timings = medians(contenders, options.repeats)
    added = [
        Row(f"added by {name}", 100 * (timings[name].step / timings["plain"].step - 1), "%") for name in (rate, metric)
    ]
    rows = [*time_rows(timings), *added, agreement(MEDIUM, [timings["plain"], timings[metric]])]
    note = f"{steps} steps. The metric is called and logged in every step, and must leave the weights as they were."
    return Table(f"Extras in the step on {MEDIUM}", rows, note)


def own_batches(options: Options) -> Table:
    steps = options.steps(100)
    fit = partial(swarm_fit, MEDIUM, steps, options.device, loader=MEDIUM.shuffled(batches_for(steps)))
    timings = medians({kind: partial(fit, batches=kind) for kind in ("shared", "own")}, options.repeats)
    ratio = Row("time with own batches over shared", timings["own"].step / timings["shared"].step)
    note = f"{steps} steps, both from a shuffling DataLoader over a TensorDataset."
    return Table(f"Own batches on {MEDIUM}", [*time_rows(timings), ratio], note)
