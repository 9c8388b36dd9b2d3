"""The fitness is the number that a plain validation gives, and the logs say who has it."""

import pytest
import torch

from lightning_particles import PullToBest, SwarmModule
from tests.support.basics import Bowl, Net, built, distance, loader, trainer, val_loader, val_loss


class Reduces(Net):
    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("val_loss", loss)
        self.log("weighted", loss, batch_size=1 + 5 * batch_idx)
        self.log("highest", loss, reduce_fx="max")
        self.log("lowest", loss, reduce_fx=torch.min)


@pytest.mark.parametrize(
    ("name", "limit"), [("weighted", 1.0), ("highest", 1.0), ("lowest", 1.0), ("val_loss", 2), ("val_loss", 0.4)]
)
def test_the_fitness_is_reduced_and_limited_as_a_plain_validation_is(name, limit):
    swarm = SwarmModule(built(Reduces), 2, fitness=name, seed=0)
    trainer(max_steps=2, limit_val_batches=limit).fit(swarm, loader(), val_loader())
    (scores,) = trainer(limit_val_batches=limit).validate(swarm.best_module(), val_loader(), verbose=False)
    assert swarm.best_fitness == pytest.approx(scores[name], rel=1e-5)


def test_validation_in_a_fit_sees_the_leader_even_when_an_earlier_best_is_better():
    class Ruins(Net):
        def training_step(self, batch, batch_idx):
            return -self.loss(batch)

    swarm, run = SwarmModule(built(Ruins), 3, rule=None, seed=0), trainer()
    run.fit(swarm, loader(), val_loader())
    leader = min(val_loss(swarm.particle(index)) for index in range(3))
    assert swarm.best_fitness + 0.1 < leader == pytest.approx(float(run.callback_metrics["val_loss"]), rel=1e-5)


@pytest.mark.parametrize(("mode", "best", "worst"), [("min", 1, 16), ("max", 16, 1)])
def test_best_and_worst_follow_the_mode_and_leave_out_the_dead(mode, best, worst):
    swarm = SwarmModule(
        Bowl(1),
        4,
        rule=PullToBest(),
        gradient=False,
        every_n_steps=9,
        fitness=distance,
        mode=mode,
        init=lambda module, index: module.x.fill_([torch.nan, 3.5, 5.5, 2.5][index]),
    )
    run = trainer(max_steps=1)
    run.fit(swarm)
    assert [run.callback_metrics[f"swarm/{name}_fitness"] for name in ("best", "mean", "worst")] == [best, 7, worst]
