"""Mixins that each use the argument `value` in some way, and the ranges of all arguments."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from lightning_particles import Choice, LogUniform, Uniform
from tests.generated.models import registry

RANGES = {
    "lr": LogUniform(0.02, 0.2),
    "decay": LogUniform(1e-3, 2e-2),
    "width": Choice([3, 5]),
    "activation": Choice(["tanh", "gelu"]),
    "value": Uniform(0.1, 0.9),
}
USES, use = registry()


@use
class ReadInStep:
    def criterion(self, logits, y):
        return super().criterion(logits, y) * 2 * self.hparams.value


@use
class ReadLater:
    def criterion(self, logits, y):
        return super().criterion(logits, y) * (2 * self.hparams.value if self.current_epoch else 1)


@use
class Smoothing:
    def prepare(self, value):
        super().prepare(value)
        self.smoothed = nn.CrossEntropyLoss(label_smoothing=value)

    def criterion(self, logits, y):
        return (super().criterion(logits, y) + self.smoothed(logits, y)) / 2


@use
class ClassWeight:
    is_row_wise = False

    def prepare(self, value):
        super().prepare(value)
        self.weighted = nn.CrossEntropyLoss(torch.tensor([value, 1.0, 1.0]))

    def criterion(self, logits, y):
        return (super().criterion(logits, y) + self.weighted(logits, y)) / 2


@use
class Derived:
    def prepare(self, value):
        super().prepare(value)
        self.factor = 1 - value**2

    def criterion(self, logits, y):
        return super().criterion(logits, y) * self.factor


@use
class InClosure:
    def prepare(self, value):
        super().prepare(value)
        factors = {"loss": torch.tensor(value)}
        self.weigh = lambda loss: loss * factors["loss"]

    def criterion(self, logits, y):
        return self.weigh(super().criterion(logits, y))


@use
class InPartial:
    def prepare(self, value):
        super().prepare(value)
        self.bend = functools.partial(F.leaky_relu, negative_slope=value)

    def forward(self, x):
        return self.bend(super().forward(x))


@dataclass(slots=True)
class Config:
    temperature: float


@use
class InSlots:
    def prepare(self, value):
        super().prepare(value)
        self.config = Config(0.5 + value)

    def forward(self, x):
        return super().forward(x) / self.config.temperature


@use
class Cached:
    @functools.cached_property
    def factor(self):
        return 2 * self.hparams.value

    def criterion(self, logits, y):
        return super().criterion(logits, y) * self.factor


@use
class Annealed:
    def prepare(self, value):
        super().prepare(value)
        self.value = value

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.value *= 0.5

    def criterion(self, logits, y):
        return super().criterion(logits, y) + self.value * logits.square().mean()


@use
class CopiedInSetup:
    def setup(self, stage):
        super().setup(stage)
        self.factor = 0.5 + self.hparams.value

    def criterion(self, logits, y):
        return super().criterion(logits, y) * self.factor


@use
class CopiedAtEpochStart:
    factor = 1.0

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.factor = self.hparams.value**self.current_epoch

    def criterion(self, logits, y):
        return super().criterion(logits, y) * self.factor


@use
class InTransferHook:
    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = self.unpack(batch)
        return (x * 2 * self.hparams.value if self.trainer.training else x), y


@use
class InValidationHook:
    def on_validation_end(self):
        super().on_validation_end()
        self.gain = 0.5 + self.hparams.value


@use
class InClipping:
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        nn.utils.clip_grad_norm_(self.parameters(), self.hparams.value / 2)


@use
class InScheduler:
    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: self.hparams.value**epoch)


@use
class InForwardHook:
    def prepare(self, value):
        super().prepare(value)
        self.body.register_forward_hook(lambda layer, inputs, output: output * (0.5 + value))
