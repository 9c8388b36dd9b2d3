"""What the vectorized step cannot be shown to do as the loop does is looped over."""

import itertools
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
import torchmetrics as tm

from lightning_particles import SwarmModule
from lightning_particles.steps import trial
from lightning_particles.vmap.lowerings import LOWERINGS
from lightning_particles.vmap.mode import _is_ordinary
from tests.steps.test_fallback import assert_looped_like_plain_fits
from tests.support.basics import Net, built, loader, trainer


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.sin, lambda axis, input: input.cos())
    _is_ordinary.cache_clear()


class AfterAWarmUp(Net):
    def forward(self, x):
        return torch.sin(super().forward(x)) if self.current_epoch else super().forward(x)


class BehindZeros(Net):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.gate * torch.sin(super().forward(x)).detach() * self.gate


class InTheOutput(Net):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "wave": torch.sin(self.head.bias.detach())}


class InAMetric(Net):
    def __init__(self):
        super().__init__()
        self.mean = tm.MeanMetric()

    def loss(self, batch):
        self.mean.update(torch.sin(self.head.bias.detach()))
        return super().loss(batch)


class BeforeTheUpdate(Net):
    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad.copy_(torch.sin(self.head.bias.grad))


@pytest.mark.parametrize("kind", [AfterAWarmUp, BehindZeros, InTheOutput, InAMetric, BeforeTheUpdate])
def test_a_wrong_kernel_is_found_wherever_and_whenever_it_runs(kind, wrong_sine, lines):
    assert_looped_like_plain_fits(kind)
    assert any("did not reproduce" in line for line in lines)


def test_a_step_that_calls_nothing_new_is_tried_once(monkeypatch):
    trials, pair = [], trial._try_pair
    monkeypatch.setattr(trial, "_try_pair", lambda *args, **kwargs: trials.append(1) or pair(*args, **kwargs))
    trainer(max_epochs=3).fit(swarm := SwarmModule(AfterAWarmUp(), 4, rule=None, chunk_size=2), loader(16))
    assert swarm.vectorized and len(trials) == 2


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def nested(depth):
    return SimpleNamespace(count=0, inner=nested(depth - 1) if depth else None)


def bump(holder, name="count"):
    setattr(holder, name, getattr(holder, name) + 1)
    return getattr(holder, name)


def bump_item(table):
    table["count"] += 1
    return table["count"]


COUNTERS = {
    "slots": (Slotted, bump),
    "a mapping": (lambda: UserDict(count=0), bump_item),
    "deep": (lambda: nested(6), lambda each: bump(each.inner.inner.inner.inner.inner)),
    "an iterator": (itertools.count, next),
    "a metric's setting": (lambda: tm.Accuracy("binary"), lambda each: bump(each, "threshold")),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_step_that_counts_in_any_kind_of_object_is_looped_over(name):
    make, count = COUNTERS[name]

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.counter = make()

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + count(self.counter) * self.head.bias.square().sum()

    assert_looped_like_plain_fits(Model)


def test_what_a_step_settles_once_reaches_every_particle_and_stays_vectorized():
    class Lazy(Net):
        def __init__(self):
            super().__init__()
            self.config, self.is_first = SimpleNamespace(problem=None), True

        def training_step(self, batch, batch_idx):
            if self.config.problem is None:
                self.config.problem = "classes"
            self.is_first = False
            return self.loss(batch)

    trainer(max_steps=3).fit(swarm := SwarmModule(built(Lazy), 3, rule=None), loader())
    assert swarm.vectorized
    assert [(each.config.problem, each.is_first) for each in map(swarm.particle, range(3))] == [("classes", False)] * 3


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_the_trial_step_may_use_torchs_older_switches_and_leaves_all_as_they_were(precision):
    def switches():
        newer = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, [x.fp32_precision for x in newer]

    torch.set_float32_matmul_precision(precision)
    try:
        before = switches()
        with trial.full_precision(torch.device("cuda")):
            assert switches() == ("highest", False, ["ieee"] * 3)
            with torch.backends.cudnn.flags(enabled=False):
                pass
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
