"""The workloads: a network, its data, and the ordinary LightningModule that trains it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from benchmarks.speed import networks
from benchmarks.speed.networks import CLASSES

Batch = tuple[Tensor, Tensor]


def adamw(parameters: Iterable[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=1e-3, fused=True)


class Classifier(L.LightningModule):
    """The peers call `criterion` and `measure` themselves, and log nothing."""

    criterion = staticmethod(F.cross_entropy)

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def measure(self, output: Tensor, y: Tensor) -> None:
        pass

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, y = batch
        output = self.net(x)
        loss = self.criterion(output, y)
        self.measure(output, y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.parameters())


class ValidatedClassifier(Classifier):
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        x, y = batch
        self.log("val_loss", F.cross_entropy(self.net(x), y))


class ClassifierWithF1(Classifier):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.f1 = MulticlassF1Score(CLASSES, average="macro", validate_args=False)

    def measure(self, output: Tensor, y: Tensor) -> None:
        self.f1.update(output, y)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.log("train_f1", self.f1, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


class Generative(Classifier):
    @staticmethod
    def criterion(output: Tensor, y: Tensor) -> Tensor:
        return output


class Branching(Classifier):
    """Decides in Python on a tensor's value, which no vectorized step can follow."""

    @staticmethod
    def criterion(output: Tensor, y: Tensor) -> Tensor:
        loss = F.cross_entropy(output, y)
        return loss.log() if loss.item() > 100 else loss


@dataclass(frozen=True)
class Workload:
    """`steps` is how many are timed. One that is `random` draws in its step, so contenders end apart."""

    name: str
    network: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    particles: int = 16
    batch_size: int = 32
    steps: int = 20
    module: type[Classifier] = Classifier
    padded: bool = False
    random: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.network}, {self.particles} particles, batch {self.batch_size}"

    @property
    def vectorized(self) -> bool:
        """Whether `execution="auto"` must run the particles together."""
        return self.module is not Branching

    def start(self, index: int) -> nn.Module:
        """A new network with the weights from which that particle starts, whichever contender trains it."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index)
            return self.build()

    def dataset(self, size: int, seed: int = 0) -> TensorDataset:
        """Random inputs, labelled by a fixed linear teacher so that there is something to learn."""
        generator = torch.Generator().manual_seed(seed + 1)
        x = torch.randn(size, *self.shape, generator=generator)
        if self.padded:
            length = self.shape[0]
            x[torch.arange(length) >= torch.randint(length // 2, length + 1, (size, 1), generator=generator)] = 0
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
    return Workload(name, network, partial(networks.mlp, *widths), widths[:1], particles, batch_size, steps)


def _recurrent(kind: type[nn.GRU | nn.LSTM]) -> Workload:
    name = kind.__name__
    return Workload(name, f"{name} 8-32 over 16 steps, linear", partial(networks.Recurrent, kind), (16, 8), steps=12)


def _branching(workload: Workload) -> Workload:
    network = f"{workload.network}, with a branch on the loss's value"
    return replace(workload, name=f"{workload.name}.looped", network=network, module=Branching)


SMALL = mlp_workload("S", (16, 32, 32, CLASSES), particles=64, batch_size=32, steps=80)
MEDIUM = mlp_workload("M", (40, 64, 64, CLASSES), particles=16, batch_size=64, steps=100)
LARGE = mlp_workload("L", (784, 128, CLASSES), particles=16, batch_size=64, steps=20)
CONV = Workload("C", "conv 1-10 5x5, pool, conv 10-20 3x3, linear, on 28x28", networks.conv_net, (1, 28, 28), 12, 64, 4)
_REGULARISED = replace(
    MEDIUM,
    name="M.F1",
    network=f"{MEDIUM.network} with BatchNorm, dropout and a macro F1",
    build=partial(networks.regularised_mlp, 40, 64, 64, CLASSES),
    steps=60,
    module=ClassifierWithF1,
    random=True,
)
_LSTM = _recurrent(nn.LSTM)
WORKLOADS = (
    SMALL,
    MEDIUM,
    LARGE,
    CONV,
    _REGULARISED,
    Workload(
        "Conv1d", "three 1-D convolutions of 16 channels on 40 points, linear", networks.conv1d_net, (1, 40), steps=40
    ),
    _recurrent(nn.GRU),
    _LSTM,
    Workload(
        "Transformer", "one layer of width 32 over 16 padded steps", networks.Encoder, (16, 8), 16, 32, 10, padded=True
    ),
    Workload(
        "VAE",
        "16-32-4-32-16, torch.distributions",
        networks.Autoencoder,
        (16,),
        steps=60,
        module=Generative,
        random=True,
    ),
    _branching(MEDIUM),
    _branching(_LSTM),
)
# Populations that only a GPU steps in good time.
CROWDS = tuple(replace(SMALL, name=f"S.{size}", particles=size, steps=8) for size in (256, 1024))
