"""In a search, `PSO()` averages an island's weights between swarm steps."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_particles import PSO, LogUniform, SwarmModule, Uniform
from lightning_particles.rules.averaging import average
from tests.support import ranks
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader, val_loss
from tests.support.tunable import Usual, row_of

RATE = {"lr": LogUniform(1e-3, 3e-2)}
FIRST = 80  # the first average: three swarm steps of 25, and five more steps


def fitted(model, fit, count=4, checkpoint=None, **options):
    swarm = SwarmModule(model, count, **{"rule": PSO(), "search": RATE, "every_n_steps": 25, "seed": 0, **options})
    fit.fit(swarm, loader(400, shuffle=True), val_loader(), ckpt_path=checkpoint)
    return swarm


def stacked(swarm, name="head.weight"):
    return torch.stack([each[name] for each in particles(swarm).values()])


class Alike(L.Callback):
    """The steps after which all particles have the same weights."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
        if len(stacked(swarm).unique(dim=0)) == 1 and trainer.global_step not in self.steps:
            self.steps.append(trainer.global_step)


class Maintains(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.head.weight.data.div_(self.head.weight.data.norm())


@pytest.mark.parametrize(
    ("model", "options", "accumulate", "expected"),
    [
        (Net, {}, 1, [80, 85, 105, 110]),
        pytest.param(Net, {}, 2, [80, 85, 105, 110], marks=pytest.mark.long),
        pytest.param(Net, {"every_n_steps": 32}, 1, [101, 106, 111], marks=pytest.mark.long),
        pytest.param(Net, {"every_n_steps": 24}, 1, [], marks=pytest.mark.long),
        (Net, {"rule": PSO(momentum=0.5)}, 1, []),
        pytest.param(Net, {"search": None}, 1, [], marks=pytest.mark.long),
        (Maintains, {}, 1, []),
    ],
)
def test_when_weights_are_averaged(model, options, accumulate, expected):
    fit = trainer(max_steps=120, callbacks=[alike := Alike()], accumulate_grad_batches=accumulate)
    fitted(built(model), fit, **options)
    assert alike.steps == expected


class Wide(Noisy):
    """Has a tensor too large to be joined with others, and one of another type."""

    def __init__(self):
        super().__init__(width=3000)
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_each_island_gets_the_mean_of_its_operational_weights(execution, monkeypatch):
    options = {"count": 6, "islands": 2, "execution": execution, "param_config": {"head.bias": {"operational": False}}}
    averaged = fitted(built(Wide), trainer(max_steps=FIRST), **options)
    monkeypatch.setattr("lightning_particles.rules.averaging.average", lambda island: None)
    apart = fitted(built(Wide), trainer(max_steps=FIRST), **options)
    for name in ("body.0.weight", "body.1.bias", "head.weight", "scale"):
        before = stacked(apart, name).unflatten(0, (2, 3))
        assert not before[0, 0].equal(before[0, 1])
        torch.testing.assert_close(stacked(averaged, name), before.mean(1).repeat_interleave(3, 0))
    for name in ("head.bias", "body.1.running_mean"):
        assert stacked(averaged, name).equal(stacked(apart, name))


class Spoiled(Net):
    """The step after `at` multiplies the loss of the particles that were marked. Under SGD, it throws them far."""

    def __init__(self, at, factor):
        super().__init__()
        self.at, self.factor = at, factor
        self.register_buffer("marked", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * torch.where(self.marked * (self.global_step == self.at) > 0, self.factor, 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def spoiled(at, factor, steps, marked=(2,)):
    def mark(module, index):
        module.marked.fill_(index in marked)

    return fitted(built(Spoiled, at, factor), trainer(max_steps=steps), init=mark)


@pytest.mark.parametrize("factor", [1e6, torch.nan])
def test_a_particle_that_blows_up_stays_out_of_the_mean(factor):
    weights = stacked(spoiled(FIRST - 2, factor, FIRST))
    assert len(weights.unique(dim=0)) == 1 and weights.abs().max() < 5


@pytest.mark.parametrize("at", [73, 98])
def test_a_particle_that_blew_up_before_a_swarm_step_restarts_without_its_momentum(at):
    swarm = spoiled(at, 1e6, at + 16)
    assert stacked(swarm).abs().max() < 5
    assert max(val_loss(swarm.particle(index)) for index in range(4)) < 1


def test_weights_that_are_all_dead_do_not_become_zeros(monkeypatch):
    seen = []

    def note(island):
        average(island)
        seen.append(island.group.particles.storage.stacked["head.weight"].clone())

    monkeypatch.setattr("lightning_particles.rules.averaging.average", note)
    with pytest.raises(RuntimeError, match="not finite"):
        spoiled(FIRST - 2, torch.nan, 100, marked=range(4))
    assert seen and all(each.isnan().all() for each in seen)


class Freezes(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == FIRST - 2:
            self.head.requires_grad_(False)


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_a_weight_that_was_frozen_since_the_swarm_step_stays(execution):
    before, after = (fitted(built(Freezes), trainer(max_steps=each), execution=execution) for each in (78, FIRST))
    assert stacked(before).equal(stacked(after)) and len(stacked(after).unique(dim=0)) == 4
    assert len(stacked(after, "body.0.weight").unique(dim=0)) == 1


SEARCH = {"learning_rate": LogUniform(1e-3, 3e-2), "dropout": Uniform(0, 0.5)}


def outcome(count, islands, widths=(8,), callbacks=(), checkpoint=None):
    fit = ranks.trainer(max_steps=112, callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
    search = SEARCH | ({"hidden": list(widths)} if len(widths) > 1 else {})
    swarm = fitted(built(Usual), fit, count, checkpoint, search=search, islands=islands, execution="loop")
    return particles(swarm), swarm.results


@pytest.mark.parametrize(("size", "population"), [(2, (6, 3)), (3, (6, 1, (8, 9)))])
def test_several_ranks_give_the_bits_of_one(size, population):
    """Islands lie within one rank, across two, and away from the third."""
    weights, results = outcome(*population)
    shared = ranks.succeeding(size, outcome, *population)
    assert_same({index: each for own, _ in shared for index, each in own.items()}, weights)
    assert all(own == results for _, own in shared)


@pytest.mark.long
def test_a_resume_is_exact_before_at_and_after_an_average(tmp_path):
    whole = outcome(4, 2, callbacks=[ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)])
    for step in (75, 79, 80, 83):
        assert_same(outcome(4, 2, checkpoint=tmp_path / f"step={step}.ckpt"), whole)


class Aims(Net):
    """Learns a bias of `aim`, and is judged by how close that is to 0.8."""

    def __init__(self):
        super().__init__()
        self.aim, self.offset = 0.0, nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 5 * (self.offset - self.aim).square()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch) + 10 * (self.offset - 0.8).square())


def test_a_value_outside_the_optimizer_is_found_and_stays_under_trial():
    search = {"lr": LogUniform(1e-4, 1e-1), "aim": Uniform(0, 1)}
    swarm = fitted(built(Aims), trainer(max_steps=500), 16, search=search)
    aims = torch.tensor([row_of(swarm, index)["aim"] for index in range(16)])
    assert abs(aims.mean() - 0.8) < 0.08 and 0.03 < aims.std() < 0.1


def test_the_starts_cover_each_range_in_every_island_and_in_all():
    swarm = fitted(built(Usual), trainer(max_steps=1), 16, search={"dropout": Uniform(0, 0.5)}, islands=4, rule=None)
    positions = torch.tensor([2 * row_of(swarm, index)["dropout"] for index in range(16)])
    assert (16 * positions).long().sort().values.tolist() == list(range(16))
    assert (4 * positions).long().view(4, 4).sort().values.tolist() == [[0, 1, 2, 3]] * 4
