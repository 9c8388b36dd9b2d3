"""A fit leaves no trace in the process, and no fit repeats the draws of another."""

import builtins
import ctypes
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader


def draws():
    return [random.random(), float(np.random.rand()), torch.rand(())]


@pytest.mark.parametrize("fails", [False, True])
def test_the_global_generators_go_on_as_if_there_had_been_no_fit(fails, monkeypatch):
    class Hooked(Net):
        def on_train_epoch_end(self):
            assert not fails

    monkeypatch.setattr(ctypes, "CDLL", None)  # the allocator is left alone too
    swarm, before = SwarmModule(Hooked(), 2, every_n_steps=2, seed=0), (builtins.open, rank_zero_only.rank)
    L.seed_everything(5, verbose=False)
    expected = draws()
    L.seed_everything(5, verbose=False)
    with pytest.raises(AssertionError) if fails else torch.enable_grad():
        trainer(num_sanity_val_steps=1).fit(swarm, loader(shuffle=True), val_loader())
    assert_same(draws(), expected)
    assert (builtins.open, rank_zero_only.rank) == before


def test_predictions_draw_as_a_plain_models_do():
    class MonteCarlo(Net):
        def predict_step(self, batch):
            return self(F.dropout(batch[0], training=True))

    def twice(module):
        torch.manual_seed(0)
        return [trainer().predict(module, val_loader()) for _ in range(2)]

    trainer().fit(swarm := SwarmModule(MonteCarlo(), 2), loader())
    assert_same(twice(swarm), twice(swarm.best_module()))


def test_each_fit_shuffles_anew_also_from_a_checkpoint():
    class First(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            seen.extend([batch[1].tolist()] * (batch_idx == 0))

    def fit(swarm):
        (run := trainer(max_epochs=1, callbacks=[First()])).fit(swarm, loader(shuffle=True))
        return run

    seen, swarm = [], SwarmModule(built(Net), 2, seed=0)
    fit(swarm).save_checkpoint("first.ckpt")
    fit(swarm)
    fit(SwarmModule.load_from_checkpoint("first.ckpt", model=Net()))
    assert seen[0] != seen[1] == seen[2]
