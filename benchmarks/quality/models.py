"""Ordinary LightningModules, which know nothing of the swarm, and their networks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.quality.data import Pair

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    return mse_loss(outputs, targets) if targets.is_floating_point() else cross_entropy(outputs, targets)


def error_of(outputs: Tensor, targets: Tensor) -> float:
    """A hundred times the RMSE, or the share of wrong classes."""
    wrong = mse_loss(outputs, targets).sqrt() if targets.is_floating_point() else outputs.argmax(1) != targets
    return 100 * float(wrong.float().mean())


class Learner(LightningModule):
    """AdamW under a cosine schedule. The optimizer is fused, which is the quickest for a single model too."""

    def __init__(self, net: nn.Module, steps: int, lr: float = 1e-2, weight_decay: float = 1e-2) -> None:
        super().__init__()
        self.net, self.steps = net, steps
        self._optimizer_arguments = {"lr": lr, "weight_decay": weight_decay}

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: Pair, batch_idx: int) -> Tensor:
        return loss_of(self.net(batch[0]), batch[1])

    def validation_step(self, batch: Pair, batch_idx: int) -> None:
        self.log("val_loss", loss_of(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.net.parameters(), **self._optimizer_arguments, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Tunable(Learner):
    """An MLP with two hidden layers, built from the five names that the study searches."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        steps: int,
        lr: float = 1e-2,
        weight_decay: float = 1e-2,
        dropout: float = 0.1,
        width: int = 64,
        activation: str = "relu",
    ) -> None:
        def between() -> list[nn.Module]:
            return [ACTIVATIONS[activation](), nn.Dropout(dropout)]

        super().__init__(mlp(inputs, width, width, outputs, between=between), steps, lr, weight_decay)
        self.save_hyperparameters()


class OffsetClassifier(Learner):
    """Predicts with an offset on the logits that the training loss never sees, and is judged by macro-F1."""

    def __init__(self, net: nn.Module, steps: int, offset: Tensor) -> None:
        super().__init__(net, steps)
        self.offset = nn.Parameter(offset, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) + self.offset

    def f1(self, x: Tensor, y: Tensor) -> Tensor:
        classes = torch.arange(len(self.offset))
        said, true = self(x).argmax(1, keepdim=True) == classes, y[:, None] == classes
        return 100 * (2 * (said & true).sum(0) / (said.sum(0) + true.sum(0)).clamp(min=1)).mean()

    def validation_step(self, batch: Pair, batch_idx: int) -> None:
        self.log("val_f1", self.f1(*batch))


def mlp(*widths: int, between: Callable[[], list[nn.Module]] = lambda: [nn.ReLU()]) -> nn.Module:
    hidden = [layer for pair in pairwise(widths[:-1]) for layer in (nn.Linear(*pair), *between())]
    return nn.Sequential(*hidden, nn.Linear(*widths[-2:]))


def conv_net() -> nn.Module:
    """For MNIST-1D's 40 samples."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 40)),
        *(nn.Conv1d(1, 16, 5, stride=2), nn.BatchNorm1d(16), nn.ReLU()),
        *(nn.Conv1d(16, 16, 3, stride=2), nn.BatchNorm1d(16), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(16 * 8, 10),
    )


class Recurrent(nn.Module):
    """A GRU that reads MNIST-1D's 40 samples eight at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.unflatten(1, (5, 8)))[0][:, -1])
