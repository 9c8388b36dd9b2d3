"""A dead particle harms no other."""

import pytest
import torch

from lightning_particles import SwarmModule
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader, val_loss


class Marked(Noisy):
    """The particle whose buffer is set has a bad loss in the second step."""

    def __init__(self, factor=torch.nan, summand=0.0):
        super().__init__()
        self.factor, self.summand = factor, summand
        self.register_buffer("marked", torch.tensor(False))

    def training_step(self, batch, batch_idx):
        now = self.marked & (self.global_step == 1)
        loss = self.loss(batch) * torch.where(now, self.factor, 1.0) + torch.where(now, self.summand, 0.0)
        self.log("train_loss", loss, on_epoch=True)
        return loss


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize("fault", [(torch.nan, 0.0), (torch.inf, 0.0), (1.0, torch.inf)])
def test_a_dead_particle_harms_no_other_and_restarts_from_the_best(fault, execution):
    def run(dying, steps):
        swarm = SwarmModule(
            built(Marked, *fault),
            3,
            rule=None,
            every_n_steps=3,
            execution=execution,
            seed=0,
            init=lambda module, index: module.marked.fill_(index == dying),
        )
        fit = trainer(max_steps=steps, gradient_clip_val=0.5)
        fit.fit(swarm, loader(shuffle=True), val_loader())
        return swarm, fit.callback_metrics

    swarm, _ = run(0, 3)
    best = min((1, 2), key=lambda index: val_loss(swarm.particle(index)))
    assert_same(particles(swarm)[0], particles(swarm)[best])

    (swarm, logs), (unharmed, _) = run(0, 5), run(None, 5)
    assert_same([particles(swarm)[index] for index in (1, 2)], [particles(unharmed)[index] for index in (1, 2)])
    assert all(tensor.isfinite().all() for tensor in particles(swarm)[0].values())
    assert logs["swarm/restarts"] == 1 and logs["train_loss_epoch"].isfinite()


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_fitness_that_is_not_finite_ranks_last_and_ties_go_to_the_lowest_index(mode, bad):
    swarm = SwarmModule(
        built(Net),
        3,
        gradient=False,
        mode=mode,
        every_n_steps=9,
        init=lambda module, index: module.head.bias.fill_(index),
        fitness=lambda module, batch: torch.where(module.head.bias[0] == 0, bad, 7.0),
    )
    trainer(max_steps=1).fit(swarm)
    assert (swarm.best_fitness, float(swarm.best_module().head.bias.detach()[0])) == (7, 1)


def test_a_species_that_dies_out_restarts_from_its_best_and_the_others_go_on():
    doomed = built(Marked)
    doomed.marked.fill_(True)
    swarm, fit = SwarmModule({"doomed": doomed, "sound": built(Net)}, 2, every_n_steps=3), trainer()
    with pytest.warns(UserWarning, match="All particles of 'doomed' died"):
        fit.fit(swarm, loader(shuffle=True), val_loader())
    assert fit.callback_metrics["swarm/restarts"] == 2
    assert all(val_loss(swarm.particle(index)) < 1.2 for index in range(4))
