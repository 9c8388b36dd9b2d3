"""Architectures compete, and what a search found can be read, saved and trained with again."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torchmetrics.classification import MulticlassAccuracy

from lightning_particles import (
    PBT,
    Choice,
    IntUniform,
    LogUniform,
    ScheduleReplay,
    SwarmModule,
    SwarmRule,
    Uniform,
    load_best,
)
from lightning_particles.cli import main
from lightning_particles.search.architectures import design
from tests.support import ranks
from tests.support.basics import assert_same, built, loader, particles, tensors, trainer, val_loader, val_loss
from tests.support.tunable import Usual, Weighted

INPUTS = tensors(5, 2)[0]
# With one hidden unit, a model cannot tell three classes apart.
SEARCH = {"learning_rate": LogUniform(0.02, 0.1), "dropout": Uniform(0, 0.1), "hidden": Choice([1, 16, 24])}


class Counting(Usual):
    """State of the kinds that a particle must take along when it changes its group."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.accuracy, self.validations = MulticlassAccuracy(3), 0

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return self.loss(batch)

    def on_validation_epoch_end(self):
        self.validations += 1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def searched(fit, path=None, count=6, **options):
    swarm = SwarmModule(built(Counting), count, **{"search": SEARCH, "every_n_steps": 2, "seed": 0, **options})
    fit.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=path)
    return swarm


def widths(swarm):
    return [swarm.particle(index).head.in_features for index in swarm.local_particles]


@pytest.mark.parametrize(
    ("search", "count", "architectures"),
    [
        ({"a": Choice([1, 2, 3]), "b": Choice(["x", "y"])}, 16, 6),
        ({"a": Choice([1, 2, 3]), "b": Choice(["x", "y"])}, 8, 4),
        ({"a": IntUniform(8, 512)}, 16, 4),
        ({"a": IntUniform(8, 512)}, 256, 16),
        ({"a": Choice(range(7)), "b": Uniform(0, 1)}, 16, 7),
        ({"a": Choice([1, 2, 3])}, 1, 1),
    ],
)
def test_architectures_are_few_enough_to_stack_and_cover_the_choices(search, count, architectures):
    found = design(search, count, key=0)
    assert len({repr(each) for each in found}) == len(found) == architectures
    assert len({each["a"] for each in found}) == min(search["a"].size, architectures)


@pytest.mark.parametrize("islands", [1, 3])
def test_an_architecture_that_clearly_loses_gives_up_its_particles(islands, lines):
    callbacks = [monitor := LearningRateMonitor()]
    swarm = searched(trainer(max_epochs=4, callbacks=callbacks, logger=CSVLogger(".")), islands=islands)
    assert swarm.vectorized and len(widths(swarm)) == 6 and 1 not in widths(swarm)
    assert any("the particles of 'model#0' (hidden=1) go to" in line for line in lines)
    assert {row["hidden"] for row in swarm.results} == {1, 16, 24}
    assert len(swarm.ensemble().members) >= islands and len([*swarm.parameters()]) < 12
    assert {swarm.particle(index).validations for index in range(6)} == {4}
    assert list(map(len, monitor.lrs.values())) == [4]


@pytest.mark.parametrize("adds_a_group", [False, True])
def test_hooks_that_change_what_is_trained_do_not_break_the_contest(adds_a_group):
    class Staged(Usual):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 5 and adds_a_group:
                self.optimizers().optimizer.add_param_group({"params": [self.head.bias]})
            elif self.global_step == 5:
                self.body[0][0].bias.requires_grad_(False)

        def configure_optimizers(self):
            return torch.optim.Adam(
                [each for each in self.parameters() if each.requires_grad][: 4 - adds_a_group], 0.05
            )

    swarm = SwarmModule(built(Staged), 4, search={"hidden": [1, 16]}, every_n_steps=2, seed=0)
    trainer(max_epochs=4).fit(swarm, loader(shuffle=True), val_loader())
    assert widths(swarm) == ([1, 1, 16, 16] if adds_a_group else [16] * 4)


def test_each_species_has_a_contest_of_its_own():
    swarm = SwarmModule({"a": Usual(), "b": Usual(depth=2)}, 6, search=SEARCH, every_n_steps=2, seed=0)
    trainer(max_epochs=4).fit(swarm, loader(shuffle=True), val_loader())
    assert 1 not in widths(swarm) and [len(swarm.particle(index).body) for index in range(12)] == [1] * 6 + [2] * 6


