"""Ordinary LightningModules, which know nothing of the swarm, and their networks."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.quality.data import Pair


class Classifier(LightningModule):
    """AdamW under a cosine schedule. The optimizer is fused, which is the quickest for a single model too."""

    def __init__(self, net: nn.Module, steps: int, lr: float = 1e-2, weight_decay: float = 1e-2) -> None:
        super().__init__()
        self.net, self.steps, self.lr, self.weight_decay = net, steps, lr, weight_decay

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.net(x), y)

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        """What the tables report, in percent."""
        return 100 * (self(x).argmax(1) == y).float().mean()

    def training_step(self, batch: Pair, batch_idx: int) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: Pair, batch_idx: int) -> None:
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.net.parameters(), self.lr, weight_decay=self.weight_decay, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Regressor(Classifier):
    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return mse_loss(self.net(x), y)

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        return 100 * (1 - self.loss(x, y) / y.var(correction=0))


class OffsetClassifier(Classifier):
    """Predicts with an offset on the logits that the training loss never sees, and is judged by macro-F1."""

    def __init__(self, net: nn.Module, steps: int, offset: Tensor) -> None:
        super().__init__(net, steps)
        self.offset = nn.Parameter(offset, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) + self.offset

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        classes = torch.arange(len(self.offset))
        said, true = self(x).argmax(1, keepdim=True) == classes, y[:, None] == classes
        return 100 * (2 * (said & true).sum(0) / (said.sum(0) + true.sum(0)).clamp(min=1)).mean()

    def validation_step(self, batch: Pair, batch_idx: int) -> None:
        self.log("val_f1", self.score(*batch))


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_net() -> nn.Module:
    """For MNIST-1D's 40 samples."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 40)),
        *(nn.Conv1d(1, 12, 5, stride=2), nn.BatchNorm1d(12), nn.ReLU()),
        *(nn.Conv1d(12, 12, 3, stride=2), nn.BatchNorm1d(12), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(12 * 8, 10),
    )


class Transformer(nn.Module):
    """One encoder layer over an 8 by 8 image, with two rows to a token."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Linear(16, width)
        self.place = nn.Parameter(0.1 * torch.randn(4, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(x.unflatten(1, (4, 16))) + self.place).mean(1))
