"""Whatever is scored or trained on lies within its bounds."""

from dataclasses import dataclass, field

import lightning as L
import pytest
import torch

from lightning_particles import SwarmModule, SwarmRule, Uniform
from tests.support.basics import Bowl, distance, loader, particles, trainer


class Descent(Bowl):
    def training_step(self, batch):
        return distance(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def test_a_proposal_outside_the_bounds_is_scored_at_their_edge():
    @dataclass(frozen=True)
    class ProposesTheOptimum(SwarmRule):
        def propose(self, swarm):
            return [swarm.moved(swarm.best_particle, {"x": torch.tensor([1.5])}, "optimum")]

        def move(self, swarm):
            pass

    bounds = {"x": {"bounds": (-1, 1)}}
    swarm = SwarmModule(
        Bowl(1), 2, rule=ProposesTheOptimum(), gradient=False, fitness=distance, init="copy", param_config=bounds
    )
    trainer(max_steps=1).fit(swarm)
    assert (swarm.best_module().x.item(), swarm.best_fitness) == (1, 0.25)


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize("clone", [True, False], ids=["own", "shared"])
def test_gradient_steps_stop_at_the_bounds(clone, execution):
    config = {"x": {"bounds": (-1, 1), "operational": False, "clone": clone}}
    model = Descent(1)
    model.other = torch.nn.Parameter(torch.zeros(1))
    swarm = SwarmModule(model, 2, rule=None, init="copy", param_config=config, execution=execution)
    trainer(max_steps=3).fit(swarm, loader())
    assert swarm.particle(1).x.item() == 1, "free steps reach 0.75, 1.125 and 1.3125"


def test_a_searched_value_that_overshoots_comes_back_from_the_end_of_its_range():
    @dataclass(frozen=True)
    class Overshoots(SwarmRule):
        seen: list = field(default_factory=list)

        def move(self, swarm):
            self.seen.append(swarm.searched["lr"].tolist())
            next(block for block in swarm.blocks if block.searched).position.add_(-0.25 if swarm.step else 5)

    rule = Overshoots()
    swarm = SwarmModule(Descent(1), 2, rule=rule, every_n_steps=1, search={"lr": Uniform(0.1, 0.2)}, seed=0)
    trainer(max_steps=3).fit(swarm, loader())
    assert rule.seen[1:] == [[1, 1], [0.75, 0.75]]


def test_an_average_of_weights_at_a_tiny_bound_is_not_rounded_past_it():
    """The mean is summed in fixed point, where 1e-20 beside 1 becomes 0."""

    class PressesOnTheBound(Descent):
        def training_step(self, batch):
            return self.x[0] + (self.x[1] - 1).square()

    class Lowest(L.Callback):
        value = torch.inf

        def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
            self.value = min(self.value, *(state["x"][0].item() for state in particles(swarm).values()))

    search, bounds = {"lr": Uniform(0.1, 0.2)}, {"x": {"bounds": (1e-20, 2)}}
    swarm = SwarmModule(
        PressesOnTheBound(), 2, every_n_steps=25, search=search, fitness=distance, param_config=bounds, seed=0
    )
    lowest = Lowest()
    trainer(max_steps=81, callbacks=[lowest]).fit(swarm, loader())  # the first average follows step 80
    assert lowest.value == torch.tensor(1e-20).item()
