"""A particle trains as a plain model that is built with its values would, or the name is refused."""

import functools
import gc
import math
import weakref
from dataclasses import dataclass, field

import lightning as L
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_particles import PBT, Halving, LogUniform, ScheduleReplay, SwarmModule, Uniform
from tests.support.basics import Net, assert_same, built, loader, tensors, trainer, val_loader
from tests.support.tunable import row_of

RANGES = {"lr": LogUniform(0.01, 0.3), "value": Uniform(0.1, 0.9)}


class Base(Net):
    """`name` is what is searched, and `evolves` whether it may."""

    name, evolves = "value", True

    def __init__(self, lr=0.5, value=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.prepare(lr, value)

    def prepare(self, lr, value):
        pass

    def weight(self):
        return 1.0

    def training_step(self, batch, batch_idx):
        return self.weight() * self.loss(batch)

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), self.hparams.lr)


class Rate(Base):
    name = "lr"


def scheduled(make, interval="step"):
    class Scheduled(Rate):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            config = {"scheduler": make(optimizer, self.hparams.lr), "interval": interval, "monitor": "constant"}
            return {"optimizer": optimizer, "lr_scheduler": config}

        def on_train_batch_end(self, *args):
            self.log("constant", 1.0)

    return Scheduled


def warm_up_and_cosine(optimizer, lr):
    parts = [schedulers.LinearLR(optimizer, 0.2, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9, 0.008)]
    return schedulers.SequentialLR(optimizer, parts, [3])


class DecayFromRate(Rate):
    def configure_optimizers(self):
        return optim.AdamW(self.parameters(), self.hparams.lr / 2, weight_decay=0.01 / self.hparams.lr)


class OneGroupHasItsOwnRate(Rate):
    def configure_optimizers(self):
        return optim.SGD(
            [{"params": self.body.parameters(), "lr": 0.05}, {"params": self.head.parameters()}], self.hparams.lr
        )


class AddsAGroup(Rate):
    def configure_optimizers(self):
        return optim.SGD(self.head.parameters(), self.hparams.lr)

    def added_rate(self):
        return self.hparams.lr / 2

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().optimizer.add_param_group({"params": self.body.parameters(), "lr": self.added_rate()})


class AddsAGroupWithItsOwnRate(AddsAGroup):
    def added_rate(self):
        return 0.02


class ReadsTheRateLater(Rate):
    def weight(self):
        return 1 + 5 * self.hparams.lr * self.current_epoch


class WarmsUpAndReads(ReadsTheRateLater):
    evolves = False

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = self.hparams.lr * min(1, (self.global_step + 1) / 8)


class SetsARateOfItsOwn(Rate):
    evolves = False

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            self.optimizers().param_groups[0]["lr"] = 0.05


class ClassWeights(Base):
    def prepare(self, lr, value):
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, value, 1 - value]))

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch[0]), batch[1])


class Derived(Base):
    def prepare(self, lr, value):
        self.kept = 1 - value

    def weight(self):
        return self.kept


class NoSimpleFunction(Derived):
    evolves = False

    def prepare(self, lr, value):
        self.kept = math.sin(3 * value)


class InAClosure(Base):
    evolves = False

    def prepare(self, lr, value):
        factors = {"loss": torch.tensor(value)}
        self.weight = lambda: factors["loss"]


class Cached(Base):
    evolves = False

    @functools.cached_property
    def factor(self):
        return 2 * self.hparams.value

    def weight(self):
        return self.factor if self.current_epoch else 1.0


class Annealed(Derived):
    evolves = False

    def prepare(self, lr, value):
        self.kept = value

    def on_train_epoch_end(self):
        self.kept *= 0.5


class SetInValidation(Base):
    evolves, factor = False, 1.0

    def weight(self):
        return self.factor

    def on_validation_epoch_end(self):
        self.factor = 1.0 if self.hparams.value < 0.5 else self.hparams.value


class OnlyChecked(Base):
    def weight(self):
        return self.hparams.value

    def on_train_start(self):
        self.checked = self.hparams.value < 2


MODELS = {
    "cosine with a floor": scheduled(warm_up_and_cosine),
    "cycles with a fixed peak": scheduled(
        lambda optimizer, lr: schedulers.CyclicLR(optimizer, lr, 0.6, 3, cycle_momentum=False)
    ),
    "plateau with a floor": scheduled(
        lambda optimizer, lr: schedulers.ReduceLROnPlateau(optimizer, "min", 0.5, 0, min_lr=0.02)
    ),
    "a floor as a share": scheduled(lambda optimizer, lr: schedulers.CosineAnnealingLR(optimizer, 2, lr / 10), "epoch"),
    **{each.__name__: each for each in (DecayFromRate, OneGroupHasItsOwnRate, AddsAGroup, AddsAGroupWithItsOwnRate)},
    **{each.__name__: each for each in (ReadsTheRateLater, WarmsUpAndReads, SetsARateOfItsOwn, ClassWeights, Derived)},
    **{each.__name__: each for each in (NoSimpleFunction, InAClosure, Cached, Annealed, SetInValidation, OnlyChecked)},
}


