"""The model that a fit returns is the one that the user would call best, under the score that is shown for it."""

import warnings

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_particles import load_best
from tests.support.basics import Net, built, loader, val_loader, val_loss
from tests.support.ranks import succeeding, trainer
from tests.sync.comparing import Ramp, twins


def accuracy(module, batch):
    return (module(batch[0]).argmax(1) == batch[1]).float().mean()


class Accurate(Net):
    def __init__(self):
        super().__init__()
        self.metric = tm.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch, batch_idx):
        self.metric.update(self(batch[0]), batch[1])
        value = accuracy(self, batch)
        self.log_dict({"val/acc1": value, "hits": self.metric, "neg_acc": -value, "val_err": 1 - value})
        return value


@pytest.mark.parametrize(
    ("fitness", "mode", "advice"),
    [
        *[(each, "min", "mode='max'") for each in ("val/acc1", "hits", accuracy)],
        ("val_err", "max", "mode='min'"),
        *[(*each, None) for each in (("hits", "max"), ("neg_acc", "min"), ("val_err", "min"))],
    ],
)
def test_a_mode_that_looks_the_wrong_way_round_is_warned_of_before_training(fitness, mode, advice):
    class Stop(L.Callback):
        def on_train_batch_start(self, *_):
            raise InterruptedError

    with warnings.catch_warnings(record=True) as caught, pytest.raises(InterruptedError):
        warnings.simplefilter("always")
        trainer(callbacks=[Stop()]).fit(twins(Accurate(), fitness=fitness, mode=mode), loader(), val_loader())
    assert [advice in text for each in caught if "mode=" in (text := str(each.message))] == [True] * bool(advice)


def test_a_returned_accuracy_is_not_taken_for_the_loss():
    trainer(max_epochs=5).fit(swarm := twins(built(Accurate)), loader(), val_loader())
    assert swarm.best_fitness == pytest.approx(val_loss(swarm.best_module()), rel=1e-5)


def test_a_best_that_is_still_the_start_is_warned_of():
    with pytest.warns(UserWarning, match="still its start.* from 1 to 2.*mode="):
        trainer().fit(twins(Ramp(), fitness=lambda module, batch: 1 + module.w), loader(), val_loader())


class Annealed(Ramp):
    """Every step improves the model, but the loss grows faster."""

    beta = 0.0

    def on_train_epoch_start(self):
        self.beta = self.current_epoch + 1.0

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.beta - self.w)


class AnnealedBuffer(Annealed):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(()))

    def on_train_epoch_start(self):
        self.weight += 1

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.weight - self.w)


class AnnealedByStep(Ramp):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.global_step / 5 - self.w)


def annealed(kind, **options):
    trainer(**{"max_epochs": 3} | options).fit(swarm := twins(kind(), every_n_steps=2), loader(), val_loader())
    return [swarm.best_module().w.item(), swarm.best_fitness]


@pytest.mark.parametrize("options", [{}, {"check_val_every_n_epoch": 9}], ids=["validated", "never validated"])
@pytest.mark.parametrize("kind", [Annealed, AnnealedBuffer, AnnealedByStep])
def test_a_fitness_that_changes_does_not_keep_an_early_model(kind, options):
    with pytest.warns(UserWarning, match="fitness.*changes during the fit") as caught:
        assert annealed(kind, **options) == pytest.approx([1.5, 1.5], abs=1e-5)
    assert sum("changes during" in str(each.message) for each in caught) == 1


def test_an_early_model_that_is_really_the_best_stays_so_in_silence():
    class Overshoots(Annealed):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", (self.w - 0.6).abs())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fitness")
        assert annealed(Overshoots) == pytest.approx([0.6, 0], abs=1e-5)


def test_saving_a_checkpoint_changes_no_result_and_holds_the_best_of_that_moment():
    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, *_):
            seen.append(round(pl_module.best_fitness, 4))

    def fit(**options):
        swarm = twins(Ramp(), every_n_steps=4, fitness=lambda module, batch: (module.w - 0.2).abs() + 0.01 * module.w)
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
        trainer(callbacks=[Watch(), saver], enable_checkpointing=True).fit(swarm, loader(), val_loader(), **options)

    seen = []
    fit()
    assert seen == [0.2] * 10
    assert load_best("step=2.ckpt", Ramp()).w.item() == pytest.approx(0.2)
    fit(ckpt_path="step=2.ckpt")
    assert seen == [0.2] * 18


class TwoScores(Ramp):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": (self.w - 0.5).abs(), "val_reach": -(self.w - 1).abs()})


def monitored():
    saver = ModelCheckpoint(".", monitor="val_reach", mode="max", save_top_k=2, save_last=True)
    run, swarm = trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True), twins(TwoScores())
    run.fit(swarm, loader(), val_loader())
    files = [saver.best_model_path, saver.last_model_path]
    weights = [each.w.item() for each in (swarm.best_module(), *(load_best(path, TwoScores()) for path in files))]
    return [*weights, run.validate(swarm, val_loader(), ckpt_path="best", verbose=False)[0]["val_reach"]]


def test_a_file_that_is_kept_for_a_score_loads_the_model_with_that_score():
    with pytest.warns(UserWarning, match="ckpt_path replaces the swarm's results.*by the checkpoint's 0.5"):
        assert monitored() == pytest.approx([0.5, 1.0, 0.5, 0.0], abs=1e-5)


def everything():
    return annealed(Annealed), annealed(AnnealedBuffer), monitored()


def test_two_ranks_pick_the_same():
    for first, second, files in succeeding(2, everything):
        assert [*first, *second, *files] == pytest.approx([1.5] * 4 + [0.5, 1.0, 0.5, 0.0], abs=1e-5)


def test_a_spent_trainer_is_named_as_the_cause():
    (run := trainer()).fit(twins(Ramp()), loader())
    run.fit(swarm := twins(Ramp()), loader())
    with pytest.raises(RuntimeError, match="new Trainer"):
        swarm.best_module()
