"""An exception kills one particle, unless it strikes them all."""

import traceback

import pytest
import torch
from torch import nn

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, particles, val_loader
from tests.support.ranks import on_ranks, succeeding, trainer


class Fragile(Net):
    """A large `mark` poisons the particle, by an exception or by a NaN."""

    def __init__(self, where, raises):
        super().__init__()
        self.where, self.raises, self.mark = where, raises, nn.Buffer(torch.zeros(()))

    def check(self, where):
        if where == self.where and self.mark > 0 and self.global_step > 0:
            if self.raises:
                raise FloatingPointError("diverged")
            return torch.nan
        return 0.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.check("step")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.head.bias.data += self.check("hook")

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch) + self.check("scoring"))


def fragile_fit(where, raises, marked=(2,)):
    def init(module, index):
        module.mark.fill_(index in marked)
        module.head.weight.mul_(1 + index)

    swarm, run = SwarmModule(built(Fragile, where, raises), 3, init=init, every_n_steps=3, seed=0), trainer()
    run.fit(swarm, loader(shuffle=True), val_loader())
    return {index: dict(each) for index, each in particles(swarm).items()}, run.callback_metrics["swarm/restarts"]


PLACES = ["step", "hook", "scoring"]


@pytest.mark.parametrize("where", PLACES)
def test_a_particle_that_raises_restarts_as_one_that_is_not_finite_does(where):
    expected = fragile_fit(where, raises=False)
    with pytest.warns(UserWarning, match=r"(?s)Particle 2 of 'model' raised.*FloatingPointError: diverged") as caught:
        assert_same(fragile_fit(where, raises=True), expected, exact=False)
    assert expected[1] == 1 and sum("raised" in str(each.message) for each in caught) == 1


def everywhere():
    return [fragile_fit(where, raises=True) for where in PLACES]


def test_the_only_particle_of_a_rank_may_raise():
    expected = everywhere()
    for found in succeeding(2, everywhere):
        for (own, restarts), (all_of_them, _) in zip(found, expected, strict=True):
            assert_same([own, float(restarts)], [{index: all_of_them[index] for index in own}, 1.0], exact=False)


@pytest.mark.parametrize("where", PLACES)
def test_a_bug_that_strikes_all_particles_keeps_its_traceback(where):
    with pytest.raises(FloatingPointError) as caught:
        fragile_fit(where, raises=True, marked=(0, 1, 2))
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "check"


def test_it_does_so_on_every_rank():
    assert [type(each) for each in on_ranks(2, fragile_fit, "step", True, (0, 1, 2))] == [FloatingPointError] * 2


def test_a_bad_example_surfaces_though_each_particle_meets_it_at_another_step():
    data = loader(shuffle=True, batch_size=2)
    data.dataset.tensors[1][7] = 99
    with pytest.raises(IndexError, match="99 is out of bounds"), pytest.warns(UserWarning, match="counts as dead"):
        trainer(max_epochs=1).fit(SwarmModule(built(Net), 3, every_n_steps=1, seed=0), data, val_loader())
