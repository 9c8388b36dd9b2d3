"""Among equal particles, a parameter that is trained once for the species goes where a plain fit takes it."""

import pytest
import torch
from torch import nn

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer

SHARED = {"operational": False, "clone": False}


class Scheduled(Net):
    """`rare` has a gradient in every other step. In between, momentum and decay must leave it alone."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Parameter(torch.ones(3))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.rare.square().sum() if batch_idx % 2 else 0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_clip_val": 0.2}, {"accumulate_grad_batches": 2}],
    ids=["scheduled", "clipped", "accumulated"],
)
def test_shared_parameters_follow_the_schedule_clipping_and_accumulation(options, execution):
    config = {"head": SHARED, "rare": SHARED}
    swarm = SwarmModule(built(Scheduled), 2, rule=None, init="copy", param_config=config, execution=execution)
    plain = built(Scheduled)
    for model in (swarm, plain):
        trainer(**options).fit(model, loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()), exact=False)
