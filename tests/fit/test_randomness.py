"""Draws that must be independent differ, and the seed fixes them all."""

from dataclasses import dataclass, field

import pytest
import torch

from lightning_particles import SwarmModule, SwarmRule
from tests.support.basics import Bowl, distance, loader, trainer


class KeepsDraws(Bowl):
    """Each step leaves its draw in one entry of `x`."""

    def training_step(self, batch):
        return -self.x[self.global_step] * torch.rand(())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_a_step_draws_anew_for_each_particle_batch_epoch_and_seed(execution):
    def draws(seed):
        swarm = SwarmModule(KeepsDraws(4), 3, rule=None, fitness=distance, init="copy", execution=execution, seed=seed)
        trainer(max_epochs=2).fit(swarm, loader(16))
        return [draw for index in range(3) for draw in swarm.particle(index).x.tolist()]

    first = draws(0)
    assert first == draws(0) and len({*first, *draws(1)}) == 2 * 3 * 4


def test_a_rule_draws_anew_for_each_particle_purpose_step_species_and_seed():
    @dataclass(frozen=True)
    class Draws(SwarmRule):
        seen: list = field(default_factory=list)

        def move(self, swarm):
            for purpose in ("one", "another"):
                self.seen.extend(swarm.uniform(purpose).tolist())

    def draws(seed):
        rule = Draws()
        swarm = SwarmModule({"a": Bowl(), "b": Bowl()}, 3, rule=rule, gradient=False, fitness=distance, seed=seed)
        trainer(max_steps=2).fit(swarm)
        return rule.seen

    first = draws(0)
    assert first == draws(0) and len({*first, *draws(1)}) == 3 * 2 * 2 * 2 * 2
