"""The swarm leaves alone what the model freezes, and returns no best that breaks what the model maintains."""

import lightning as L
import pytest
import torch

from lightning_particles import PullToMean, SwarmModule
from tests.support.basics import Net, assert_same, built, loader, val_loader
from tests.support.ranks import succeeding, trainer
from tests.sync.comparing import Ramp


class FreezesAtTheStart(Net):
    def on_train_start(self):
        self.body.requires_grad_(False)


class FreezesInTheFirstEpoch(Net):
    def on_train_epoch_start(self):
        self.body.requires_grad_(False)


class ExtractsFeatures(Net):
    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.head(features)


def bodies(kind, init="perturb"):
    swarm = SwarmModule(built(kind), 4, every_n_steps=2, init=init, seed=0)
    trainer().fit(swarm, loader(shuffle=True), val_loader())
    return [dict(each.body.state_dict()) for each in (swarm.best_module(), *map(swarm.particle, swarm.local_particles))]


@pytest.mark.parametrize("init", ["perturb", "reset"])
@pytest.mark.parametrize("kind", [FreezesAtTheStart, FreezesInTheFirstEpoch, ExtractsFeatures])
def test_a_layer_that_never_trains_keeps_the_users_weights(kind, init):
    assert_same(bodies(kind, init), [dict(built(Net).body.state_dict())] * 5)


def test_a_layer_frozen_later_stops_moving_unless_the_config_asks():
    class Freezes(Net):
        def on_train_epoch_start(self):
            self.body.requires_grad_(self.current_epoch == 0)

    class Keep(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            kept.append(pl_module.particle(2).body[0])

    kept, config = [], {"body.0.bias": {"operational": True}}
    swarm = SwarmModule(built(Freezes), 4, every_n_steps=2, param_config=config, seed=0)
    trainer(callbacks=[Keep()]).fit(swarm, loader(shuffle=True), val_loader())
    assert torch.equal(kept[0].weight, kept[1].weight) and not torch.equal(kept[0].bias, kept[1].bias)


class ClampsInAHook(Ramp):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.w.data.clamp_(max=0.5)


class RebindsInAHook(Ramp):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.w.data = self.w.data.clamp(max=0.5)


class ClampsAfterTheUpdate(Ramp):
    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.w.data.clamp_(max=0.5)


class ClampsByHand(Ramp):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(-self.w)
        self.optimizers().step()
        with torch.no_grad():
            torch.clamp(self.w, max=0.5, out=self.w)


def best_weight(kind):
    swarm = SwarmModule(kind(), 4, every_n_steps=4, seed=0)
    trainer().fit(swarm, loader(), val_loader())
    return swarm.best_module().w.item()


CLAMPS = [ClampsInAHook, RebindsInAHook, ClampsAfterTheUpdate, ClampsByHand]


@pytest.mark.parametrize("kind", CLAMPS)
def test_the_best_keeps_a_clamp(kind):
    assert best_weight(kind) == 0.5


def test_the_best_keeps_a_unit_norm_that_the_mean_and_the_start_would_break():
    class OnASphere(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.head.weight.data /= self.head.weight.data.norm()

    model = built(OnASphere)
    model.on_train_batch_end(None, None, 0)
    swarm = SwarmModule(model, 4, rule=PullToMean(), every_n_steps=2, fitness=lambda m, _: m.head.weight.norm(), seed=0)
    trainer().fit(swarm, loader(shuffle=True), val_loader())
    assert swarm.best_fitness == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_an_ordinary_optimizer_lets_a_proposal_lead(execution):
    swarm = SwarmModule(Ramp(), 4, every_n_steps=4, init="copy", execution=execution)
    trainer(max_steps=4).fit(swarm, loader(), val_loader())
    assert swarm.best_module().w.item() == pytest.approx(0.8)  # the mean, pushed ahead by the way it came


def everything():
    return [best_weight(kind) for kind in CLAMPS], bodies(ExtractsFeatures)


def test_two_ranks_keep_them_too():
    for weights, found in succeeding(2, everything):
        assert weights == [0.5] * len(CLAMPS)
        assert_same(found, [dict(built(Net).body.state_dict())] * 3)


def test_a_parameter_with_infinite_entries_kills_no_particle():
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.prior = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))

        def forward(self, x):
            return super().forward(x) * self.prior.softmax(0)[0]

    swarm, run = SwarmModule(built(Masked), 3, every_n_steps=2, seed=0), trainer()
    run.fit(swarm, loader(shuffle=True), val_loader())
    assert run.callback_metrics["swarm/restarts"] == 0 and swarm.best_module().prior[1] == -torch.inf
