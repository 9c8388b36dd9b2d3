"""The data sets, each with its network, its optimizer and the length of its fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from lightning.pytorch import seed_everything
from torch import nn

from benchmarks.quality import data, text
from benchmarks.quality.language import AdaptedEncoder, CharacterModel
from benchmarks.quality.models import (
    ConstantLearner,
    Learner,
    MomentumLearner,
    Recurrent,
    WarmUpLearner,
    conv_net,
    image_net,
    mlp,
)
from benchmarks.quality.task import Options
from benchmarks.quality.training import BATCH_SIZE, INTERVAL, Stopping
from benchmarks.quality.trials import RATE_AND_DECAY, SGD_RATE_AND_DECAY
from lightning_particles import LogUniform

PARTICLES, FEWEST_SCORINGS = 16, 24


@dataclass(frozen=True)
class Setup:
    """A network on a data set.

    Attributes:
        steps: The length of the fit. With `patience` it is only a guess, which sets the strong control's warm-up.
        batch_size: One particle's.
        space: The ranges of the rate and the decay.
        patience: The validations without a gain after which the fit stops, if it has no set length.
    """

    name: str
    description: str
    load: Callable[[Options], data.Data]
    net: Callable[[], nn.Module]
    steps: int = 1500
    batch_size: int = BATCH_SIZE
    measure: str = "error in %"
    particles: int = PARTICLES
    learner: type[Learner] = Learner
    space: Mapping[str, LogUniform] = field(default_factory=RATE_AND_DECAY.copy)
    patience: int | None = None

    @property
    def pooled_batch_size(self) -> int:
        return self.particles * self.batch_size

    def model(self, options: Options, seed: int, **settings: float) -> Learner:
        """One seed gives every method the same starting weights. Load the data first, since making it reseeds."""
        seed_everything(seed, verbose=False)
        return self.learner(self.net(), options.steps(self.steps), **settings)

    def interval(self, options: Options) -> int:
        """The steps between two scorings of a single model."""
        return options.steps(self.steps) if options.quick else min(INTERVAL, self.steps // FEWEST_SCORINGS)

    def stopping(self, options: Options) -> Stopping | None:
        if self.patience is None:
            return None
        return Stopping(patience=1, min_delta=100.0) if options.quick else Stopping(self.patience)


def _flat(
    name: str, title: str, load: Callable[[Options], data.Data], inputs: int, outputs: int, **fields: str
) -> Setup:
    return Setup(name, f"{title}, MLP {inputs}-64-64-{outputs}", load, partial(mlp, inputs, 64, 64, outputs), **fields)


def _by_name(*setups: Setup) -> dict[str, Setup]:
    return {each.name: each for each in setups}


FLAT = _by_name(
    _flat("mnist1d", "MNIST-1D", data.mnist1d, 40, 10),
    _flat("letter", "Letter recognition", data.letter, 16, 26),
    _flat("fashion", "Fashion-MNIST at 14 by 14", data.fashion, 196, 10),
    _flat("diamonds", "The log price of diamonds", data.diamonds, 26, 1, measure="100 times the RMSE"),
    _flat("phoneme", "Phoneme", data.phoneme, 5, 2),
    _flat("satimage", "Landsat satellite", data.satimage, 36, 6),
)
# Classifiers and regressors with 16 particles, under AdamW and a cosine schedule.
BASIC = FLAT | _by_name(
    Setup("conv", "MNIST-1D, two convolutions with BatchNorm", data.mnist1d, conv_net, 1200, 16),
    Setup("gru", "MNIST-1D, a GRU of 32 over 5 steps", data.mnist1d, partial(Recurrent, nn.GRU, 8), 1200, 16),
)
SETUPS = BASIC | _by_name(
    Setup(
        "conv-sgd",
        "Fashion-MNIST at 14 by 14, two 2-D convolutions with BatchNorm, SGD with momentum",
        data.fashion,
        image_net,
        steps=528,
        batch_size=8,
        learner=MomentumLearner,
        space=SGD_RATE_AND_DECAY,
    ),
    Setup(
        "lm-warm-up",
        "Characters of Python's manual, a Transformer with two layers of 32 and its own warm-up",
        text.manual,
        partial(CharacterModel, text.MANUAL_CONTEXT, width=32, layers=2),
        steps=432,
        batch_size=2,
        measure="perplexity",
        learner=WarmUpLearner,
    ),
    Setup(
        "lm-cosine",
        "Characters of Python source code, a Transformer with one layer of 48",
        text.source_code,
        partial(CharacterModel, text.SOURCE_CONTEXT, width=48, layers=1, heads=3),
        steps=528,
        batch_size=4,
        measure="perplexity",
        particles=4,
    ),
    Setup(
        "lstm-constant",
        "Fashion-MNIST at 14 by 14, an LSTM of 32 over the rows, at a constant rate",
        data.fashion,
        partial(Recurrent, nn.LSTM, 14),
        steps=720,
        batch_size=16,
        particles=4,
        learner=ConstantLearner,
    ),
    Setup(
        "early-stopping",
        "Letter recognition with a fifth of the labels redrawn, MLP 16-128-128-26 at a constant rate",
        data.noisy_letter,
        partial(mlp, 16, 128, 128, 26),
        batch_size=16,
        learner=ConstantLearner,
        patience=6,
    ),
    Setup(
        "lora",
        "Which of eight packages a docstring is from, LoRA on the first layer of all-MiniLM-L6-v2",
        text.docstrings,
        partial(AdaptedEncoder, len(text.PACKAGES)),
        steps=96,
        batch_size=8,
        particles=4,
    ),
)
# Defaults are chosen on the first half alone.
_DEVELOPMENT = ("letter", "phoneme", "conv", "gru", "conv-sgd", "lm-warm-up", "lstm-constant")
HALVES = {"development": _DEVELOPMENT, "held-out": tuple(name for name in SETUPS if name not in _DEVELOPMENT)}
