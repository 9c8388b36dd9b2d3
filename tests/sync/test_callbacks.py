"""Whatever a callback does to the model, it does to every particle. One that only observes acts once."""

import logging
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.nn.utils import prune

from lightning_particles import Halving, LogUniform, SwarmModule
from tests.support import ranks
from tests.support.basics import Net, assert_same, built, loader, particles, tensors, trainer, val_loader, val_loss
from tests.sync.callback_zoo import ZOO, KeepsAnAverage, Model
from tests.sync.comparing import twins

QUICK = ("LimitsALargeNorm", "ScalesActivations", "KeepsAnAverage", "SwitchesToAdam", "backbone_finetuning")
QUICK += ("ReportsAndLimitsANorm", "EditsInAndOutsideAGuard")
INPUTS = tensors(20, 1)[0]


def named(*names, quick=()):
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in names if name in ZOO]
    return pytest.mark.parametrize("name", marked)


def apart(module, index):
    """The second particle has large weights of the wrong sign, and so does not lead."""
    for parameter in module.head.parameters():
        parameter.mul_(1 - 9 * index)


def fit(module, name, make=trainer, path=None, **options):
    run = make(**{"max_epochs": 3, "callbacks": [ZOO[name]()]} | options)
    run.fit(module, loader(24), val_loader(), ckpt_path=path)
    return run


def plain(name, index):
    class Starts(Model):
        @torch.no_grad()
        def on_fit_start(self):
            apart(self, index)

    return fit(built(Starts), name)


def seen(module):
    return dict(module.state_dict()), module.eval()(INPUTS).detach()


def outcome(name, **settings):
    swarm = twins(built(Model), **{"particles": 2, "init": apart, "every_n_steps": 2} | settings)
    fit(swarm, name, ranks.trainer)
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, abs=1e-5)
    return {index: seen(swarm.particle(index)) for index in swarm.local_particles}


@named(*ZOO, quick=QUICK)
def test_each_particle_ends_as_a_plain_fit_with_the_callback_does(name):
    assert_same(outcome(name), {index: seen(plain(name, index).lightning_module) for index in range(2)}, exact=False)


def outcomes(names, size):
    return {name: outcome(name, particles=size if size > 1 else 2, team_size=size) for name in names}


