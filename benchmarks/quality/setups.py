"""The data sets, each with its network and the length of its fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lightning.pytorch import seed_everything
from torch import nn

from benchmarks.quality import data
from benchmarks.quality.models import Learner, Recurrent, conv_net, mlp
from benchmarks.quality.task import Options
from benchmarks.quality.training import BATCH_SIZE

PARTICLES = 16


@dataclass(frozen=True)
class Setup:
    """`batch_size` is one particle's."""

    description: str
    load: Callable[[Options], data.Data]
    net: Callable[[], nn.Module]
    steps: int = 1500
    batch_size: int = BATCH_SIZE
    measure: str = "error in %"

    def model(self, options: Options, seed: int, **settings: float) -> Learner:
        """One seed gives every method the same starting weights. Load the data first, since making it reseeds."""
        seed_everything(seed, verbose=False)
        return Learner(self.net(), options.steps(self.steps), **settings)


def _flat(name: str, load: Callable[[Options], data.Data], inputs: int, outputs: int, **fields: str) -> Setup:
    return Setup(f"{name}, MLP {inputs}-64-64-{outputs}", load, partial(mlp, inputs, 64, 64, outputs), **fields)


FLAT = {
    "mnist1d": _flat("MNIST-1D", data.mnist1d, 40, 10),
    "letter": _flat("Letter recognition", data.letter, 16, 26),
    "fashion": _flat("Fashion-MNIST at 14 by 14", data.fashion, 196, 10),
    "diamonds": _flat("The log price of diamonds", data.diamonds, 26, 1, measure="100 times the RMSE"),
    "phoneme": _flat("Phoneme", data.phoneme, 5, 2),
    "satimage": _flat("Landsat satellite", data.satimage, 36, 6),
}
SETUPS = FLAT | {
    "conv": Setup("MNIST-1D, two convolutions with BatchNorm", data.mnist1d, conv_net, steps=1200, batch_size=16),
    "gru": Setup("MNIST-1D, a GRU of 32 over 5 steps", data.mnist1d, Recurrent, steps=1200, batch_size=16),
}
