"""A searched name takes effect wherever the model reads it, or is refused."""

import copy
import functools
from argparse import Namespace
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn, optim

from lightning_particles import PSO, Choice, IntUniform, LogUniform, SwarmModule, Uniform
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader
from tests.support.tunable import Starts, Usual, Weighted, row_of

RATE = LogUniform(1e-3, 1e-1)


def fitted(model, search, particles=4, callbacks=(), logger=False, **options):
    swarm = SwarmModule(model, particles, search=search, **{"rule": None, "seed": 0, **options})
    trainer(callbacks=[*callbacks], logger=logger, log_every_n_steps=1).fit(swarm, loader(), val_loader())
    return swarm


class Configured(Net):
    def __init__(self, config):
        super().__init__(config.width)
        self.save_hyperparameters(config)

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), self.hparams.step_size)


class Scheduled(Net):
    def __init__(self, rate=0.05, gamma=0.9, warm_up=4.0, optimizer="SGD"):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = getattr(optim, self.hparams.optimizer)(self.parameters(), self.hparams.rate)
        factor = lambda step: min(1, step / self.hparams.warm_up) * self.hparams.gamma**step  # noqa: E731
        return [optimizer], [{"scheduler": optim.lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}]


class WarmsUpByHand(Net):
    def __init__(self, learning_rate=0.05):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = self.hparams.learning_rate * min(1, (self.global_step + 1) / 4)

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), self.hparams.learning_rate)


class AlsoInTheStep(WarmsUpByHand):
    on_train_batch_start = Net.on_train_batch_start

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.hparams.learning_rate * self.head.weight.square().sum()


class SparesBiases(Net):
    def __init__(self, weight_decay=0.0):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "weight_decay": 0.0}]
        return optim.AdamW(groups, 0.05, weight_decay=self.hparams.weight_decay)


class ChangesLater(Scheduled):
    def configure_optimizers(self):
        optimizer, own = optim.SGD(self.parameters(), 0.1), self.hparams

        def factor(epoch, held=own.gamma):
            return held / own.warm_up if self.current_epoch else 1.0

        return [optimizer], [{"scheduler": optim.lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}]


class CountsSteps(Scheduled):
    def factor(self, step):
        return self.hparams.gamma if self.current_epoch else 1.0

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 10
        optimizer = optim.SGD(self.parameters(), self.hparams.rate)
        return [optimizer], [optim.lr_scheduler.LambdaLR(optimizer, self.factor)]


@dataclass(frozen=True)
class Options:
    lr: float = 0.05


class HasOptions(Net):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.options = options

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), self.options.lr)


class BuiltLate(Net):
    def __init__(self, width=4, scale=1.0):
        super(Net, self).__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.body, self.head = nn.Linear(6, self.hparams.width), nn.Linear(self.hparams.width, 3)

    def on_fit_start(self):
        self.twice = 2 * self.hparams.scale

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.twice * self.head.weight.square().sum()


