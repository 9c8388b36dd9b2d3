"""`refit` repeats the winner's training with one plain model."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_particles import Halving, LogUniform, SwarmModule, Uniform
from lightning_particles.data.passes import Passes
from lightning_particles.swarm import starts
from tests.support import ranks
from tests.support.basics import Bowl, Manual, Net, assert_same, built, distance, loader, tensors, trainer, val_loader
from tests.support.tunable import Usual

pytestmark = pytest.mark.filterwarnings("ignore")


class Cut(L.LightningModule):
    """Each step adds the rate to `w`. The rate is halved after every second epoch."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        return -self.w

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": -self.w, "flat": 1.0})

    def configure_callbacks(self):
        return EarlyStopping("val_loss")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, min_lr=0.01)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}


class Cycled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Counts(L.Callback):
    def __init__(self):
        self.samples = {}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.samples[trainer.global_step] = self.samples.get(trainer.global_step, 0) + len(batch[0])


def fitted(model, particles=2, fit=None, shuffle=False, **options):
    swarm = SwarmModule(model, particles, **{"rule": None, "init": "copy", "seed": 0} | options)
    (fit or trainer()).fit(swarm, loader(shuffle=shuffle), val_loader())
    return swarm


@pytest.mark.parametrize("rows", [16, 400])
def test_the_rates_are_the_winners_with_its_plateau_cuts_whatever_the_length_of_an_epoch(rows):
    swarm = fitted(Cut(), fit=trainer(max_epochs=7), search={"lr": LogUniform(0.02, 0.04)})
    rate = swarm.best_hyperparameters["lr"]
    model = swarm.refit(loader(rows), fit := trainer(max_epochs=1))
    assert model.w.item() == pytest.approx(15 * rate + 10 * rate / 2 + 10 * max(0.01, rate / 4), rel=1e-6)
    assert (type(model), model.training, model.hparams.lr, fit.global_step) == (Cut, False, rate, 35)


@pytest.mark.parametrize("kind", [Cycled, Manual])
def test_on_the_same_data_it_gives_the_best_again(kind):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1} if kind is Cycled else {}
    swarm = fitted(built(kind), fit=trainer(max_epochs=3, **options))
    assert_same(swarm.refit(loader()).state_dict(), swarm.best_module().state_dict(), exact=False)


def test_it_stops_at_the_best_step_and_has_the_winners_architecture_also_after_loading():
    search = {"hidden": [3, 16], "learning_rate": LogUniform(0.2, 0.5)}
    swarm = fitted(built(Usual, dropout=0.0), 4, fit := trainer(max_epochs=6), search=search)
    assert 0 < swarm.best_step < 30
    fit.save_checkpoint("swarm.ckpt")
    for each in (swarm, SwarmModule.load_from_checkpoint("swarm.ckpt", model=built(Usual, dropout=0.0))):
        model = each.refit(loader())
        assert_same(model.state_dict(), swarm.best_module().state_dict(), exact=False, tolerance=2e-3)
        assert dict(model.hparams) == dict(swarm.best_module().hparams)


def test_a_step_has_the_samples_of_the_winners_team_and_an_average_is_repeated():
    swarm = SwarmModule(Cut(), 4, search={"lr": Uniform(0.01, 0.1)}, seed=0, every_n_steps=2)
    trainer(max_epochs=2).fit(swarm, loader(shuffle=True), val_loader())
    model = swarm.refit(loader(24, shuffle=True), trainer(callbacks=[counts := Counts()]))
    assert counts.samples == dict.fromkeys(range(10), 4 * 8)
    assert model.w.item() == pytest.approx(swarm.best_module().w.item(), rel=1e-5)


