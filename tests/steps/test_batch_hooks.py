"""A hook of every batch runs once for all particles where it can, and gives the loop's result either way."""

import lightning as L
import pytest
import torch
from torch import nn

from lightning_particles import SwarmModule
from lightning_particles.sync.group_sync import GroupSync
from tests.support.basics import Net, assert_same, built, loader, particles, trainer, val_loader

CALLS = []


class Observes(Net):
    def __init__(self):
        super().__init__()
        self.average = nn.Buffer(torch.zeros(3))

    def on_train_batch_start(self, batch, batch_idx):
        self.log("inputs", batch[0].mean())
        self.optimizers().param_groups[0]["lr"] = 0.01 * (1 + batch_idx)
        return -1 if batch_idx == 4 else None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        CALLS.append(batch_idx)
        self.average.lerp_(self.head.bias.detach() + outputs["loss"] + batch[1].sum(), 0.5)


class EditsTheBatch(Observes):
    def on_train_batch_start(self, batch, batch_idx):
        if self.current_epoch:
            batch[0].mul_(2)


class ReadsGradients(Observes):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average += self.head.bias.grad


def fitted(kind, execution, batches):
    CALLS.clear()
    swarm = SwarmModule(built(kind), 4, every_n_steps=3, execution=execution, batches=batches, seed=0)
    (run := trainer()).fit(swarm, loader(shuffle=True), val_loader())
    return [dict(each) for each in particles(swarm).values()], dict(run.callback_metrics)


@pytest.mark.parametrize("batches", ["own", "shared"])
@pytest.mark.parametrize("kind", [Observes, EditsTheBatch, ReadsGradients])
def test_it_gives_the_loops_result(kind, batches):
    expected = fitted(kind, "loop", batches)
    assert_same(fitted(kind, "vectorized", batches), expected, exact=False)
    assert kind is not Observes or CALLS == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("reads", [False, True])
def test_only_a_callback_that_uses_the_model_costs_a_copy_in_each_batch(reads, monkeypatch):
    class Counts(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            pl_module.log("step", float(trainer.global_step))

    class Reads(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            pl_module.log("bias", pl_module.model.head.bias.sum())

    copies, follow = [], GroupSync.follow
    monkeypatch.setattr(GroupSync, "follow", lambda *args, **kwargs: copies.append(follow(*args, **kwargs)))
    trainer(max_epochs=4, callbacks=[Reads() if reads else Counts()]).fit(SwarmModule(built(Net), 2), loader())
    assert (len(copies) >= 4 * len(loader())) == reads
