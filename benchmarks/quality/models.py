"""Ordinary LightningModules, which know nothing of the swarm, and their networks."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler

from benchmarks.quality.data import Pair

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return mse_loss(outputs, targets)
    return cross_entropy(outputs.flatten(0, -2), targets.flatten())


def error_of(outputs: Tensor, targets: Tensor) -> float:
    """A hundred times the RMSE or the share of wrong classes; for a sequence of tokens, the perplexity."""
    if outputs.dim() == 3:
        return float(loss_of(outputs, targets).exp())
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
        optimizer = self.new_optimizer([each for each in self.net.parameters() if each.requires_grad])
        if (scheduler := self.new_scheduler(optimizer)) is None:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def new_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, **self._optimizer_arguments, fused=True)

    def new_scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        return CosineAnnealingLR(optimizer, self.steps)


class MomentumLearner(Learner):
    """SGD with a momentum of 0.9, under a cosine schedule."""

    def __init__(self, net: nn.Module, steps: int, lr: float = 0.1, weight_decay: float = 5e-4) -> None:
        super().__init__(net, steps, lr, weight_decay)

    def new_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, **self._optimizer_arguments, momentum=0.9, fused=True)


class WarmUpLearner(Learner):
    """AdamW, warmed up over a tenth of the fit, and then under a cosine schedule."""

    def new_scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        warm = self.steps // 10
        rest = self.steps - warm

        def factor(step: int) -> float:
            return (step + 1) / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / rest)) / 2

        return LambdaLR(optimizer, factor)


class ConstantLearner(Learner):
    """AdamW at a constant rate."""

    def new_scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        return None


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


def image_net() -> nn.Module:
    """For images of 14 by 14."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 14, 14)),
        *(nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(32 * 3 * 3, 10),
    )


class Recurrent(nn.Module):
    """A GRU or an LSTM that reads a row of samples `width` at a time."""

    def __init__(self, kind: type[nn.GRU | nn.LSTM], width: int) -> None:
        super().__init__()
        self.rnn, self.head = kind(width, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x.unflatten(1, (-1, self.rnn.input_size)))[0][:, -1])