@pytest.mark.long
def test_a_winner_that_is_a_moving_average_is_averaged_again():
    class Zigzag(Cut):
        def training_step(self, batch, batch_idx):
            return self.w * (1.0 if self.global_step % 2 else -1.0) - (self.w if self.global_step == 0 else 0)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", (self.w - 0.15).abs())

        configure_callbacks = L.LightningModule.configure_callbacks

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    swarm = fitted(Zigzag(), 2, trainer(max_steps=144, check_val_every_n_epoch=99), True, rule=Halving(), team_size=2)
    assert swarm.results[0]["kind"] == "mean" and swarm.best_fitness < 0.04
    assert swarm.refit(loader(shuffle=True)).w.item() == pytest.approx(swarm.best_module().w.item(), abs=1e-6)


def on_two_ranks():
    swarm = fitted(Cut(), 4, ranks.trainer(), True, team_size=4, search={"lr": Uniform(0.01, 0.1)})
    alone = swarm.refit(loader(shuffle=True)).w.item() if swarm.trainer.global_rank else None
    fit = trainer(strategy="ddp", devices=2, callbacks=[counts := Counts()])
    return swarm.refit(loader(32, shuffle=True), fit).w.item(), swarm.best_module().w.item(), counts.samples, alone


@pytest.mark.long
def test_two_ranks_divide_the_team():
    for found, expected, samples, alone in ranks.succeeding(2, on_two_ranks):
        assert found == pytest.approx(expected) == (alone or found) and samples == dict.fromkeys(range(10), 2 * 8)


def test_passes_cover_the_data_also_where_the_particles_divided_it():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    divided = Passes(range(10), members=2, sharing=4, ranks=1)
    assert [list(divided), list(divided)] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 0, 1]]
    assert list(Passes(DataLoader(Stream(), None), members=2, sharing=1, ranks=1)) == [0, 1, 2, 0, 1, 2]


def test_a_parameter_that_only_the_swarm_moves_keeps_the_winners_value():
    class Shifted(Cut):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(()), requires_grad=False)

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": (self.shift - 1).abs() - self.w, "flat": 1.0})

    config = {"shift": {"operational": True, "bounds": (0.5, 2)}, "w": {"bounds": (0, 0.35)}}
    swarm = fitted(Shifted(), 4, rule="auto", init="perturb", every_n_steps=2, param_config=config)
    model = swarm.refit(loader())
    assert model.shift == swarm.best_module().shift != 0 and model.w.item() == pytest.approx(0.35)


def test_a_large_model_starts_from_the_one_that_was_passed(monkeypatch):
    monkeypatch.setattr(starts, "_MOST_BYTES", 0)
    swarm = fitted(model := built(Net))
    assert_same(swarm.refit(loader()).state_dict(), swarm.best_module().state_dict(), exact=False)
    assert type(fitted(Net).refit(loader())) is Net
    nn.init.zeros_(model.head.bias)
    for each in (swarm, copy.deepcopy(swarm)):
        with pytest.raises(RuntimeError, match="gone or has been changed"):
            each.refit(loader())


def test_what_cannot_be_refitted_is_named():
    swarm = fitted(Cut(), fit=(spent := trainer(max_epochs=1)))
    with pytest.raises(ValueError, match="new Trainer"):
        swarm.refit(loader(), spent)
    with pytest.raises(TypeError, match="data must be a DataLoader"):
        swarm.refit(TensorDataset(*tensors(8, 0)))
    with pytest.raises(ValueError, match="number of devices that divides 1"):
        swarm.refit(loader(), trainer(devices=2, strategy="ddp_spawn"))
    trainer(max_steps=1).fit(swarm := SwarmModule(Bowl(), gradient=False, fitness=distance))
    with pytest.raises(ValueError, match="gradient=False"):
        swarm.refit(loader())


@pytest.mark.parametrize("search", [{"lr": LogUniform(0.01, 0.1)}, {"width": [3, 5]}])
def test_layers_that_setup_builds_are_built_again(search):
    class Late(Net):
        def __init__(self, width=4):
            super(Net, self).__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            if not hasattr(self, "head"):
                torch.manual_seed(0)
                self.body, self.head = nn.Linear(6, self.hparams.width), nn.Linear(self.hparams.width, 3)

    swarm = fitted(Late(), search=search)
    assert_same(swarm.refit(loader()).state_dict(), swarm.best_module().state_dict(), exact=False)
