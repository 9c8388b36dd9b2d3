"""What a trace would freeze prevents compiling, and what no guard sees is found by a comparison with the real step."""

import ctypes
import dataclasses
import datetime
import functools
import itertools
import sys
import time
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_particles import SwarmModule
from lightning_particles.steps import compiled
from lightning_particles.trace import origins, program
from lightning_particles.trace.guards import Guards
from tests.support.basics import Net, assert_same, built, loader, trainer
from tests.support.changes import SETTINGS, STEPS_ONLY, Counted, fitted, level, scaled

pytestmark = pytest.mark.usefixtures("without_inductor")


def assert_like_a_plain_fit(kind, data=loader, callbacks=list):
    swarm, ends = SwarmModule(built(kind), 2, init="copy", batches="shared", execution="compiled", **STEPS_ONLY), []
    for model in (swarm, built(kind)):
        (run := trainer(callbacks=callbacks())).fit(model, data())
        ends.append(
            [dict((model.particle(1) if model is swarm else model).state_dict()), run.callback_metrics.get("x")]
        )
    assert_same(*ends, exact=False)


def handovers(lines):
    return [line for line in lines if "not compiled" in line]


def with_loss(loss):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]).log_softmax(1), batch[1])

    return Model


def by_label():
    """The first batches have the same labels, so that comparing them shows nothing."""
    data = loader().dataset
    data.tensors[1].copy_(torch.arange(40) // 24)
    return DataLoader(data, 8)


READS = {
    "an index from a list": lambda scores, y: -scores[range(len(y)), list(y)].mean(),
    "new": lambda scores, y: F.nll_loss(scores, y.new([*y])),
    "a deque": lambda scores, y: F.nll_loss(scores, torch.tensor(deque(y))),
    "an old constructor": lambda scores, y: F.nll_loss(scores, torch.LongTensor(list(y))),
    "places to split at": lambda scores, y: torch.arange(8.0).tensor_split(2 + y[:1])[0].mean() * scores.mean(),
}


@pytest.mark.parametrize("name", READS)
def test_values_that_torch_reads_from_the_batch_are_not_frozen(name):
    assert_like_a_plain_fit(with_loss(READS[name]), by_label)


def test_a_tensor_that_only_lends_its_shape_is_not_read(lines):
    assert_like_a_plain_fit(with_loss(lambda scores, y: (scores[:, 0].view_as(y) * y.new([2]).type_as(y)).mean()))
    assert not handovers(lines)


def test_a_tensor_of_unknown_origin_prevents_compiling(lines):
    assert_like_a_plain_fit(scaled(lambda *_: torch.frombuffer(bytearray([2]), dtype=torch.uint8)[0]))
    assert "whose origin is unknown" in handovers(lines)[0]


NUMBER, CLOCK = ctypes.c_double(1), functools.partial(time.time)


@functools.cache
def cached():
    return SETTINGS.scale


UNSEEN = {
    "NUMBER": lambda *_: NUMBER.value,
    "cached": lambda *_: cached(),
    "CLOCK": lambda *_: 1 + 0 * CLOCK(),
    "today": lambda *_: 1 + 0 * datetime.date.today().year,
    "'id'": lambda self, _: 1 + 0 * id(self),
    "torch.random": lambda *_: 1 + torch.initial_seed() % 2,
    "get_num_threads": lambda *_: torch.get_num_threads(),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_guards_cannot_see_into_prevents_compiling_by_name(name, lines):
    fitted(built(scaled(UNSEEN[name])), "compiled", max_steps=2)
    assert [name in line for line in handovers(lines)] == [True], lines


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor
    scale = 1.0


def set_level(holder, name):
    return lambda: [LambdaCallback(on_train_epoch_start=lambda run, module: setattr(holder(run), name, level(run)))]


def test_the_data_set_behind_the_trainer_is_guarded(lines):
    kind = scaled(lambda self, _: self.trainer.train_dataloader.dataset.difficulty)
    assert_like_a_plain_fit(kind, callbacks=set_level(lambda run: run.train_dataloader.dataset, "difficulty"))
    assert not handovers(lines)


def test_the_class_of_a_batch_is_guarded(lines):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch.x) * batch.scale, batch.y)

    data = functools.partial(loader, collate_fn=lambda rows: Pair(*default_collate(rows)))
    assert_like_a_plain_fit(Model, data, set_level(lambda _: Pair, "scale"))
    assert not handovers(lines)


