"""When swarm steps and schedulers take their turns."""

from dataclasses import dataclass, field

import pytest
import torch

from lightning_particles import SwarmModule, SwarmRule
from tests.support.basics import Bowl, distance, loader, particles, trainer


class Slides(Bowl):
    """Each optimizer step adds the rate, which starts at 1."""

    def __init__(self, decay=1.0):
        super().__init__(1)
        self.decay = decay

    def training_step(self, batch):
        return -self.x.sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@dataclass(frozen=True)
class Notes(SwarmRule):
    seen: list = field(default_factory=list)

    def begin(self, swarm):
        self.seen.append("begin")

    def move(self, swarm):
        self.seen.append((swarm.step, swarm.blocks[0].position[0].item()))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rule_begins_once_and_moves_once_in_every_n_optimizer_steps_across_a_resume(accumulate):
    rule = Notes()
    for steps, resume in ((4, None), (10, "stopped.ckpt")):
        swarm = SwarmModule(Slides(), 2, rule=rule, every_n_steps=3, fitness=distance, init="copy", seed=0)
        run = trainer(max_steps=steps, accumulate_grad_batches=accumulate)
        run.fit(swarm, loader(32), ckpt_path=resume)
        run.save_checkpoint("stopped.ckpt")
    assert rule.seen == ["begin", (0, 3), (1, 6), (2, 9)]


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_each_species_follows_its_own_scheduler(execution):
    models = {"halves": Slides(0.5), "quarters": Slides(0.25)}
    swarm = SwarmModule(models, 2, rule=None, fitness=distance, init="copy", execution=execution)
    trainer(max_steps=3).fit(swarm, loader())
    assert [state["x"].item() for state in particles(swarm).values()] == [1.75, 1.75, 1.3125, 1.3125]
