"""What a restarted or replaced particle is given, and who counts as dead."""

from dataclasses import dataclass, field

import lightning as L
import pytest
import torch

from lightning_particles import PullToMean, SwarmModule, SwarmRule
from tests.support.basics import Bowl, Net, assert_same, built, distance, loader, particles, trainer, val_loader


def starting_at(*starts):
    return lambda module, index: module.x.copy_(torch.tensor(starts[index]))


def positions(swarm):
    return [state["x"].tolist() for state in particles(swarm).values()]


@dataclass(frozen=True)
class KeepsTheBest(SwarmRule):
    def move(self, swarm):
        swarm.replace(~swarm.fittest(1))


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_a_replaced_particle_goes_on_as_the_best_does_with_its_optimizer_state(execution):
    def spoil_all_but_the_second(module, index):
        module.head.bias[index] += 0 if index == 1 else 5

    swarm = SwarmModule(
        built(Net), 3, rule=KeepsTheBest(), every_n_steps=6, init=spoil_all_but_the_second, execution=execution, seed=0
    )
    plain = built(Net)
    for model in (swarm, plain):
        trainer().fit(model, loader(), val_loader())
    for state in particles(swarm).values():
        assert_same(dict(state), dict(plain.state_dict()), exact=False)


def test_a_replaced_particle_gets_the_rule_state_of_the_best():
    @dataclass(frozen=True)
    class AddsItsStart(KeepsTheBest):
        def move(self, swarm):
            (block,) = swarm.blocks
            swarm.state("start", block.position)
            super().move(swarm)
            block.position.add_(swarm.state("start", block.position))

    swarm = SwarmModule(Bowl(1), 3, rule=AddsItsStart(), gradient=False, fitness=distance, init=starting_at(5, 1, 9))
    trainer(max_steps=1).fit(swarm)
    assert positions(swarm) == [[2], [2], [2]]


def test_a_dead_particle_restarts_from_a_proposal_that_leads():
    init = starting_at(torch.nan, 0, 3)
    swarm = SwarmModule(Bowl(1), 3, rule=PullToMean(0.0), gradient=False, fitness=distance, init=init)
    trainer(max_steps=1).fit(swarm)
    assert positions(swarm) == [[1.5], [0], [3]]


def test_a_weight_that_is_not_finite_kills_though_the_fitness_never_reads_it():
    swarm = SwarmModule(
        Bowl(2),
        2,
        rule=PullToMean(0.0),
        gradient=False,
        fitness=lambda module, batch: module.x[0],
        init=starting_at([0, torch.inf], [1, 2]),
    )
    trainer(max_steps=1).fit(swarm)
    assert positions(swarm) == [[1, 2], [1, 2]] and swarm.best_fitness == 1


class Slides(Bowl):
    """Each step adds 1. In the third step, the loss of a particle beyond `edge` is infinite, but not its gradient."""

    def __init__(self, edge=torch.inf):
        super().__init__(1)
        self.edge = edge

    def training_step(self, batch):
        return torch.where((self.x.sum() > self.edge) & (self.global_step == 2), torch.inf, 0.0) - self.x.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def test_a_species_that_dies_out_starts_again_from_its_best_with_no_rule_state():
    @dataclass(frozen=True)
    class Counts(SwarmRule):
        seen: list = field(default_factory=list)

        def move(self, swarm):
            swarm.memory["moves"] = swarm.memory.get("moves", torch.tensor(0)) + 1
            own = swarm.state("moves", swarm.cost, fill=0).add_(1)
            self.seen.append((int(swarm.memory["moves"]), int(own[0])))

    rule = Counts()
    swarm = SwarmModule(
        {"doomed": Slides(edge=0), "sound": Slides()},
        1,
        rule={"doomed": rule, "sound": None},
        every_n_steps=1,
        fitness=lambda module, batch: (module.x - 1).abs().sum(),
        init="copy",
    )
    with pytest.warns(UserWarning, match="All particles of 'doomed' died"):
        trainer(max_steps=4).fit(swarm, loader())
    assert rule.seen == [(1, 1), (2, 2), (1, 1)]
    assert positions(swarm) == [[2], [4]], "back to 1 after the third step"


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_callbacks_see_a_living_particle_once_the_leader_has_died(execution):
    seen = []

    class Reads(L.Callback):
        def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
            seen.append(swarm.model.x.item())

    init = starting_at(1, -20)
    swarm = SwarmModule(Slides(edge=0), 2, rule=None, fitness=distance, init=init, execution=execution)
    trainer(max_steps=5, callbacks=[Reads()]).fit(swarm, loader())
    assert seen == [1, 2, 3, -17, -16]


@pytest.mark.parametrize("stop", [3, 5], ids=["before the restart", "after it"])
def test_a_death_outlasts_a_resume(stop):
    def fit(steps, resume=None):
        swarm = SwarmModule(Slides(edge=10), 2, rule=None, every_n_steps=4, fitness=distance, init=starting_at(0, 20))
        run = trainer(max_steps=steps)
        run.fit(swarm, loader(), ckpt_path=resume)
        return swarm, run

    fit(stop)[1].save_checkpoint("stopped.ckpt")
    swarm, run = fit(6, "stopped.ckpt")
    assert positions(swarm) == [[6], [6]] and run.callback_metrics["swarm/restarts"] == 1
