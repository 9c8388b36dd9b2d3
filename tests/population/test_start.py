"""What the start spreads, and what it must leave alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_particles import SwarmModule
from lightning_particles.particles import ParamConfig, Species
from lightning_particles.population.roles import Role
from lightning_particles.population.start import scatter
from lightning_particles.population.storage import Storage
from tests.support.basics import Net, assert_same, built, loader, particles, val_loader
from tests.support.ranks import succeeding, trainer


class Maintains(Net):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(4, 6, padding_idx=0), nn.EmbeddingBag(4, 6, padding_idx=-1)
        self.tied = nn.Linear(6, 4, bias=False)
        self.tied.weight = self.table.weight
        self.bag.weight.data[-1] = 0.5
        self.causal, self.partly = nn.Linear(6, 6), nn.Linear(6, 6)
        self.causal.weight.data.tril_()
        self.partly.weight.register_hook(lambda gradient: gradient * (torch.arange(6) > 1)[:, None])
        self.turn = parametrizations.orthogonal(nn.Linear(6, 4))
        self.normed = parametrizations.weight_norm(nn.Linear(6, 6))
        self.pruned = prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5)
        self.norm = nn.LayerNorm(6)
        self.bare, self.gate = nn.Parameter(0.02 * torch.randn(200)), nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + sum(each.sum() for each in self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def started(init):
    swarm = SwarmModule(built(Maintains), 3, init=init, rule=None, execution="loop", seed=0)
    trainer(max_steps=1).fit(swarm, loader(), val_loader())
    return swarm


def states(init):
    return particles(started(init))


@pytest.mark.parametrize("init", ["perturb", "reset"])
def test_every_weight_differs_but_not_where_the_model_holds_it(init):
    model, swarm = built(Maintains), started(init)
    modules = [swarm.particle(index) for index in range(3)]
    for name, _ in model.named_parameters():
        assert len({str(each.get_parameter(name).tolist()) for each in modules}) == 3, name
    for each in modules:
        assert not each.table.weight[0].any() and (each.bag.weight[-1] == 0.5).all()
        assert not each.causal.weight.triu(1).any()
        assert torch.equal(each.partly.weight[:2], model.partly.weight[:2])
        assert_same(each.turn.weight @ each.turn.weight.T, torch.eye(4), exact=False)
        assert (each.norm.weight - 1).abs().max() < 0.5 and each.gate.abs() < 0.01
        assert each.bare.std().item() == pytest.approx(0.02, rel=0.25)
    alike = torch.corrcoef(torch.stack([modules[1].bare, model.bare]))[0, 1]
    assert alike.abs() < 0.3 if init == "reset" else alike > 0.9


def test_a_reset_is_the_same_on_two_ranks():
    first, second = succeeding(2, states, "reset")
    assert_same(first | second, states("reset"))


def test_a_reset_names_what_it_cannot_spread():
    model = built(Net)
    model.only_padding = nn.Embedding(1, 3, padding_idx=0)
    with pytest.warns(UserWarning, match="leaves 'only_padding.weight' equal") as caught:
        trainer(max_steps=1).fit(SwarmModule(model, 3, init="reset"), loader(), val_loader())
    assert sum("init='reset'" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("init", ["perturb", "reset"])
def test_an_infinite_entry_stays_and_spoils_no_other(init):
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data[0, 1] = -torch.inf
    storage = Storage(layer, {"weight": Role.OWN}, [1] * 3)
    scatter(storage, Species(["weight"], [layer.weight.shape], [ParamConfig()]), init, range(3), {0}, {"weight"}, 0)
    weights = storage.stacked["weight"]
    assert (weights[:, 0, 1] == -torch.inf).all() and weights.isfinite().sum() == 3 * 8
    assert len(weights[:, 2, 2].unique()) == 3
