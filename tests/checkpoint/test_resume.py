"""A run that is stopped and resumed equals one that is not."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_particles import PSO, LogUniform, SwarmModule
from tests.support import zoo
from tests.support.basics import Augmented, Noisy, assert_same, built, loader, tensors, val_loader
from tests.support.ranks import succeeding, trainer


class Annealed(Noisy):
    """Keeps state in all the places that a resume could forget."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = 1.0, []

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0.1 * self.weight * self.head.bias.sum()

    def on_train_epoch_start(self):
        self.weight += 0.25

    def on_train_epoch_end(self):
        self.weight *= 0.5

    def on_validation_epoch_end(self):
        self.seen.append(self.global_step)

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], "max", factor=0.7, patience=0)
        return optimizers, [*schedulers, by_epoch, {"scheduler": plateau, "monitor": "val_loss"}]


class Stream(IterableDataset):
    def __iter__(self):
        x, y = tensors(40, 0)
        return ((x[index], y[index]) for index in torch.randperm(40))


DATA = {
    "tensors": lambda: loader(shuffle=True),
    "augmented": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 8),
}


def fit(save, resume=None, execution="loop", kind=Annealed, data="augmented", rule="auto", **options):
    swarm = SwarmModule(
        built(kind),
        3,
        rule=rule,
        every_n_steps=3,
        execution=execution,
        seed=None if resume else 1,
        search={"lr": LogUniform(5e-3, 5e-2)},
        param_config={}
        if resume or kind is not Annealed
        else {"head.bias": {"operational": False, "clone": False, "note": "x"}},
    )
    run = trainer(**{"max_epochs": 3, "enable_checkpointing": "callbacks" in options} | options)
    run.fit(swarm, DATA[data](), val_loader(), ckpt_path=resume)
    run.save_checkpoint(save)


def contents(path):
    checkpoint = torch.load(path, weights_only=True)
    stepped = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
    population = checkpoint["swarm"]["population"]
    del population["metrics"]  # the swarm's own are logged again at the next scoring
    return {
        "population": population,
        "best": dict(checkpoint["state_dict"]),
        "steps": (checkpoint["global_step"], stepped),
    }


def every_step():
    return [ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)]


@pytest.mark.parametrize("execution", [pytest.param("loop", marks=pytest.mark.long), "auto"])
@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 2, "max_steps": 99}], ids=["by epoch", "mid-epoch validation"]
)
def test_resume_from_a_checkpoint_of_any_step(execution, options):
    fit("whole.ckpt", execution=execution, **options)
    fit("saving.ckpt", execution=execution, callbacks=every_step(), **options)
    assert_same(contents("saving.ckpt"), contents("whole.ckpt"))
    for step in (1, 3, 4, 5, 6, 10, 14):
        fit("resumed.ckpt", f"steps/step={step}.ckpt", execution, **options)
        assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))


@pytest.mark.parametrize("stop", [2, 5, 7, 12])
def test_resume_after_max_steps(stop):
    fit("whole.ckpt")
    fit("stopped.ckpt", max_steps=stop)
    fit("resumed.ckpt", "stopped.ckpt")
    assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))


@pytest.mark.parametrize("execution", ["loop", "auto"])
@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_resume_from_epoch_ends_and_from_validations_in_an_accumulation(at_epoch_end, execution):
    options = {"execution": execution, "accumulate_grad_batches": 2, "val_check_interval": 1}
    saver = ModelCheckpoint("all", "{epoch}-{step}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
    fit("whole.ckpt", callbacks=[saver], **options)
    paths = sorted(Path("all").iterdir())[:4]
    assert len(paths) >= 3
    for path in paths[: None if len(paths) > 3 else 2]:
        fit("resumed.ckpt", path, **options)
        assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))


@pytest.mark.parametrize("kind", [zoo.CarriesState, zoo.TwoOptimizers, zoo.OneCycle, zoo.EditsFromHooks, zoo.LateItem])
def test_resume_of_other_modules(kind):
    options = {"kind": kind, "execution": "auto", "data": "tensors"}
    fit("whole.ckpt", callbacks=every_step(), **options)
    fit("resumed.ckpt", "steps/step=8.ckpt", **options)
    assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))


@pytest.mark.parametrize("step", [3, 5, 7])
def test_a_stream_is_replayed_and_one_line_says_so(step, lines):
    fit("whole.ckpt", data="stream", callbacks=every_step())
    fit("resumed.ckpt", f"steps/step={step}.ckpt", data="stream")
    assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))
    assert sum("its epoch is replayed" in line for line in lines) == 1


def stop_early(execution):
    fit("stopped.ckpt", execution=execution, max_steps=7)


@pytest.mark.parametrize("execution", ["loop", "auto"])
def test_resume_on_another_number_of_ranks(execution):
    fit("whole.ckpt", execution=execution)
    succeeding(2, stop_early, execution)
    succeeding(3, fit, "resumed.ckpt", "stopped.ckpt", execution)
    resumed, whole = contents("resumed.ckpt"), contents("whole.ckpt")
    # A team with one member on each rank has nothing to vectorize.
    paths = [each["best"]["_extra_state"]["species"]["model"].pop("vectorized") for each in (resumed, whole)]
    assert paths == [False, execution == "auto"]
    assert_same(resumed, whole, exact=execution == "loop")


def test_the_models_own_checkpoint_hooks_and_extra_state_are_kept_for_each_particle():
    class Keeps(Noisy):
        class Box:
            __slots__ = ("value",)

        def __init__(self):
            super().__init__()
            self.box = self.Box()
            self.box.value = 0.0

        def on_train_epoch_end(self):
            self.box.value += float(self.head.bias.detach()[0])

        def on_save_checkpoint(self, checkpoint):
            checkpoint["box"] = self.box.value

        def on_load_checkpoint(self, checkpoint):
            self.box.value = checkpoint["box"]

    fit("whole.ckpt", kind=Keeps, rule=PSO(), callbacks=every_step())
    fit("resumed.ckpt", "steps/step=8.ckpt", kind=Keeps, rule=PSO())
    whole = contents("whole.ckpt")
    assert_same(contents("resumed.ckpt"), whole)
    assert len({each["module"]["entries"]["box"] for each in whole["population"]["particles"].values()}) == 3


def test_a_stop_request_leaves_no_mark_on_the_resumed_run():
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 7

    fit("whole.ckpt", kind=Noisy)
    fit("stopped.ckpt", kind=Noisy, callbacks=[Stop()])
    fit("resumed.ckpt", "stopped.ckpt", kind=Noisy)
    assert_same(contents("resumed.ckpt"), contents("whole.ckpt"))
