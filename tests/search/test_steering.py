"""Starting values, the number of architectures, objects as choices, and a search that is extended."""

import enum
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_particles import PBT, Choice, Halving, IntUniform, LogUniform, SwarmModule, Uniform, load_best
from tests.support import ranks
from tests.support.basics import Net, assert_same, built, loader, particles, trainer, val_loader, val_loss
from tests.support.tunable import Usual

RATE = LogUniform(1e-4, 1.0)


def fitted(model, search, count=4, fit=None, path=None, **options):
    swarm = SwarmModule(model, count, search=search, **{"seed": 0, "every_n_steps": 2, **options})
    (fit or trainer(max_steps=3)).fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=path)
    return swarm


def first(swarm, *names):
    return [tuple(row[name] for name in names) for row in swarm.history if row["step"] == 0]


def test_each_start_is_tried_exactly_in_its_own_architecture():
    search = {"learning_rate": RATE, "dropout": Uniform(0.2, 0.5), "hidden": IntUniform(4, 64)}
    start = [{"learning_rate": 0.003, "dropout": 0.25, "hidden": 11}, {"hidden": 50}, {"learning_rate": 0.7}]
    tried = first(fitted(built(Usual), search, 6, start=start, architectures=3, rule=None), *search)
    assert (0.003, 0.25, 11) in tried and 0.7 in [each[0] for each in tried]
    assert len(widths := {each[2] for each in tried}) == 3 and 50 in widths


@pytest.mark.parametrize(("own", "rates"), [(0.02, [10**-3.5, 10**-2.5, 0.02, 10**-0.5]), (2.0, None)])
def test_the_models_own_rate_takes_the_nearest_place_in_the_even_grid(own, rates):
    swarm = fitted(built(Usual, learning_rate=own), {"learning_rate": RATE}, rule=Halving())
    expected = rates or [10 ** (power + 0.5) for power in range(-4, 0)]
    assert [rate for (rate,) in first(swarm, "learning_rate")] == pytest.approx(expected, rel=1e-5)


def test_halving_keeps_a_decay_that_was_asked_for():
    search, start = {"learning_rate": RATE, "decay": LogUniform(0.02, 10)}, [{"learning_rate": 0.01, "decay": 0.05}]
    swarm = fitted(built(Usual), search, 1, start=start, rule=Halving())
    assert swarm.particle(0).hparams.decay == 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": {"hidden": 4}}, "list of dicts"),
        ({"start": [{"width": 4}]}, r"start\[0\] has 'width', which is not searched"),
        ({"start": [{"hidden": 4.5}]}, "hidden=4.5, which is not in its range"),
        ({"start": [{"hidden": 4}] * 5}, "start asks for 5.*4 teams"),
        ({"architectures": 3, "team_size": 2}, "architectures asks for 3.*2 teams"),
        ({"architectures": 0}, "architectures=0 is too few"),
    ],
)
def test_bad_steering_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SwarmModule(Usual(), 4, search={"hidden": IntUniform(2, 9)}, **options)


@pytest.mark.parametrize(("options", "count"), [({"architectures": 6}, 6), ({"team_size": 2}, 3)])
def test_as_many_architectures_are_tried_as_are_asked_for_and_fit(options, count):
    search = {"hidden": [3, 4, 5], "activation": ["ReLU", "Tanh"]}
    swarm = fitted(built(Usual), search, 6, trainer(max_steps=1), rule=None, **options)
    assert count - ("team_size" in options) <= len(set(first(swarm, *search))) <= count


class Fragile(Net):
    def __init__(self, trouble="none"):
        super().__init__()
        self.save_hyperparameters()
        self.kind = {"build": None}.get(trouble, trouble).upper()
        self.body.append(nn.Linear(7, 5 if trouble == "shape" else 7))

    def training_step(self, batch, batch_idx):
        if self.kind == "LATER" and self.global_step >= 6:
            raise ArithmeticError("it collapsed")
        return self.loss(batch)


@pytest.mark.parametrize("model", [Fragile, pytest.param(built(Fragile), marks=pytest.mark.long)])
def test_an_architecture_that_cannot_be_built_or_run_is_named_and_drops_out(model):
    with pytest.warns(UserWarning, match="drops out") as caught:
        swarm = fitted(model, {"trouble": ["none", "build", "shape", "later"]}, fit=trainer(), rule=None)
    said = " ".join(str(each.message) for each in caught)
    for words in ("'build' drops out of the search, because it cannot be built", "'shape' drops", "'later' drops"):
        assert words in said
    assert "it collapsed" in said and {swarm.particle(index).kind for index in range(4)} == {"NONE"}


def with_a_failure(path=None):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1)
    fit = ranks.trainer(max_epochs=2, callbacks=[saver] * (not path), enable_checkpointing=not path)
    swarm = fitted(built(Fragile), {"trouble": ["later", "none"], "lr": RATE}, 4, fit, path, execution="loop")
    # The checkpoint's own scoring is the last that the failed architecture gets.
    return [row for row in swarm.history if row["step"] != 7], particles(swarm)


@pytest.mark.long
def test_an_architecture_that_raises_drops_out_alike_on_two_ranks_and_after_a_resume():
    others = ranks.succeeding(2, with_a_failure)
    others = [*others, with_a_failure("step=7.ckpt")]
    history, own = with_a_failure()
    assert {row["trouble"] for row in history if row["step"] == 10} == {"none"}
    for other, theirs in others:
        assert_same([other, theirs], [history, {index: own[index] for index in theirs}])