@pytest.mark.long
@pytest.mark.parametrize(("part", "size"), [(0, 1), (1, 2), (2, 1), (3, 2)])
def test_two_ranks_end_as_plain_fits_do(part, size):
    """Each rank has a particle of its own, or both make one team."""
    names = list(ZOO)[part::4]
    for rank, found in enumerate(ranks.succeeding(2, outcomes, names, size)):
        expected = {name: {rank: seen(plain(name, rank // size).lightning_module)} for name in names}
        assert_same(found, expected, exact=False)


@named("KeepsAnAverage", "weight_averaging", "stochastic_weight_averaging", "MasksGradients", "Rewinds", quick=QUICK)
def test_a_team_that_restarts_or_joins_another_takes_over_its_copy_of_the_callback(name):
    def spoils_the_first(module, index):
        apart(module, 1 if index else torch.nan)

    fit(swarm := twins(built(Model), 2, init=spoils_the_first, every_n_steps=2), name)
    assert all(each.isfinite().all() for each in swarm.particle(0).parameters())
    if name not in ("KeepsAnAverage", "weight_averaging"):  # those restart from the leader's average
        assert_same(seen(swarm.particle(0)), seen(plain(name, 1).lightning_module), exact=False)
    swarm = twins(built(Model), 2, init=apart, rule=Halving(), search={"lr": LogUniform(0.1, 0.1001)}, every_n_steps=2)
    fit(swarm, name)
    assert_same(seen(swarm.particle(0)), seen(swarm.particle(1)))


@named("KeepsAnAverage", "weight_averaging", "backbone_finetuning", "stochastic_weight_averaging", quick=QUICK[2:3])
def test_a_resume_gives_each_copy_its_own_state(name):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    fit(twins(built(Model), 2, init=apart), name, callbacks=[ZOO[name](), saver], enable_checkpointing=True)
    torch.load("epoch=1.ckpt", weights_only=True)
    fit(swarm := twins(built(Model), 2, init=apart), name, path="epoch=1.ckpt")
    assert_same(seen(swarm.particle(1)), seen(plain(name, 1).lightning_module), exact=False)


@named("KeepsAnAverage", "weight_averaging", quick=["weight_averaging"])
def test_the_averaged_weights_are_scored_and_validated(name):
    run = fit(swarm := twins(built(Model), 2, init=apart), name)
    expected = min(float(plain(name, index).callback_metrics["val_loss"]) for index in range(2))
    assert [float(run.callback_metrics["val_loss"]), swarm.best_fitness] == pytest.approx([expected] * 2, abs=1e-5)


@named(
    "KeepsALayer", "KeepsAnAverage", "weight_averaging", "backbone_finetuning", "WrapsForward", quick=["KeepsALayer"]
)
def test_every_architecture_and_species_gets_the_edit(name):
    widths = {"narrow": 3, "wide": 7}
    species = twins({key: built(Model, width) for key, width in widths.items()}, 1)
    searched = twins(built(Model), 2, search={"width": [3, 7]})
    for swarm in (species, searched):
        starts = {}

        class Starts(L.Callback):
            def on_fit_start(self, trainer, swarm, starts=starts):
                starts.update(particles(swarm))

        trainer(max_epochs=3, callbacks=[Starts(), ZOO[name]()]).fit(swarm, loader(24), val_loader())
        for index, start in starts.items():
            (model := Model(len(start["body.0.weight"]))).load_state_dict(start)
            assert_same(seen(swarm.particle(index)), seen(fit(model, name).lightning_module), exact=False)


def test_two_callbacks_that_keep_the_model_and_its_trainer_do_not_undo_each_other():
    class Keeps(L.Callback):
        calls = 0

        def on_fit_start(self, trainer, pl_module):
            self.trainer, self.module = trainer, pl_module

        def on_validation_end(self, *_):
            self.calls += 1
            amount = 0.1 * self.calls
            self.module.head.register_forward_pre_hook(lambda layer, inputs: inputs[0] + amount)

    class Early(Keeps):
        on_train_start = Keeps.on_validation_end

    for module in (swarm := twins(built(Net), 2), model := built(Net)):
        trainer(max_epochs=3, callbacks=[Keeps(), Early()]).fit(module, loader(16), val_loader())
    assert_same([seen(swarm.particle(0)), seen(swarm.particle(1))], [seen(model)] * 2, exact=False)


CALLS = []


def test_what_a_callback_writes_is_written_once_although_it_has_copies(capsys, caplog):
    class Reports(KeepsAnAverage):
        def on_train_epoch_end(self, trainer, pl_module):
            print("printed")
            logging.getLogger("reports").warning("reported")
            CALLS.append(trainer.current_epoch)
            trainer.train_dataloader.dataset.epochs += 1
            with Path("lines").open("a") as file:
                file.write("line\n")

    (data := loader()).dataset.epochs = 0
    trainer(callbacks=[Reports()]).fit(twins(built(Model), init=apart), data, val_loader())
    counts = capsys.readouterr().out.count("printed"), caplog.text.count("reported"), data.dataset.epochs
    assert (CALLS, Path("lines").read_text(), counts) == ([0, 1], "line\n" * 2, (2, 2, 2))


def late_reader():
    class Reads(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx == 2 and trainer.is_global_zero:
                biases.append(pl_module.head.bias.detach().tolist())
            trainer.strategy.barrier()

    biases, swarm = [], twins(built(Net), 2, init=lambda module, index: apart(module, 1 - index))
    ranks.trainer(callbacks=[Reads()]).fit(swarm, loader(), val_loader())
    return biases


@pytest.mark.long
def test_one_rank_alone_can_read_a_leader_that_is_on_another():
    assert_same(ranks.succeeding(2, late_reader), [late_reader(), []], exact=False)


def test_a_model_follows_a_callback_and_a_config_that_it_shares_with_the_program():
    class Anneals(L.Callback):
        weight = 1.0

        def on_train_epoch_start(self, trainer, pl_module):
            self.weight /= 2
            SETTINGS["gain"] = 1 + trainer.current_epoch

    class Holds(Net):
        def __init__(self, width=7):
            super().__init__(width)
            self.save_hyperparameters()
            self.annealer, self.settings = Anneals(), SETTINGS

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.annealer.weight * self.settings["gain"] * self.head.bias.sum()

    trainer(callbacks=[(model := built(Holds)).annealer]).fit(swarm := twins(model), loader())
    trainer(callbacks=[(model := built(Holds)).annealer]).fit(model, loader())
    assert_same(seen(swarm.particle(1)), seen(model), exact=False)
    trainer(callbacks=[(model := Holds()).annealer]).fit(swarm := twins(model, 2, search={"width": [3, 5]}), loader())
    assert [swarm.particle(index).annealer.weight for index in range(2)] == [0.25, 0.25]


SETTINGS = {"gain": 0}


def test_validation_and_the_best_have_the_models_own_hooks_functions_and_thresholds():
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = tm.Accuracy("binary")

        def on_train_start(self):
            self.body.register_forward_hook(lambda layer, inputs, output: self.squash(output))
            self.squash, self.accuracy.threshold = (lambda x: 3 * x), 0.9

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": self.loss(batch), "threshold": self.accuracy.threshold})

    (expected := trainer()).fit(built(Late), loader(), val_loader())
    (run := trainer()).fit(swarm := twins(built(Late)), loader(), val_loader())
    for name in ("val_loss", "threshold"):
        assert_same(run.callback_metrics[name], expected.callback_metrics[name], exact=False)
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda trainer, module: prune.random_unstructured(module.head, "weight", 0.5), "added, removed or reshaped"),
        (lambda trainer, module: module.body.requires_grad_(True), "unfroze 'body.0.weight'.*clone"),
        (
            lambda trainer, module: isinstance(module, SwarmModule) and module.head.requires_grad_(False),
            "its copies edited no particle",
        ),
    ],
)
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end"])
def test_an_edit_that_cannot_reach_the_particles_names_the_callback(edit, message, hook):
    (model := built(Net)).body.requires_grad_(False)
    with pytest.raises(RuntimeError, match=f"LambdaCallback.{hook}.*{message}"):
        trainer(callbacks=[LambdaCallback(**{hook: edit})]).fit(SwarmModule(model, 2), loader(), val_loader())


class Scaled(Net):
    gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain


class EditsOnRankZero(L.Callback):
    calls = 0

    def edit(self, trainer, module):
        self.calls += 1
        if trainer.is_global_zero:
            module.gain = 1 + self.calls / 4
            print("edited")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def edited_on_rank_zero(hook, search, is_swarm=True):
    """The weights of this rank's particles, after a resume."""
    make = ranks.trainer if is_swarm else trainer
    for epochs, path in ((2, None), (3, f"{is_swarm}.ckpt")):
        model = twins(built(Scaled), search=search) if is_swarm else built(Scaled)
        run = make(max_epochs=epochs, callbacks=[type("Edits", (EditsOnRankZero,), {hook: EditsOnRankZero.edit})()])
        run.fit(model, loader(), val_loader(), ckpt_path=path if is_swarm else None)
        run.save_checkpoint(f"{is_swarm}.ckpt")
    return particles(model) if is_swarm else model.state_dict()


@pytest.mark.parametrize(
    ("hook", "search", "size"),
    [
        ("on_train_epoch_start", None, 1),
        ("on_validation_end", {"lr": LogUniform(0.02, 0.0200001)}, 1),
        ("on_train_epoch_end", None, 2),
    ],
)
def test_an_edit_on_rank_zero_alone_reaches_every_particle(hook, search, size, capsys):
    if size == 1:
        found = [edited_on_rank_zero(hook, search)]
        assert capsys.readouterr().out.count("edited") == 3
    else:
        found = ranks.succeeding(size, edited_on_rank_zero, hook, search)
    expected = edited_on_rank_zero(hook, None, is_swarm=False)
    for state in (state for each in found for state in each.values()):
        assert_same(dict(state), dict(expected), exact=False)


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_before_optimizer_step"])
def test_a_searched_setting_that_a_callback_sets_is_refused(hook):
    def set_decay(trainer, *_):
        trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.5

    swarm = twins(built(Net), search={"weight_decay": LogUniform(1e-3, 1e-2)})
    with pytest.raises(RuntimeError, match=f"LambdaCallback.{hook} sets the optimizer's 'weight_decay'"):
        trainer(callbacks=[LambdaCallback(**{hook: set_decay})]).fit(swarm, loader(), val_loader())
