import warnings
from dataclasses import dataclass

import pytest
import torch

from lightning_particles import PSO, SwarmModule, SwarmMonitor, SwarmRule
from lightning_particles.demos import Classifier, DigitsDataModule
from tests.support.basics import Bowl, Net, built, distance, loader, trainer, val_loader


def warned(swarm, *data, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(max_steps=steps, callbacks=[SwarmMonitor()], check_val_every_n_epoch=100).fit(swarm, *data)
    return [str(each.message) for each in caught if str(each.message).startswith("The swarm")]


@dataclass(frozen=True)
class Shake(SwarmRule):
    def move(self, swarm):
        for block in swarm.blocks:
            block.position.copy_(block.of(swarm.best) + 6 * swarm.uniform(block.name, block.position.shape[1:]) - 3)


class Descent(Bowl):
    def training_step(self, batch, batch_idx):
        return distance(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def test_the_default_is_quiet_on_the_digits_though_its_push_costs_a_little():
    swarm = SwarmModule(built(Classifier, width=16, lr=0.1), 6, every_n_steps=15, seed=0)
    assert warned(swarm, DigitsDataModule(), steps=150) == []


def test_textbook_pso_on_a_network_is_told_once_that_it_hurts():
    swarm = SwarmModule(built(Classifier, width=16, lr=0.1), 6, rule=PSO.classic(), every_n_steps=8, seed=0)
    [message] = warned(swarm, DigitsDataModule(), steps=160)
    assert "'model' keep hurting" in message and "PSO()" in message


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"rule": None}, 0), ({"particles": 1}, 0)])
def test_copies_on_the_same_batches_have_collapsed(options, count):
    swarm = SwarmModule(built(Net), every_n_steps=2, init="copy", seed=0, **options)
    messages = warned(swarm, loader(), val_loader(), steps=14)
    assert len(messages) == count and all("collapsed" in each and "shuffle=True" in each for each in messages)


@pytest.mark.parametrize("rule", [PSO(explore=(0.2, 0.8, 0.8)), Shake()])
def test_converging_or_exploring_without_gradients_is_no_fault(rule):
    assert warned(SwarmModule(Bowl(), 6, rule=rule, fitness=distance, gradient=False, seed=0), steps=80) == []


def test_resting_in_a_minimum_is_no_collapse():
    assert warned(SwarmModule(Descent(), 4, fitness=distance, every_n_steps=4, seed=0), loader(), steps=80) == []


def test_starting_at_one_point_without_gradients_is_a_fault():
    [message] = warned(SwarmModule(Bowl(), 4, fitness=distance, gradient=False, init="copy"), steps=3)
    assert "collapsed" in message and "init='perturb'" in message