def test_an_exception_in_every_architecture_ends_the_fit():
    with pytest.raises(ArithmeticError):
        fitted(built(Fragile), {"trouble": ["later", "Later"]}, fit=trainer())


class Order(enum.StrEnum):
    BEFORE, AFTER = "before", "after"


class Assembled(Net):
    def __init__(self, layer=nn.Tanh, function=torch.tanh, order=Order.BEFORE, sizes=(7,)):
        super().__init__()
        self.save_hyperparameters()
        self.given = layer, function, order, sizes
        self.body[1] = layer()

    def forward(self, x):
        bend = self.hparams.function
        return super().forward(bend(x)) if self.hparams.order is Order.BEFORE else bend(super().forward(x))


def test_objects_reach_the_model_as_given_and_checkpoints_stay_plain():
    search = {
        "layer": [nn.ReLU, functools.partial(nn.LeakyReLU, 0.3)],
        "function": [F.silu, lambda x: 2 * x],
        "order": Choice(Order),
        "sizes": [[7, 2], (3,)],
    }
    swarm = fitted(built(Assembled), search, 2, fit := trainer(max_steps=3), rule=None)
    rows = sorted((row for row in swarm.results if row["kind"] == "live"), key=lambda row: row["particle"])
    reported = [tuple(row[name] for name in search) for row in rows]
    assert repr([swarm.particle(index).given for index in range(2)]) == repr(reported)
    assert {type(row["sizes"]) for row in rows} == {list, tuple} and {row["order"] for row in rows} == set(Order)
    assert {row["function"] for row in swarm.history} == set(search["function"])
    fit.save_checkpoint("swarm.ckpt")
    torch.load("swarm.ckpt", weights_only=True)
    loaded = SwarmModule.load_from_checkpoint("swarm.ckpt", model=Assembled(), search=search)
    assert loaded.best_hyperparameters == swarm.best_hyperparameters
    for model in (loaded.best_module(), load_best("swarm.ckpt", Assembled).eval()):
        assert val_loss(model) == pytest.approx(swarm.best_fitness, rel=1e-5)
    assert fitted(built(Assembled), search, 2, trainer(max_steps=4), "swarm.ckpt", rule=None).results[0]["step"]


def test_a_checkpoint_cannot_name_any_function_that_it_likes():
    from lightning_particles.search.labels import found_again

    assert found_again("<python torch.nn.modules.activation:Mish>", Net) is nn.Mish
    with pytest.raises(ValueError, match="holds only by name"):
        found_again("<python shutil:which>", Net)


def test_ranges_take_numpy_numbers_and_a_configs_form():
    swarm = SwarmModule(
        Usual(),
        search={
            "dropout": {"low": 0, "high": 1},
            "hidden": {"low": 2, "high": 64, "log": True},
            "decay": LogUniform(np.float32(0.5), np.int64(2)),
        },
    )
    assert repr(list(swarm._settings.search.values())) == repr(
        [Uniform(0, 1), IntUniform(2, 64, log=True), LogUniform(0.5, 2)]
    )


@pytest.mark.parametrize("rule", [PBT(), pytest.param(Halving(), marks=pytest.mark.long)])
def test_a_wider_range_on_resuming_keeps_the_values_and_the_schedule(rule):
    narrow = {"learning_rate": LogUniform(1e-3, 1e-2), "dropout": Choice([0.0, 0.2])}
    wide = {"learning_rate": LogUniform(1e-4, 1.0), "dropout": Choice([0.5, 0.0, 0.2])}
    before = fitted(built(Usual), narrow, fit=(fit := trainer(max_steps=4)), rule=rule, every_n_steps=3)
    fit.save_checkpoint("swarm.ckpt")
    same, wider = (
        fitted(built(Usual), each, 4, trainer(max_steps=5), "swarm.ckpt", rule=rule, every_n_steps=3)
        for each in (narrow, wide)
    )
    assert_same(particles(wider), particles(same), exact=False)
    assert wider.best_schedule[0][0] == 0 and first(wider, *wide) == first(before, *wide)
    if isinstance(rule, PBT):  # a warm-up stops at the lower end of the range
        assert_same(wider.best_schedule, same.best_schedule, exact=False)


def extended(path, steps=8):
    saver = ModelCheckpoint(".", "extended-{step}", every_n_train_steps=2, save_top_k=-1)
    fit = ranks.trainer(max_steps=steps, callbacks=[saver] * (path == "swarm.ckpt"), enable_checkpointing=True)
    search = {"hidden": [4, 8, 32], "learning_rate": RATE}
    swarm = fitted(built(Usual), search, 6, fit, path, execution="loop", start=[{"learning_rate": 0.03}])
    return swarm.history, particles(swarm)


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_choice_that_is_added_on_resuming_is_tried_on_any_ranks(world):
    before = fitted(built(Usual), {"hidden": [4, 8], "learning_rate": RATE}, 6, fit := trainer(max_steps=3))
    fit.save_checkpoint("swarm.ckpt")
    history, own = extended("swarm.ckpt")
    assert history[:12] == before.history[:12]
    assert {row["hidden"] for row in history if row["step"] == 4} == {4, 8, 32}
    for other, theirs in (
        [extended("extended-step=6.ckpt")] if world == 1 else ranks.succeeding(2, extended, "swarm.ckpt")
    ):
        assert_same([other, theirs], [history, {index: own[index] for index in theirs}])
