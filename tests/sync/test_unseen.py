"""What the leader's run would not show: decisions by weights, numbers outside the model, and the searched rate."""

import queue
import threading
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_particles import PSO, Halving, LogUniform, SwarmModule, Uniform
from lightning_particles.runtime.patches import without_output
from tests.support import ranks
from tests.support.basics import Net, assert_same, built, loader, particles, trainer, val_loader, val_loss
from tests.support.tunable import Usual
from tests.sync.comparing import Ramp, twins

RATES = {"learning_rate": LogUniform(1e-3, 1e-1)}


def test_an_observer_has_copies_only_while_there_are_several_teams(capsys):
    class Reports(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            print("norm", pl_module.head.weight.norm().item())
            Path("last.txt").unlink(missing_ok=True)
            Path("last.txt").write_text(str(trainer.current_epoch))
            service.put(trainer.current_epoch)

    service = queue.SimpleQueue()  # the swarm cannot take this back, and so it counts all calls
    swarm = SwarmModule(built(Usual), 4, search=RATES, rule=Halving(), every_n_steps=4, seed=0)
    trainer(max_epochs=3, callbacks=[Reports()]).fit(swarm, loader(shuffle=True), val_loader())
    assert [service.get() for _ in range(service.qsize())] == [0] * 5 + [1, 2]
    assert (capsys.readouterr().out.count("norm"), Path("last.txt").read_text()) == (3, "2")


def test_another_thread_keeps_its_files_while_a_copy_runs():
    Path("old").write_text("old")
    with without_output():
        Path("old").unlink()
        Path("own").write_text("own")
        (writer := threading.Thread(target=Path("events").write_text, args=["written"])).start()
        writer.join()
        assert Path("own").read_text() == "own"
    assert {each.name: each.read_text() for each in Path().iterdir()} == {"old": "old", "events": "written"}


class Settings:
    scale, steps = 1.0, 0


class Decays(Ramp):
    def on_train_epoch_end(self):
        Settings.scale *= 0.5

    def training_step(self, batch, batch_idx):
        return -self.w * Settings.scale


def decayed():
    Settings.scale = 1.0
    ranks.trainer(max_epochs=3).fit(swarm := twins(Decays(), 4), loader(16))
    return Settings.scale, [swarm.particle(index).w.item() for index in swarm.local_particles]


@pytest.mark.filterwarnings("error:.*outside the model")
def test_a_hook_changes_a_number_outside_the_model_once_on_every_rank():
    for scale, weights in (decayed(), *ranks.succeeding(2, decayed)):
        assert (scale, weights) == (0.125, pytest.approx([0.2 + 0.1 + 0.05] * len(weights)))


class Counts(Ramp):
    def on_train_epoch_end(self):
        Settings.steps += 1


class Disagrees(Ramp):
    def on_train_epoch_end(self):
        Settings.scale = self.w.item()


@pytest.mark.parametrize(
    ("kind", "message"), [(Counts, "'steps'.* every particle does so"), (Disagrees, "'scale'.* disagree")]
)
def test_a_number_outside_the_model_that_cannot_count_once_is_named(kind, message):
    with pytest.warns(UserWarning, match=f"{kind.__name__} changes {message}"):
        trainer().fit(twins(kind(), init=lambda module, index: module.w.fill_(index)), loader())


def halves(group, module):
    return group["lr"] / 2


def from_the_argument(group, module):
    return module.hparams.learning_rate / 2


def own_rate(group, module):
    return 0.01


def floored(group, module):
    return max(0.005, group["lr"] / 2)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_end", "on_before_optimizer_step"])
@pytest.mark.parametrize(("rate", "warns"), [(halves, 0), (from_the_argument, 0), (own_rate, 1), (floored, 1)])
def test_only_a_callback_whose_rate_does_not_scale_with_the_searched_one_is_warned_of(rate, warns, hook):
    def edit(trainer, module, *_):
        if trainer.global_step % 5 == 0:
            group = trainer.optimizers[0].param_groups[0]
            group["lr"] = rate(group, module)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(callbacks=[LambdaCallback(**{hook: edit})]).fit(twins(built(Usual), 2, search=RATES), loader())
    assert sum(f"LambdaCallback.{hook} acts otherwise" in str(each.message) for each in caught) == warns


def test_a_refit_says_that_the_teams_had_rates_of_their_own():
    class Cuts(Ramp):
        def on_validation_epoch_end(self):
            if self.w > 1:
                self.optimizers().param_groups[0]["lr"] /= 2

    model = Cuts()
    trainer().fit(swarm := twins(model, init=lambda module, index: module.w.fill_(index)), loader(), val_loader())
    assert [swarm.particle(index).w.item() for index in range(3)] == pytest.approx([1.0, 1.75, 2.75])
    with pytest.warns(UserWarning, match="each team rates of its own"):
        swarm.refit(loader())


def resumed(make, step, **options):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, **options).fit(whole := make(), loader(), val_loader())
    trainer(**options).fit(again := make(), loader(), val_loader(), ckpt_path=f"step={step}.ckpt")
    return whole, again


def test_a_best_whose_function_the_checkpoint_lacks_is_scored_again():
    class Squashes(Net):
        def on_train_epoch_start(self):
            gain = [1.0, 1.003][self.current_epoch]
            self.squash = lambda logits: logits * gain
            self.optimizers().param_groups[0]["maximize"] = self.current_epoch > 0  # so that the best stays an old one

        def squash(self, logits):
            return logits

        def forward(self, x):
            return self.squash(super().forward(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    with pytest.warns(UserWarning, match="before the checkpoint, which could not hold its self.squash"):
        _, swarm = resumed(lambda: twins(built(Squashes), every_n_steps=5), 5)
    assert swarm.best_step == 5
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, abs=1e-6)


def test_a_searched_buffer_goes_on_evolving_after_a_resume():
    class Weighs(Net):
        def __init__(self, weight=1.0):
            super().__init__()
            self.save_hyperparameters()
            self.criterion = nn.CrossEntropyLoss(torch.tensor([weight, 1.0, 1.0]))

        def training_step(self, batch, batch_idx):
            return self.criterion(self(batch[0]), batch[1])

    search = {"weight": Uniform(0.1, 3)}
    whole, again = resumed(lambda: twins(built(Weighs), 4, search=search, rule=PSO(), every_n_steps=2), 3)
    assert_same(particles(again), particles(whole))


def test_a_start_that_the_model_would_have_clamped_is_dropped_after_a_resume_too():
    class Clamps(Ramp):
        def on_train_epoch_start(self):
            if self.current_epoch:
                self.w.data.clamp_(max=0.5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, maximize=True)

    whole, again = resumed(lambda: twins(Clamps(), init=lambda module, index: module.w.fill_(index)), 2)
    assert again.best_fitness == whole.best_fitness > -2