def test_other_ranges_leave_an_earlier_best_its_values():
    first = searched(fit := trainer(max_steps=5))
    fit.save_checkpoint("swarm.ckpt")
    ruinous = SEARCH | {"learning_rate": LogUniform(20, 30)}
    swarm = SwarmModule.load_from_checkpoint("swarm.ckpt", model=Counting(), search=ruinous)
    trainer(max_steps=1).fit(swarm, loader(), val_loader())
    assert swarm.best_hyperparameters == first.best_hyperparameters == swarm.best_schedule[-1][1]
    assert all(values["learning_rate"] <= 0.1 for _, values in swarm.best_schedule)
    swarm = SwarmModule.load_from_checkpoint("swarm.ckpt", model=Counting(), search=SEARCH | {"hidden": [32, 64]})
    with pytest.raises(ValueError, match="differs in 'hidden'"):
        trainer().fit(swarm, loader(), val_loader())


def test_without_a_rule_every_architecture_stays_and_hears_of_each_validation():
    swarm = searched(trainer(max_epochs=4), rule=None)
    assert widths(swarm) == [1, 1, 16, 16, 24, 24]
    assert [swarm.particle(index).validations for index in range(6)] == [4] * 6


def outcome(path=None):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    fit = ranks.trainer(max_epochs=4, enable_checkpointing=not path, callbacks=[saver] * (not path))
    swarm = searched(fit, path, execution="loop")
    common = [swarm.results, swarm.best_schedule, swarm.best_module()(INPUTS), fit.callback_metrics["val_loss"]]
    return common, particles(swarm), fit.callback_metrics["accuracy"]


def test_the_ranks_and_a_resume_change_nothing():
    """Architectures are compared after step 8, so the checkpoints lie before, at and after that."""
    others = [*ranks.succeeding(2, outcome), outcome("step=4.ckpt"), outcome("step=12.ckpt")]
    whole = outcome()
    for common, own, accuracy in (*others, *ranks.succeeding(4, outcome, "step=8.ckpt")):
        assert_same([common, own], [whole[0], {index: whole[1][index] for index in own}])
        assert_same(accuracy, whole[2], exact=False)


def test_the_table_ranks_what_each_particle_scored():
    swarm = searched(trainer(), mode="max", fitness=lambda module, batch: -module.loss(batch))
    rows = json.loads(json.dumps(swarm.results))
    assert all(list(row)[: 4 + len(SEARCH)] == ["particle", "species", "island", "fitness", *SEARCH] for row in rows)
    assert [row["fitness"] for row in rows] == sorted((row["fitness"] for row in rows), reverse=True)
    assert (rows[0]["fitness"], {name: rows[0][name] for name in SEARCH}) == (
        swarm.best_fitness,
        swarm.best_hyperparameters,
    )
    assert {row["particle"] for row in rows} == set(range(6))


def test_rows_hold_the_particles_own_fitness_and_values():
    swarm = searched(trainer(max_steps=3))
    for index in range(6):
        particle = swarm.particle(index)
        own = {"particle": index, "fitness": val_loss(particle)} | {name: particle.hparams[name] for name in SEARCH}
        assert any({name: row[name] for name in own} == pytest.approx(own, rel=1e-4) for row in swarm.results)


def test_everything_comes_back_from_a_checkpoint(capsys):
    swarm = searched(fit := trainer(max_epochs=4))
    fit.save_checkpoint("swarm.ckpt")
    best = swarm.best_module()
    loaded = [SwarmModule.load_from_checkpoint("swarm.ckpt", model=each) for each in (Counting(), Counting)]
    spawned = SwarmModule(Counting(), 6, search=SEARCH)
    spawned.load_state_dict(swarm.state_dict())
    for each in (*loaded, spawned, pickle.loads(pickle.dumps(swarm))):
        assert_same(
            [each.results, each.best_schedule, each.eval()(INPUTS)], [swarm.results, swarm.best_schedule, best(INPUTS)]
        )
    assert_same(particles(loaded[0]), particles(swarm))
    main(["export", "swarm.ckpt", "best.ckpt"])
    assert "body" not in capsys.readouterr().err
    given = Counting()
    models = [load_best("swarm.ckpt", each) for each in (given, Counting, lambda hidden: Counting(hidden=hidden))]
    assert models[0] is given
    for each in (*models, Counting.load_from_checkpoint("best.ckpt")):
        assert_same([dict(each.hparams), each.eval()(INPUTS)], [dict(best.hparams), best(INPUTS)])
        assert each.body[0][2].p == swarm.best_hyperparameters["dropout"]
    (scores,) = trainer().test(SwarmModule(Counting(), 6, search=SEARCH), val_loader(), "swarm.ckpt", verbose=False)
    assert scores["test_loss"] == pytest.approx(swarm.best_fitness, rel=1e-4)


def test_a_second_fit_goes_on_with_the_architectures_and_the_schedule():
    swarm = searched(trainer(max_steps=5), rule=Drifts())
    before = widths(swarm), swarm.best_fitness
    trainer(max_steps=3).fit(swarm, loader(shuffle=True), val_loader())
    assert widths(swarm) == before[0] and swarm.best_fitness < before[1]
    assert [step for step, _ in swarm.best_schedule] == [0, 2, 4, 7]


