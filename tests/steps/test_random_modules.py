"""Modules put together at random from layers, hooks and late behaviours end alike on auto, in the loop and plain.

`RANDOM_MODULES=500 pytest tests/steps/test_random_modules.py` tries more of them.
"""

import os
import random

import pytest
import torch
from torch import nn

from tests.support import late
from tests.support.late import WIDTH


class Shaped(nn.Module):
    """Runs a layer on the features as another shape."""

    def __init__(self, layer, *shape):
        super().__init__()
        self.layer, self.shape = layer, shape

    def forward(self, x):
        output = self.layer(x.view(-1, *self.shape))
        return (output[0] if isinstance(output, tuple) else output).flatten(1)


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True)),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.PReLU(),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: Shaped(nn.Conv2d(2, 2, 3, padding=1), 2, 2, 2),
    lambda: Shaped(nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2), nn.SiLU(inplace=True)), 2, 2, 2),
    lambda: Shaped(nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)), 2, 4),
    lambda: Shaped(nn.GRU(2, 2, batch_first=True), 4, 2),
    lambda: Shaped(nn.LSTM(2, 1, batch_first=True, bidirectional=True), 4, 2),
    lambda: Shaped(nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True), 2, 4),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
]


@torch.no_grad()
def clamps(self, *args):
    self.head.weight.clamp_(-0.3, 0.3)


def freezes_in_second_epoch(self):
    self.body[-1].bias.requires_grad_(self.current_epoch != 1)


def halves_rate(self):
    self.optimizers().param_groups[0]["lr"] *= 0.5


def scales_output(self):
    self.head.register_forward_hook(lambda layer, inputs, output: 0.9 * output)


def logs_gradient(self, *args):
    if self.head.weight.grad is not None:
        self.log("gradient", self.head.weight.grad.norm())


def damps_gradient(self, *args):
    self.head.weight.grad.mul_(0.5)


HOOKS = [
    ("on_train_batch_end", clamps),
    ("on_train_batch_start", clamps),
    ("on_train_epoch_start", freezes_in_second_epoch),
    ("on_train_epoch_end", halves_rate),
    ("on_train_epoch_end", scales_output),
    ("on_after_backward", logs_gradient),
    ("on_after_backward", damps_gradient),
    ("on_before_optimizer_step", damps_gradient),
]
OPTIONS = [{}, {}, {"accumulate_grad_batches": 2}, {"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 3}]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODULES", 16))))
def test_auto_the_loop_and_plain_lightning_agree(seed):
    choose = random.Random(seed)
    layers, hooks = choose.sample(LAYERS, choose.randint(0, 3)), dict(choose.sample(HOOKS, choose.randint(0, 2)))
    followed = [name for name, each in late.BEHAVIOURS.items() if each.why is None]
    names = choose.sample(followed, choose.randint(0, 2)) + choose.sample(list(late.BEHAVIOURS), choose.randint(0, 2))
    behaviours = [(late.BEHAVIOURS[name], choose.randint(1, 9)) for name in names]
    optimizer, options = choose.choice([{"momentum": 0.5}, {"weight_decay": 0.1}]), choose.choice(OPTIONS)
    options = options | {"precision": "64-true"}  # stacks of normalisations amplify rounding
    kind = type("Random", (late.Late,), hooks)
    print(names, [(name, hook.__name__) for name, hook in hooks.items()], options, list(map(LAYERS.index, layers)))

    def make():
        return kind(behaviours, [layer() for layer in layers], optimizer)

    try:
        expected = late.plain_states(make, **options)
    except RuntimeError:
        pytest.skip("plain Lightning rejects this mixture too")
    for execution in ("loop", "auto"):
        late.assert_swarm_ends_at(expected, make, execution, 1e-7, **options)
