"""A step that vmap gets wrong, or gives up on halfway, still ends where a plain fit ends."""

import torch
import torchmetrics as tm

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer


def assert_looped_like_plain_fits(kind):
    def scale(module, index):
        module.head.weight.mul_(1 + index)

    swarm = SwarmModule(built(kind), 2, rule=None, init=scale, seed=0)
    trainer().fit(swarm, loader())
    for index in range(2):
        plain = built(kind)
        with torch.no_grad():
            scale(plain, index)
        trainer().fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)
    assert not swarm.vectorized


def test_a_step_that_silently_reads_the_first_particles_weights_is_looped_over(lines):
    class ReadsThroughAClosure(Net):
        def __init__(self):
            super().__init__()
            self.target = lambda weight=self.head.weight: weight.detach().sum(1)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.head.bias - self.target()).square().sum()

    assert_looped_like_plain_fits(ReadsThroughAClosure)
    assert any("Looping" in line and "did not reproduce" in line for line in lines)


def test_a_step_that_fails_under_vmap_changes_the_rate_and_attributes_only_once():
    class FailsLate(Net):
        weight = 1.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 3:
                self.optimizers().param_groups[0]["lr"] *= 0.5
                self.weight *= 2
                self.log("item", loss.item())
            return loss + 0.1 * self.weight * self.head.bias.sum()

    assert_looped_like_plain_fits(FailsLate)


def test_a_step_that_fails_under_vmap_counts_only_once_in_the_epochs_metrics():
    class FailsLate(Net):
        def __init__(self):
            super().__init__()
            self.summed = tm.MeanSquaredError()
            self.listed = tm.SpearmanCorrCoef()

        def training_step(self, batch, batch_idx):
            for name in ("summed", "listed"):
                getattr(self, name).update(self(batch[0])[:, 0].detach(), batch[0][:, 0])
                self.log(name, getattr(self, name), on_step=False, on_epoch=True)
            loss = self.loss(batch)
            return 2 * loss if batch_idx == 3 and loss.item() > 0 else loss

    swarm, logs = SwarmModule(built(FailsLate), 2, rule=None, init="copy", seed=0), []
    for model in (swarm, built(FailsLate)):
        run = trainer(max_epochs=1)
        run.fit(model, loader())
        logs.append([run.callback_metrics[name] for name in ("summed", "listed")])
    assert_same(*logs, exact=False)
    assert not swarm.vectorized