@pytest.mark.parametrize("holder", [lambda run: run, lambda _: sys.modules[__name__], lambda _: by_label])
def test_an_attribute_that_appears_is_noticed(holder, lines):
    def appear(run, module):
        vars(holder(run)).pop("late", None)
        if run.current_epoch:
            holder(run).late = True

    kind = scaled(lambda self, _: 1 + hasattr(holder(self.trainer), "late"))
    assert_like_a_plain_fit(kind, callbacks=lambda: [LambdaCallback(on_train_epoch_start=appear)])


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
        lambda patch: patch.setattr(torch, "tanh", torch.sin),
        lambda patch: patch.setattr(torch.Tensor, "__mul__", torch.Tensor.add),
        lambda patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda layer, args, out: 2 * out),
    ],
    ids=["a layer", "what a layer calls", "an operator", "a hook on all layers"],
)
def test_a_patch_to_torch_in_the_middle_of_a_fit_takes_effect(patch):
    results = []
    for execution in ("compiled", "vectorized"):
        with pytest.MonkeyPatch.context() as patcher:
            callback = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.current_epoch or patch(patcher))
            results.append(fitted(built(scaled(lambda *_: 2)), execution, 16, callbacks=[callback]))
    assert_same(*results, exact=False)


def test_a_logged_mean_is_weighted_by_each_batchs_own_size(lines):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.log("x", batch[1].float().mean(), on_step=False, on_epoch=True, batch_size=batch[1].sum())
            return self.loss(batch)

    assert_like_a_plain_fit(Model)
    assert not handovers(lines)


def test_a_check_that_fails_before_any_unchecked_step_only_hands_over(monkeypatch, lines):
    monkeypatch.setattr(origins, "_readable", lambda arguments: [])
    assert_like_a_plain_fit(with_loss(READS["an index from a list"]))
    assert "the loss depends on something that changes" in handovers(lines)[0]


@pytest.mark.parametrize(("change", "found", "first"), [(5, 8, 3), (13, 16, 9), (17, 19, 17)])
def test_a_check_that_fails_later_stops_the_fit_and_names_the_steps(change, found, first, monkeypatch):
    def blind(run, module, batch, batch_idx):
        SETTINGS.scale = 1.0 + (run.global_step >= change)

    monkeypatch.setattr(compiled, "CHECK_EVERY", 8)
    monkeypatch.setattr(Guards, "changed", lambda self: None)
    callbacks = [LambdaCallback(on_train_batch_start=blind)]
    with pytest.raises(RuntimeError, match=f"at step {found}, because the loss .* steps from {first} on may be wrong"):
        fitted(built(scaled(lambda *_: SETTINGS.scale)), "compiled", 160, max_steps=20, callbacks=callbacks)


def test_a_compiler_that_keeps_differing_is_dropped_with_a_warning(monkeypatch, lines):
    monkeypatch.setattr(program, "compiled", lambda graph, cuda: lambda *given: [2 * each for each in graph(*given)])
    with pytest.warns(UserWarning, match="Up to step 3, .* differed from the real one in the loss"):
        fitted(built(Net), "compiled", max_steps=5)
    assert handovers(lines)


def test_checks_change_no_bit_also_where_the_compiler_rounds_otherwise_now_and_then(monkeypatch):
    expected = fitted(built(Counted), "compiled", accumulate_grad_batches=2)
    compare, calls = compiled.first_difference, itertools.count()
    monkeypatch.setattr(compiled, "CHECK_EVERY", 1)
    monkeypatch.setattr(compiled, "first_difference", lambda *args: compare(*args) if next(calls) % 7 else "the loss")
    assert_same(fitted(built(Counted), "compiled", accumulate_grad_batches=2), expected)
    assert next(calls) > 8
