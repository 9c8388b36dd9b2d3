"""`execution="auto"` replays a step only where that is sure, and then gives the bits of the vectorized step."""

import ctypes
import datetime
import functools
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributions import Distribution, Normal

from lightning_particles import Uniform
from lightning_particles.steps import replayed
from tests.support import changes, zoo
from tests.support.basics import Net, Noisy, assert_same, built
from tests.support.changes import FREQUENT_CHANGES, RARE_CHANGES, changing, fitted, level, scaled, unrecorded

PAYBACK = replayed.PAYBACK


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The `batch_idx` of each step that was replayed, in fits of any length."""
    found, replay = [], replayed.Replayed._replay

    def counted(self, recording, batch, batch_idx, update):
        outcome = replay(self, recording, batch, batch_idx, update)
        found.extend([batch_idx] if outcome else [])
        return outcome

    monkeypatch.setattr(replayed.Replayed, "_replay", counted)
    monkeypatch.setattr(replayed, "PAYBACK", 1)
    monkeypatch.setattr(sys, "gettrace", lambda: None)  # as without coverage
    return found


def compare(make, **options):
    assert_same(*(fitted(built(make), execution, **options) for execution in ("auto", "vectorized")))


@pytest.mark.parametrize(
    "name",
    [
        *("MetricAsLoss", "BatchNormConv", "Tied", "RebindsBuffer", "MaskedTransformer"),
        *("EditsGradients", "Variational", "Scatters", "CachesMask", "PhysicsInformed", "Recurrent", "Normalised"),
        *("OlderWeightNorm", "Packs"),
    ],
)
def test_modules_as_people_write_them_are_replayed(name, replays):
    compare(zoo.ZOO[name], max_steps=4)
    assert replays


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"swarm": {"search": {"body.3.p": Uniform(0.1, 0.5)}, "chunk_size": 2}}, 16),
        (
            {
                "swarm": {"batches": "shared", "param_config": {"head.*": {"clone": False, "operational": False}}},
                "precision": "bf16-mixed",
            },
            8,
        ),
        ({"size": 68, "accumulate_grad_batches": 2, "gradient_clip_val": 0.05}, 12),
    ],
)
def test_all_but_two_steps_of_each_kind_are_replayed(options, count, replays):
    compare(Noisy, **options)
    assert len(replays) == count


@pytest.mark.parametrize("name", [*RARE_CHANGES, *FREQUENT_CHANGES])
def test_no_change_is_missed_or_announced(name, replays, lines):
    assert_same(fitted(changing(name), "auto", changes.SHORT), unrecorded(name))
    assert not [line for line in lines if "because" in line]
    if name in FREQUENT_CHANGES:
        assert not replays
    elif name not in ("array", "computed name", "environment", "view of a dict"):
        assert len(replays) >= 2


@pytest.mark.filterwarnings("ignore:The fitness.*depends directly")
def test_a_change_beside_a_searched_item_is_followed(replays):
    compare(changes.Weighted, swarm={"search": {"weights.size": Uniform(0, 1)}})
    assert replays == [2, 3, 4] * 2


NUMBER, CLOCK = ctypes.c_double(), functools.partial(time.time)


@functools.cache
def cached():
    return changes.SETTINGS.scale


def recache(module):
    changes.SETTINGS.scale = level(module)
    cached.cache_clear()


UNSEEN = {
    "an object of C's": (lambda *_: NUMBER.value, lambda self: setattr(NUMBER, "value", level(self))),
    "a cache": (lambda *_: cached(), recache),
    "a call from C": (lambda *_: 1 + 0 * CLOCK(),),
    "a class of C's": (lambda *_: 1 + 0 * datetime.date.today().year,),
    "a built-in": (lambda self, _: 1 + 0 * id(self),),
    "torch's state": (lambda *_: 1 + torch.initial_seed() % 2,),
    "torch's state in C": (lambda *_: torch.get_num_threads(),),
    "a name in a variable": (lambda self, _: 1 + getattr(self.trainer, "_".join(("should", "stop"))),),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_guards_cannot_see_is_never_replayed(name, replays):
    fitted(built(scaled(*UNSEEN[name])), "auto", max_steps=4)
    assert not replays


def double(layer, args, output):
    return 2 * output


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
        lambda patch: patch.setattr(torch, "tanh", torch.sin),
        lambda patch: patch.setattr(F, "cross_entropy", F.multi_margin_loss),
        lambda patch: patch.setattr(torch.Tensor, "__mul__", torch.Tensor.add),
        lambda patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, double),
    ],
    ids=["a layer", "what a layer calls", "a function", "an operator", "a hook on all layers"],
)
def test_a_patch_to_torch_in_the_middle_of_a_fit_takes_effect(patch, replays):
    results = []
    for execution in ("auto", "vectorized"):
        with pytest.MonkeyPatch.context() as patcher:
            callback = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.current_epoch or patch(patcher))
            results.append(fitted(built(scaled(lambda *_: 2)), execution, callbacks=[callback]))
    assert_same(*results)
    assert replays[:3] == [2, 3, 4]


def test_a_side_effect_before_a_use_of_batch_idx_happens_once():
    calls = []

    def note(self, batch_idx):
        calls.extend([None] * self.trainer.is_global_zero)
        return 1 + batch_idx

    fitted(built(scaled(note)), "auto")
    assert len(calls) == 10


def test_a_branch_on_values_that_turns_leaves_no_trace_of_its_replay(replays):
    class Model(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.loss(batch) if self.steps < 6 else self.loss(batch) + self.head.weight.square().sum()

    compare(Model)
    assert replays == [2, 3, 4] * 2


def test_the_checks_of_a_distribution_stay_on(replays):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("spread", torch.tensor(4.5))

        def training_step(self, batch, batch_idx):
            self.spread -= 1
            return -Normal(self(batch[0]), self.spread).log_prob(batch[0][:, :3]).mean()

    assert Distribution._validate_args
    with pytest.raises(ValueError, match="Expected parameter scale"):
        fitted(built(Model), "auto")
    assert replays == [2, 3]


def test_only_a_fit_that_will_repay_it_is_recorded(replays, monkeypatch):
    monkeypatch.setattr(replayed, "PAYBACK", PAYBACK)
    fitted(built(Net), "auto")
    assert not replays
    fitted(built(Net), "auto", max_steps=PAYBACK)
    assert len(replays) == PAYBACK - 2


def test_a_debugger_sees_every_step(replays, monkeypatch):
    monkeypatch.setattr(sys, "gettrace", lambda: print)
    fitted(built(Net), "auto", max_steps=4)
    assert not replays


def test_a_resume_is_exact(tmp_path, replays):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    whole = fitted(built(Noisy), "auto", swarm={}, callbacks=[saver], enable_checkpointing=True)
    assert replays[-2:] == [3, 4]
    replays.clear()
    assert_same(fitted(built(Noisy), "auto", swarm={}, ckpt_path=tmp_path / "step=6.ckpt")[0], whole[0])
    assert replays == [3, 4]