# The model, the search, and the model that somebody would build by hand for one particle's values.
CASES = {
    "usual": (
        functools.partial(Usual, dropout=0.0),
        {
            "learning_rate": RATE,
            "decay": LogUniform(0.1, 1),
            "hidden": IntUniform(4, 9),
            "activation": ["ReLU", "Tanh"],
        },
        lambda values: Usual(dropout=0.0, **values),
    ),
    "a tuple's item": (
        Weighted,
        {"betas.0": Uniform(0.1, 0.9), "head_lr": RATE},
        lambda values: Weighted(betas=(values["betas.0"], 0.999), head_lr=values["head_lr"]),
    ),
    "a dict's entry, and a glob": (
        functools.partial(Weighted, {"fit": 1.0, "size": 0.5}),
        {"weights.size": Uniform(0, 1), "*_lr": RATE},
        lambda values: Weighted({"fit": 1.0, "size": values["weights.size"]}, (0.9, 0.999), *[values["*_lr"]] * 2),
    ),
    "an entry of a dict that is no argument": (
        Weighted,
        {"weights.fit": Uniform(0.1, 1)},
        lambda values: Weighted({"fit": values["weights.fit"], "size": 0.1}),
    ),
    "one config": (
        lambda: Configured(Namespace(width=5, step_size=0.1)),
        {"width": Choice([3, 6]), "step_size": RATE},
        lambda values: Configured(Namespace(**values)),
    ),
    "a scheduler": (
        Scheduled,
        {"rate": RATE, "gamma": Uniform(0.5, 1), "warm_up": Uniform(1, 9), "optimizer": ["SGD", "Adam"]},
        lambda values: Scheduled(**values),
    ),
    "a default of zero": (SparesBiases, {"weight_decay": Uniform(0.5, 1)}, lambda values: SparesBiases(**values)),
    "a later epoch": (
        ChangesLater,
        {"gamma": Uniform(0.5, 1), "warm_up": Uniform(1, 9)},
        lambda values: ChangesLater(**values),
    ),
    "a method": (CountsSteps, {"rate": RATE, "gamma": Uniform(0, 1)}, lambda values: CountsSteps(**values)),
    "a dataclass": (lambda: HasOptions(Options()), {"lr": RATE}, lambda values: HasOptions(Options(**values))),
    "a warm-up by hand": (WarmsUpByHand, {"learning_rate": RATE}, lambda values: WarmsUpByHand(**values)),
    "a rate that the step reads": (AlsoInTheStep, {"learning_rate": RATE}, lambda values: AlsoInTheStep(**values)),
    "hooks": (BuiltLate, {"width": [3, 5], "scale": Uniform(0, 0.2)}, lambda values: BuiltLate(**values)),
}


class Loads(L.Callback):
    def __init__(self, weights):
        self.weights = weights

    def on_fit_start(self, trainer, module):
        module.load_state_dict(self.weights)


@pytest.mark.parametrize("case", CASES)
def test_each_particle_equals_a_plain_fit_of_a_model_built_with_its_values(case):
    make, search, by_hand = CASES[case]
    swarm = fitted(built(make), search, callbacks=[starts := Starts()])
    assert swarm.vectorized or case == "a warm-up by hand"
    assert len({repr(row_of(swarm, index)) for index in range(4)}) > 1
    for index in range(4):
        plain = by_hand(row_of(swarm, index))
        trainer(callbacks=[Loads(starts.weights[index])]).fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)
        if "no argument" not in case:
            assert dict(swarm.particle(index).hparams) == dict(plain.hparams)


@pytest.mark.parametrize("form", [built(Usual), Usual, lambda hidden, **rest: Usual(hidden, **rest)])
def test_the_best_has_the_winners_values_in_its_hparams_and_layers(form):
    search = {"learning_rate": RATE, "dropout": Uniform(0, 0.5), "hidden": [4, 12]}
    swarm = fitted(form, search, 6, rule=PSO(), every_n_steps=4)
    best, values = swarm.best_module(), swarm.best_hyperparameters
    assert swarm.vectorized and type(best) is Usual and list(values) == list(search)
    assert (
        {name: best.hparams[name] for name in search} == {name: best.hparams_initial[name] for name in search} == values
    )
    assert (best.body[0][2].p, best.head.in_features) == (values["dropout"], values["hidden"])
    assert_same(dict(swarm.model.state_dict()), dict(best.state_dict()))


def test_a_dropout_that_is_zero_drops_nothing_and_one_that_is_high_does():
    swarm = fitted(built(Usual), {"dropout": Choice([0.0, 0.9])}, 2, init="copy")
    trainer().fit(plain := built(Usual, dropout=0.0), loader())
    gaps = {
        row_of(swarm, i)["dropout"]: (swarm.particle(i).head.weight - plain.head.weight).abs().max() for i in range(2)
    }
    assert swarm.vectorized and gaps[0.0] < 1e-5 and gaps[0.9] > 1e-2


def test_a_layer_that_the_model_leaves_out_for_zero_is_there_for_every_searched_value():
    class Optional(Net):
        def __init__(self, dropout=0.0):
            super().__init__()
            self.save_hyperparameters()
            self.head = nn.Sequential(*[nn.Dropout(dropout)] * (dropout > 0), self.head)

    swarm = fitted(built(Optional), {"dropout": Uniform(0, 0.5)})
    assert [swarm.particle(i).head[0].p for i in range(4)] == [row_of(swarm, i)["dropout"] for i in range(4)]
    assert len({row["island"] for row in swarm.results}) == 1