@dataclass(frozen=True)
class Drifts(SwarmRule):
    """Copies the leader over the others, and gives each new values."""

    def move(self, swarm):
        swarm.replace(~swarm.fittest(1))
        for block in (each for each in swarm.blocks if each.searched):
            block.position.copy_(swarm.uniform("new", block.position.shape[1:]))


@pytest.mark.parametrize("rule", [Drifts(), PBT(0.5, 0.3)])
def test_replaying_the_schedule_in_a_plain_fit_gives_the_best_again(rule):
    search = {"head_lr": LogUniform(0.01, 0.1), "weights.size": Uniform(0, 0.1), "betas.0": Uniform(0.5, 0.9)}
    swarm = SwarmModule(built(Weighted), 4, rule=rule, every_n_steps=3, init="copy", search=search, seed=0)
    trainer().fit(swarm, loader(), val_loader())
    schedule = json.loads(json.dumps(swarm.best_schedule))
    assert schedule[0][0] == 0 and schedule[-1][1] == swarm.best_hyperparameters
    assert len(schedule) == 4 or isinstance(rule, PBT)
    callbacks = [monitor := LearningRateMonitor("step"), ScheduleReplay(schedule)]
    trainer(callbacks=callbacks, logger=CSVLogger("."), log_every_n_steps=1).fit(plain := built(Weighted), loader())
    assert_same(dict(plain.state_dict()), dict(swarm.best_module().state_dict()), exact=False)
    assert monitor.lrs["lr-Adam/pg2"][-1] == pytest.approx(schedule[-1][1]["head_lr"] / 8)
    assert plain.hparams.head_lr == schedule[-1][1]["head_lr"]


def test_a_replays_checkpoint_has_the_rate_in_use_and_resumes_exactly():
    def replayed(model, steps, path=None, *callbacks):
        replay = ScheduleReplay([(0, {"learning_rate": 0.05, "decay": 1}), (7, {"learning_rate": 0.01, "decay": 2})])
        fit = trainer(max_epochs=steps // 5, callbacks=[replay, *callbacks], enable_checkpointing=bool(callbacks))
        fit.fit(model, loader(), ckpt_path=path)
        return dict(model.state_dict())

    replayed(built(Usual, dropout=0.0), 5, None, ModelCheckpoint(".", "half"))
    half = Usual.load_from_checkpoint("half.ckpt")
    assert (half.hparams.learning_rate, half.hparams.decay) == (0.05, 1)
    assert_same(replayed(half, 10, "half.ckpt"), replayed(built(Usual, dropout=0.0), 10))


def test_a_replay_sets_layers_and_needs_a_model_of_the_winners_architecture():
    swarm = searched(trainer(max_steps=5))

    class Sees(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.rates = [*getattr(self, "rates", []), module.body[0][2].p]

    callbacks = [ScheduleReplay(swarm.best_schedule), sees := Sees()]
    trainer(max_steps=5, callbacks=callbacks).fit(Usual(**swarm.best_hyperparameters), loader())
    expected = [[values for start, values in swarm.best_schedule if start <= step][-1]["dropout"] for step in range(5)]
    assert sees.rates == expected
    with pytest.raises(ValueError, match=r"hidden=\d+, which sets the architecture of Usual"):
        trainer(callbacks=callbacks).fit(Usual(), loader())


@pytest.mark.parametrize("schedule", [{"lr": 0.1}, [(3, {"lr": 0.1}), (0, {"lr": 0.2})], [(0, 0.1)]])
def test_a_schedule_of_another_form_is_refused(schedule):
    with pytest.raises(ValueError, match="schedule must be"):
        ScheduleReplay(schedule)


def with_architectures_and_islands(fit, path=None):
    return searched(fit, path, 4, search=SEARCH | {"hidden": [1, 8]}, islands=2, execution="loop")


def test_a_released_checkpoint_with_architectures_and_islands_opens_whole_and_resumes():
    """The function above wrote the file at step 11, when one architecture had dropped out. Never write it again."""
    path = Path(__file__).parents[1] / "fixtures" / "format_2_search.ckpt"
    swarm = SwarmModule.load_from_checkpoint(path, model=Counting())
    assert widths(swarm) == [8] * 4 and {row["hidden"] for row in swarm.results} == {1, 8}
    assert swarm.best_schedule[0][0] == 0 and swarm.best_schedule[-1][1] == swarm.best_hyperparameters
    bests = [min(row["fitness"] for row in swarm.results if row["island"] == island) for island in (1, 2)]
    assert [val_loss(each) for each in swarm.ensemble().members] == pytest.approx(sorted(bests), rel=1e-5)
    assert val_loss(load_best(path, Counting).eval()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    resumed = with_architectures_and_islands(fit := trainer(max_steps=14), path)
    assert fit.global_step == 14 and resumed.best_fitness < swarm.best_fitness
