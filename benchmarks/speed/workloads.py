"""The networks, their data, and the ordinary LightningModule that trains them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 10
Batch = tuple[Tensor, Tensor]


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_net() -> nn.Sequential:
    features = nn.Conv2d(1, 10, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(10, 20, 3), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(20 * 10 * 10, CLASSES))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def adamw(parameters: Iterable[Tensor], **options: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=1e-3, **options)


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.parameters())


class ValidatedClassifier(Classifier):
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        x, y = batch
        self.log("val_loss", F.cross_entropy(self.net(x), y))


@dataclass(frozen=True)
class Workload:
    """`steps` is how many are timed, and `vectorized` the path that `execution="auto"` must take."""

    name: str
    network: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    particles: int
    batch_size: int
    steps: int
    vectorized: bool = True

    def __str__(self) -> str:
        return f"{self.name}: {self.network}, {self.particles} particles, batch {self.batch_size}"

    def start(self, index: int) -> nn.Module:
        """A new network with the weights from which that particle starts, whichever contender trains it."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index)
            return self.build()

    def dataset(self, size: int, seed: int = 0) -> TensorDataset:
        """Random inputs, labelled by a fixed linear teacher so that there is something to learn."""
        x = torch.randn(size, *self.shape, generator=torch.Generator().manual_seed(seed + 1))
        teacher = torch.randn(x[0].numel(), CLASSES, generator=torch.Generator().manual_seed(0))
        return TensorDataset(x, (x.flatten(1) @ teacher).argmax(1))

    def ready_batches(self, count: int) -> DataLoader:
        """Batches collated beforehand, so that no contender's time is the loader's."""
        x, y = self.dataset(count * self.batch_size).tensors
        batches: Any = list(zip(x.split(self.batch_size), y.split(self.batch_size), strict=True))
        return DataLoader(batches, batch_size=None)

    def shuffled(self, count: int) -> DataLoader:
        return DataLoader(self.dataset(count * self.batch_size), self.batch_size, shuffle=True)


def mlp_workload(name: str, widths: tuple[int, ...], particles: int, batch_size: int, steps: int) -> Workload:
    network = "MLP " + "-".join(map(str, widths))
    return Workload(name, network, partial(mlp, *widths), widths[:1], particles, batch_size, steps)


SMALL = mlp_workload("S", (16, 32, 32, CLASSES), particles=64, batch_size=32, steps=25)
MEDIUM = mlp_workload("M", (40, 64, 64, CLASSES), particles=16, batch_size=64, steps=35)
LARGE = mlp_workload("L", (784, 128, CLASSES), particles=16, batch_size=64, steps=20)
CONV = Workload("C", "conv 1-10 5x5, pool, conv 10-20 3x3, linear, on 28x28", conv_net, (1, 28, 28), 12, 64, steps=5)
LSTM = Workload("LSTM", "LSTM 8-32 over 16 steps, linear", Recurrent, (16, 8), 8, 32, steps=25, vectorized=False)