def searched(model, names, *data, count=2, fit=None, **options):
    options = {"rule": None, "init": "copy", "every_n_steps": 4, "seed": 0} | options
    swarm = SwarmModule(model, count, search={name: RANGES.get(name, [4, 5]) for name in names}, **options)
    (fit or trainer(max_epochs=3)).fit(swarm, *(data or (loader(24), val_loader())))
    return swarm


def plain(kind, start, values, *callbacks):
    model = kind(**values)
    for name in ("body", "head"):
        getattr(model, name).load_state_dict(getattr(start, name).state_dict())
    trainer(max_epochs=3, callbacks=[*callbacks]).fit(model, loader(24), val_loader())
    return dict(model.state_dict())


@pytest.mark.parametrize("execution", ["auto", pytest.param("loop", marks=pytest.mark.long)])
@pytest.mark.parametrize("case", MODELS)
def test_a_particle_equals_a_plain_fit_and_its_value_evolves_only_where_that_holds(case, execution, lines):
    kind = MODELS[case]
    swarm = searched(model := built(kind), [kind.name], execution=execution)
    stays = [line for line in lines if f"The searched {kind.name!r} stays with its particle" in line]
    assert len(stays) == (not kind.evolves) == len({row["island"] for row in swarm.results}) - 1
    for index in range(2):
        values = {kind.name: row_of(swarm, index)[kind.name]}
        assert_same(dict(swarm.particle(index).state_dict()), plain(kind, model, values), exact=False)


def test_what_is_derived_from_a_value_follows_it_when_it_evolves():
    class Both(ClassWeights, Derived):
        def prepare(self, lr, value):
            ClassWeights.prepare(self, lr, value)
            Derived.prepare(self, lr, value)

    swarm = searched(built(Both), ["value"], count=4, rule=PBT(), every_n_steps=2)
    assert swarm.vectorized and len({row["value"] for row in swarm.history}) > 4
    for model in (swarm.best_module(), *map(swarm.particle, range(4))):
        value = model.hparams.value
        assert [*model.criterion.weight.tolist(), model.kept] == pytest.approx([1, value, 1 - value, 1 - value])


def test_a_buffer_is_searched_by_its_path_and_a_fitness_that_reads_it_is_warned_of():
    class Weighted(Net):
        def __init__(self):
            super().__init__()
            self.criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.0))

        def loss(self, batch):
            return self.criterion(self(batch[0])[:, 0], (batch[1] == 0).float())

    swarm = SwarmModule(built(Weighted), 2, search={"criterion.pos_weight": Uniform(2, 9)}, rule=None, init="copy")
    with pytest.warns(UserWarning, match="depends directly on the searched 'criterion.pos_weight'"):
        trainer(max_steps=3).fit(swarm, loader(), val_loader())
    (model := built(Weighted)).criterion.pos_weight.fill_(row_of(swarm, 1)["criterion.pos_weight"])
    trainer(max_steps=3).fit(model, loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(model.state_dict()), exact=False)


def test_halving_warms_up_a_rate_whose_schedule_has_a_floor_and_a_replay_repeats_that():
    kind = scheduled(lambda optimizer, lr: schedulers.CosineAnnealingLR(optimizer, 9, 0.008))
    swarm = searched(model := built(kind), ["lr"], count=1, rule=Halving(), every_n_steps=None)
    rates = [values["lr"] for _, values in swarm.best_schedule]
    assert rates == sorted(set(rates)) and len(rates) > 1
    expected = plain(kind, model, {}, ScheduleReplay(swarm.best_schedule))
    assert_same(dict(swarm.particle(0).state_dict()), expected, exact=False)


class InTheTransfer(OnlyChecked):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * self.hparams.value, batch[1]] if self.trainer.training and self.current_epoch else batch


class InTheCollate(OnlyChecked):
    def train_dataloader(self):
        def collate(rows):
            x, y = map(torch.stack, zip(*rows, strict=True))
            return x + self.hparams.value, y

        return loader(collate_fn=collate)


class InACallback(OnlyChecked):
    def configure_callbacks(self):
        return L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=self.hparams.value)


class IntoTheDataModule(OnlyChecked):
    def on_train_epoch_start(self):
        self.trainer.datamodule.scale = self.hparams.value


class Data(L.LightningDataModule):
    def val_dataloader(self):
        return val_loader()

    def train_dataloader(self):
        return loader()


class ReadsTheModel(Data):
    def train_dataloader(self):
        return loader(8 + int(20 * self.trainer.lightning_module.hparams.value))