def test_a_value_that_is_only_reported_elsewhere_still_evolves():
    class Labelled(Usual):
        def __init__(self, dropout=0.1):
            super().__init__(dropout=dropout)
            self.label = f"run-{dropout}"

        def on_train_start(self):
            self.print(self.hparams.dropout)

    assert {row["island"] for row in fitted(built(Labelled), {"dropout": Uniform(0, 0.5)}).results} == {0}


def test_an_argument_that_was_not_saved_reaches_the_layers_of_a_deeper_model():
    class Unsaved(Net):
        def __init__(self, depth=1, dropout=0.1):
            super().__init__()
            self.drops = nn.Sequential(*(nn.Dropout(dropout) for _ in range(depth)))

    swarm = fitted(built(Unsaved, dropout=0.4), {"depth": [1, 3]}, 2)
    assert [layer.p for layer in swarm.particle(1).drops] == [0.4] * 3


def test_a_glob_ties_the_attributes_of_layers():
    swarm = fitted(built(Usual, depth=2), {"body.*.p": Uniform(0, 0.5)})
    assert [layer[2].p for layer in swarm.best_module().body] == [swarm.best_hyperparameters["body.*.p"]] * 2


def test_the_optimizers_own_name_for_the_rate_reaches_the_argument_that_it_came_from():
    swarm = fitted(built(Usual), {"lr": RATE})
    assert swarm.best_module().hparams.learning_rate == swarm.best_hyperparameters["lr"]


def test_a_setting_that_means_something_else_to_the_model_is_warned_of():
    class Normed(Net):
        def __init__(self, eps=1e-3):
            super().__init__()
            self.save_hyperparameters()
            self.body.append(nn.LayerNorm(7, eps))

    with pytest.warns(UserWarning, match="in all its groups.*'hparams.eps'"):
        swarm = fitted(built(Normed), {"eps": LogUniform(1e-8, 1e-6)}, 2)
    assert swarm.best_module().body[2].eps == 1e-3


class Rates(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.last = getattr(self, "last", {}) | metrics


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_logged_rates_are_those_that_particles_use(execution):
    class Logs(Usual):
        def training_step(self, batch, batch_idx):
            self.log("train/lr", self.optimizers().param_groups[0]["lr"])
            return self.loss(batch)

    callbacks, search = [LearningRateMonitor(log_weight_decay=True)], {"learning_rate": RATE, "decay": Uniform(0.1, 1)}
    swarm = fitted(built(Logs), search, 3, callbacks, logger := Rates("."), execution=execution)
    rows = [row_of(swarm, index) for index in range(3)]
    shown = {"learning_rate": logger.last["lr-AdamW"], "decay": logger.last["lr-AdamW-weight_decay"]}
    assert any(shown == pytest.approx(row) for row in rows)
    assert logger.last["train/lr"] == pytest.approx(sum(row["learning_rate"] for row in rows) / 3)


@pytest.mark.parametrize("edit", [lambda group: group["lr"] / 2, lambda group: 0.01])
def test_a_callback_that_halves_the_rate_halves_every_particles(edit):
    class Halves(L.Callback):
        def on_train_start(self, trainer, module):
            group = trainer.optimizers[0].param_groups[0]
            group["lr"] = edit(group)

    swarm = fitted(built(Usual, dropout=0.0), {"learning_rate": RATE}, 2, [Halves()], init="copy")
    for index in range(2):
        plain = built(Usual, dropout=0.0, learning_rate=row_of(swarm, index)["learning_rate"] / 2)
        trainer().fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)


def test_a_rebuilt_model_keeps_loaded_weights_frozen_layers_edited_attributes_and_configs():
    model = built(Usual, depth=1)
    model.body.load_state_dict(Usual().body.state_dict())
    model.body.requires_grad_(False)
    model.note = "edited"
    swarm = fitted(model, {"activation": ["ReLU", "GELU"]}, param_config={"head.bias": {"bounds": (0.5, 0.6)}})
    for particle in map(swarm.particle, range(4)):
        assert torch.equal(particle.body[0][0].weight, model.body[0][0].weight) and particle.note == "edited"
        assert 0.5 <= particle.head.bias.min() <= particle.head.bias.max() <= 0.6001


def loaded():
    (model := Usual()).load_state_dict(Usual().state_dict())
    return model


def hooked():
    (model := Usual()).head.register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


def test_a_copy_keeps_the_weights_that_fit_and_is_warned_of_the_others():
    model = copy.deepcopy(built(Usual))
    with pytest.warns(UserWarning, match=r"hidden=4.* new weights for 'body.0.0.weight'.*no telling"):
        fitted(model, {"hidden": [8, 4]}, 2, [starts := Starts()])
    assert_same(dict(starts.weights[0]), dict(model.state_dict()))
    assert torch.equal(starts.weights[1]["head.bias"], model.head.bias)


def test_what_was_frozen_on_the_main_model_of_a_class_stays_frozen():
    swarm = SwarmModule(Usual, 2, search={"hidden": [8, 4]})
    swarm.model.body.requires_grad_(False)
    trainer(max_steps=1).fit(swarm, loader(), val_loader())
    assert not any(swarm.particle(index).body[0][0].weight.requires_grad for index in range(2))


def test_without_gradients_a_name_of_the_optimizer_is_refused():
    with pytest.raises(ValueError, match=r"'learning_rate'.*gradient=False"):
        fitted(built(Usual), {"learning_rate": RATE}, gradient=False, rule=PSO())


class Idle(Usual):
    def __init__(self, unused=0.5, label="a", batch_size=8):
        super().__init__()
        self.save_hyperparameters()


class Forgetful(Net):
    def __init__(self, inputs, dropout):
        super().__init__()
        self.drop = nn.Dropout(dropout)


@pytest.mark.parametrize(
    ("make", "search", "message"),
    [
        (Idle, {"unused": Uniform(0, 1)}, "'unused'.*changes nothing"),
        (Idle, {"label": ["a", "b"]}, "'label'.*changes nothing"),
        (Idle, {"batch_size": [4, 8]}, "'batch_size'.*sweep"),
        (Usual, {"batch_size": [4, 8]}, "'batch_size'.*sweep"),
        (Usual, {"max_epochs": [4, 8]}, "'max_epochs'.*Trainer.*sweep"),
        (Usual, {"drop_out": Uniform(0, 1)}, "'drop_out'.*such as 'dropout'"),
        (Net, {"learning_rate": RATE}, "'learning_rate'.*such as 'lr'"),
        (Usual, {"hidden": Uniform(4, 9)}, "hidden=5.25.*IntUniform"),
        (Usual, {"activation": ["Relu", "relu"]}, "activation='Relu'.*AttributeError"),
        (hooked, {"hidden": [4, 12]}, "lose the hook.*'head'.*function"),
        (loaded, {"hidden": [4, 12]}, "lose the weights.*'body.0.0.weight'.*function"),
        (lambda: Forgetful(6, 0.1), {"dropout": Uniform(0, 1)}, "save_hyperparameters.*function"),
    ],
)
def test_a_name_that_cannot_be_searched_is_refused_before_training(make, search, message):
    fit = trainer()
    with pytest.raises(ValueError, match=message):
        fit.fit(SwarmModule(built(make), 4, search=search), loader(), val_loader())
    assert fit.global_step == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Choice([]), "from 1 to"),
        (lambda: Choice("relu"), "list of values"),
        (lambda: Choice([nn.ReLU()]), "search its class"),
        (lambda: IntUniform(1.5, 3), "whole number for low"),
        (lambda: IntUniform(0, 8, log=True), "at least 1"),
        (lambda: IntUniform(3, 3), "below high"),
        (lambda: SwarmModule(Forgetful, search={"dropout": Uniform(0, 1)}), "needs 'inputs'"),
        (lambda: SwarmModule(lambda: nn.Linear(1, 1)), "gave Linear"),
    ],
)
def test_bad_arguments_name_their_remedy(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("log", [False, True])
def test_whole_numbers_cover_both_ends(log):
    values = [IntUniform(2, 9, log).at(place / 1000) for place in range(1001)]
    assert sorted(set(values)) == list(range(2, 10)) and values == sorted(values)
    assert values.count(2) == pytest.approx(252 if log else 125, abs=2)