class SetsUpFromTheModel(Data):
    def setup(self, stage):
        self.noise = self.trainer.lightning_module.hparams.value


class SetsUpFromAMethod(Data):
    def setup(self, stage):
        self.noise = self.trainer.lightning_module.noise()


class GivesNoise(OnlyChecked):
    def noise(self):
        return self.hparams.value / 2


class TakesItToo(Data):
    def __init__(self, value=1.0):
        super().__init__()
        self.value = value


@pytest.mark.parametrize(
    ("kind", "data", "place"),
    [
        (InTheTransfer, Data, "on_after_batch_transfer"),
        (InTheCollate, lambda: None, "train_dataloader"),
        (InACallback, Data, "configure_callbacks"),
        (IntoTheDataModule, Data, "the data or the Trainer"),
        (OnlyChecked, ReadsTheModel, "the loader of train_dataloader"),
        (OnlyChecked, SetsUpFromTheModel, "the data module's setup"),
        (GivesNoise, SetsUpFromAMethod, "the data module's setup"),
        (OnlyChecked, TakesItToo, "TakesItToo takes too"),
    ],
)
def test_a_value_that_would_act_on_all_particles_is_refused(kind, data, place):
    with pytest.raises(ValueError, match=f"'value'.*{place}.*sweep"):
        searched(built(kind), ["value"], data(), fit=(fit := trainer()))
    assert fit.global_step == 0


def test_rprops_rate_stays_with_its_particle(lines):
    class Resilient(Rate):
        def configure_optimizers(self):
            return optim.Rprop(self.parameters(), self.hparams.lr)

    searched(built(Resilient), ["lr"], fit=trainer(max_epochs=1))
    assert [line for line in lines if "'lr' stays with its particle" in line and "Rprop" in line]


def test_a_config_with_an_entry_that_is_still_open_can_be_searched():
    omegaconf = pytest.importorskip("omegaconf")

    class Configured(Rate):
        def prepare(self, lr, value):
            self.config = omegaconf.OmegaConf.create({"open": "???", "list": [1, "???"], "inner": {"lost": "${no}"}})

    assert searched(built(Configured), ["lr"], fit=trainer(max_epochs=1)).best_module().config.list[0] == 1


def test_a_value_that_cannot_be_checked_stays_with_its_particle_but_an_ordinary_rate_evolves(lines):
    class NeedsTheRealFit(OnlyChecked):
        def on_train_epoch_end(self):
            assert self.trainer.fit_loop.epoch_progress.current.started

    swarm = searched(built(NeedsTheRealFit), ["value", "lr"], count=8, fit=trainer(max_epochs=1))
    (line,) = (line for line in lines if "stays with its particle" in line)
    assert "'value'" in line and "cannot be checked (in a trial, on_train_epoch_end raised AssertionError" in line
    assert [len({row[name] for row in swarm.history}) for name in ("value", "lr")] == [4, 8]


class Leaky(Net):
    def __init__(self, width=7, slope=0.01):
        super().__init__(width)
        self.floor = -slope * width


def with_a_gradient_hook():
    (model := Net()).head.bias.register_hook(torch.zeros_like)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: Leaky(slope=0.5), "lose what you passed for 'slope'.*'floor'"), (with_a_gradient_hook, "lose the hook")],
)
def test_a_rebuild_that_would_lose_something_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        searched(built(make), ["width"])


def test_what_a_config_computes_or_a_partial_holds_follows_the_search():
    @dataclass
    class Sizes:
        width: int = 3
        twice: int = field(init=False)

        def __post_init__(self):
            self.twice = 2 * self.width

    class Configured(Net):
        def __init__(self, sizes, optimizer):
            super().__init__(sizes.twice)
            self.save_hyperparameters()
            self.width = sizes.width

        def configure_optimizers(self):
            return self.hparams.optimizer(self.parameters())

    swarm = searched(built(Configured, Sizes(), functools.partial(optim.SGD, lr=1e-4)), ["width", "lr"])
    best, values = swarm.best_module(), swarm.best_hyperparameters
    assert (best.head.in_features, best.configure_optimizers().defaults["lr"]) == (2 * values["width"], values["lr"])


def test_the_check_takes_no_batch_from_a_stream_and_keeps_no_model():
    class Stream(IterableDataset):
        def __init__(self):
            self.rows = iter(TensorDataset(*tensors(24, 0)))

        def __iter__(self):
            return self.rows

    made = []

    class Counted(Base):
        def prepare(self, lr, value):
            made.append(weakref.ref(self))

    gc.disable()
    try:
        swarm = searched(
            model := built(Counted), ["lr"], DataLoader(Stream(), 8), val_loader(), fit=(fit := trainer(max_epochs=1))
        )
    finally:
        gc.enable()
    assert fit.global_step == 3 and swarm.vectorized
    assert len(made) <= 6 and [each() for each in made if each()] == [model]
