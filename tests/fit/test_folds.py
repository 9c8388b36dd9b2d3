"""Cross-validation in one fit, against plain fits on each fold."""

import copy
import statistics
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_particles import (
    PBT,
    PSO,
    Halving,
    LogUniform,
    ParticleDDPStrategy,
    PullToBest,
    PullToMean,
    SwarmModule,
    SwarmMonitor,
    SwarmRule,
    Uniform,
)
from tests.support import ranks
from tests.support.basics import Net, Noisy, assert_same, built, particles, trainer, val_loader
from tests.support.folds import ROWS, Marking, held_out_loss, marked, numbered, rows_loader, thirds

pytestmark = pytest.mark.filterwarnings("ignore:Validation changed")
RATE = {"lr": LogUniform(1e-3, 1e-1)}
BOTH = RATE | {"dropout": Uniform(0.0, 0.3)}
UNEQUAL = [(range(9), range(9, 18)), (range(18), range(18, 27)), (range(27), range(27, 36))]


class Logs(L.Callback):
    def __init__(self):
        self.rows = []

    def on_validation_end(self, trainer, module):
        logged = trainer.callback_metrics.items()
        self.rows.append({name: float(value) for name, value in logged if name.startswith("val_")})


class Scored(Net):
    """BatchNorm, and every way to log a validation."""

    def __init__(self):
        super().__init__()
        self.body = Noisy().body[:-1]
        self.accuracy, self.losses = MulticlassAccuracy(3), []

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch))
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("val_loss", self.losses[-1])
        self.log("val_rows", float(len(batch[0])), reduce_fx="sum")
        self.log("val_accuracy", self.accuracy)

    def on_validation_epoch_end(self):
        self.log("val_worst", max(self.losses))
        self.losses.clear()


def plain_fits(model, folds, *callbacks):
    for train, held_out in folds:
        own, logs = copy.deepcopy(model), Logs()
        loaders = rows_loader(Subset(numbered(), train)), rows_loader(Subset(numbered(), held_out), ROWS)
        trainer(callbacks=[logs, *callbacks]).fit(own, *loaders)
        yield own, logs.rows


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_each_fold_trains_and_validates_as_a_plain_fit_on_its_rows(execution, recwarn):
    model, logs = built(Scored), Logs()
    swarm = SwarmModule(model, 1, folds=thirds(), rule=None, init="copy", execution=execution)
    trainer(callbacks=[logs], num_sanity_val_steps=1).fit(swarm, rows_loader())
    models, expected = zip(*plain_fits(model, thirds()), strict=True)
    for fold, own in enumerate(models):
        assert_same(swarm.particle(fold).state_dict(), own.state_dict(), exact=False)
    epochs = zip(*expected, strict=True)
    means = [{name: statistics.fmean(each[name] for each in rows) for name in rows[0]} for rows in epochs]
    assert_same(logs.rows[1:], means, exact=False)
    losses = [rows[-1]["val_loss"] for rows in expected]
    (row,) = swarm.results
    assert [row["fitness"], row["fitness_std"]] == pytest.approx(
        [statistics.fmean(losses), statistics.pstdev(losses)], 1e-3
    )
    assert not [each for each in recwarn if "val_dataloader`" in str(each.message) or "changed" in str(each.message)]


@dataclass(frozen=True)
class FollowsWeights(SwarmRule):
    """Its searched values depend on the weights, which differ between folds."""

    def move(self, swarm):
        swarm.blocks[-1].position.copy_(swarm.blocks[1].position.flatten(1)[:, :1].abs())


def check_folds(swarm, folds, marks_weights=True):
    """No held-out row in any model, the same settings in each fold, and the mean that the members really give."""
    members = list(swarm.ensemble().members)
    losses = []
    for member, (train, held_out) in zip(members, folds, strict=True):
        seen, trained_on = marked(member)
        assert seen and seen <= set(train)
        assert trained_on <= set(train) or not marks_weights
        assert member.hparams == members[0].hparams
        losses.append(held_out_loss(member, list(held_out)))
    assert swarm.best_fitness == pytest.approx(statistics.fmean(losses), 1e-4)
    assert swarm.results[0]["fitness_std"] == pytest.approx(statistics.pstdev(losses), abs=1e-4)
    assert_same(swarm.best_module().state_dict(), members[0].state_dict())
    settings = [[] for _ in folds]
    for index in swarm.local_particles:
        own = swarm.particle(index)
        seen, trained_on = marked(own)
        fold = next(place for place, (train, _) in enumerate(folds) if seen <= set(train))
        assert trained_on <= set(folds[fold][0]) or not marks_weights
        settings[fold].append(dict(own.hparams))
    assert all(each == settings[0] for each in settings)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": Halving(teams=2), "search": BOTH},
        {"rule": PSO(), "search": BOTH},
        pytest.param({"rule": PBT(), "search": RATE, "batches": "shared"}, marks=pytest.mark.long),
        {"rule": FollowsWeights(), "search": RATE},
        {"rule": Halving(), "search": RATE, "folds": UNEQUAL, "batches": "split"},
        pytest.param({"rule": PSO(), "search": RATE, "team_size": 2, "execution": "loop"}, marks=pytest.mark.long),
        pytest.param({"rule": PSO.classic(), "chunk_size": 5}, marks=pytest.mark.long),
        pytest.param({"rule": PullToBest(), "search": RATE, "folds": UNEQUAL}, marks=pytest.mark.long),
        pytest.param({"rule": PullToMean()}, marks=pytest.mark.long),
        pytest.param({"rule": Halving(), "search": RATE, "execution": "compiled"}, marks=pytest.mark.long),
    ],
    ids=lambda options: type(options["rule"]).__name__,
)
def test_folds_choose_alike_and_share_no_rows(options, without_inductor):
    options = {"folds": thirds(), "init": "copy", "every_n_steps": 3, "seed": 0} | options
    swarm = SwarmModule(built(Marking), 4, **options)
    epochs = 8 if options.get("batches") == "split" else 3
    trainer(max_epochs=epochs, num_sanity_val_steps=1).fit(swarm, rows_loader(shuffle=True))
    assert swarm.vectorized == (options.get("execution") != "loop")
    check_folds(swarm, options["folds"])


def test_a_pruned_architecture_gives_its_particles_to_their_new_folds(lines):
    swarm = SwarmModule(Marking, 4, folds=thirds(), search={"width": [1, 16]} | RATE, every_n_steps=2, seed=0)
    trainer(max_epochs=7).fit(swarm, rows_loader(shuffle=True))
    assert any("go to the architectures that lead" in line for line in lines)
    check_folds(swarm, thirds(), marks_weights=False)


class SetsUp(Marking):
    """Fits a scaler to its loader, and sets a weight without a gradient from its first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))
        self.offset = torch.nn.Parameter(torch.zeros(6))

    def on_train_start(self):
        self.centre.copy_(torch.cat([x for x, *_ in self.trainer.train_dataloader]).mean(0))

    def on_train_batch_start(self, batch, batch_idx):
        if not self.global_step:
            self.offset.data.copy_(batch[0].mean(0))

    def forward(self, x):
        return super().forward(x - self.centre - self.offset.detach())

    def on_validation_batch_start(self, batch, batch_idx):
        self.latest = batch[0]


def test_poisoned_held_out_rows_change_nothing_in_their_fold():
    def fitted(poison):
        x, y, rows = numbered().tensors
        x[thirds()[1][1]] += poison
        swarm = SwarmModule(built(SetsUp), 2, folds=thirds(), rule=None, every_n_steps=2, seed=0)
        with pytest.warns(UserWarning, match="Validation changed 'latest', 'seen'"):
            trainer(num_sanity_val_steps=1).fit(swarm, rows_loader(TensorDataset(x, y, rows), shuffle=True))
        assert not hasattr(swarm.particle(2), "latest")
        return particles(swarm)

    clean, poisoned = fitted(0.0), fitted(100.0)
    assert_same([clean[2], clean[3]], [poisoned[2], poisoned[3]])
    assert poisoned[0]["centre"].min() > 40
    assert_same(clean[2]["centre"], numbered()[thirds()[1][0]][0].mean(0), exact=False)


def test_a_step_that_reads_its_loader_finds_its_own_fold():
    class Reads(Marking):
        def training_step(self, batch, batch_idx):
            self.seen[self.trainer.train_dataloader.dataset.indices] += 1
            return super().training_step(batch, batch_idx)

    swarm = SwarmModule(built(Reads), 1, folds=thirds(), init="copy")
    trainer(max_epochs=1).fit(swarm, rows_loader())
    check_folds(swarm, thirds())


def test_a_setting_that_dies_in_one_fold_restarts_within_each():
    class Dies(Marking):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 1 and self.hparams.dropout > 0.225 and not self.seen[1::3].any():
                self.head.weight.data.fill_(torch.nan)

    swarm = SwarmModule(built(Dies), 4, folds=thirds(), rule=PSO(), search=BOTH, init="copy", every_n_steps=3, seed=0)
    (fit := trainer(max_epochs=3)).fit(swarm, rows_loader(shuffle=True))
    assert fit.callback_metrics["swarm/restarts"] == 3
    check_folds(swarm, thirds())


def test_a_callback_cannot_carry_a_batch_to_the_other_folds():
    class Carries(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.seen[batch[2]] += 1

        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            module.trained_on.data[batch[2]] += 1

    swarm = SwarmModule(built(Marking), 1, folds=thirds(), init="copy")
    with pytest.warns(UserWarning, match="Carries follows the held-out batches"):
        trainer(callbacks=[Carries()]).fit(swarm, rows_loader())
    check_folds(swarm, thirds())


class Plateau(Net):
    def on_validation_end(self):
        Plateau.rate = self.optimizers().param_groups[0]["lr"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 2.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def test_early_stopping_checkpoints_and_plateau_schedulers_follow_the_mean(lines):
    logs, saver = Logs(), ModelCheckpoint(monitor="val_loss")
    callbacks = [logs, saver, EarlyStopping("val_loss", patience=2)]
    fit = trainer(max_epochs=50, callbacks=callbacks, enable_checkpointing=True)
    fit.fit(SwarmModule(built(Plateau), 2, folds=thirds(), seed=0), rows_loader(shuffle=True), val_loader())
    losses = [each["val_loss"] for each in logs.rows]
    assert len(losses) == losses.index(min(losses)) + 3 < 50
    cuts = sum(loss >= min(losses[:place]) for place, loss in enumerate(losses[:-1]) if place)
    assert cuts and Plateau.rate == 2.0 * 0.5**cuts
    members = SwarmModule.load_from_checkpoint(saver.best_model_path, model=Plateau()).ensemble().members
    found = [held_out_loss(member, rows) for member, (_, rows) in zip(members, thirds(), strict=True)]
    assert statistics.fmean(found) == pytest.approx(min(losses), 1e-5)
    assert any("validation loader is not used" in line for line in lines)


def test_a_rate_that_validation_sets_reaches_every_fold():
    class Steps(Scored):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.optimizers().param_groups[0]["lr"] *= 0.3

    class Cuts(L.Callback):
        def on_validation_end(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["weight_decay"] += 3.0

    swarm = SwarmModule(model := built(Steps), 1, folds=thirds(), rule=None, init="copy")
    trainer(callbacks=[Cuts()]).fit(swarm, rows_loader())
    for fold, (own, _) in enumerate(plain_fits(model, thirds(), Cuts())):
        assert_same(swarm.particle(fold).state_dict(), own.state_dict(), exact=False)


def fitted(options):
    options = dict(options)
    epochs, resume, save = options.pop("epochs", 4), options.pop("resume", None), options.pop("save", None)
    usual = {"particles": 4, "folds": 3, "search": BOTH, "every_n_steps": 2, "execution": "loop", "seed": 0}
    swarm = SwarmModule(built(Marking), **usual | options)
    saver = [ModelCheckpoint(save, "{step}", every_n_train_steps=5, save_top_k=-1)] if save else []
    fit = ranks.trainer(max_epochs=epochs, callbacks=[logs := Logs(), *saver], enable_checkpointing=bool(save))
    fit.fit(swarm, rows_loader(shuffle=True), ckpt_path=resume)
    members = [each.state_dict() for each in swarm.ensemble().members]
    return members, swarm.results, swarm.history, swarm.out_of_fold(), logs.rows[-1]


def test_two_ranks_and_a_resume_give_the_same_bits(tmp_path):
    """The middle fold spans the ranks, and the others lie within one."""
    options = {"particles": 2, "search": RATE, "epochs": 2}
    one, other = ranks.succeeding(2, fitted, options | {"save": tmp_path})
    expected = fitted(options)
    assert_same([one, other, fitted(options | {"resume": tmp_path / "step=5.ckpt", "seed": 1})], [expected] * 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"epochs": 3}),
        (2, {"rule": PSO(), "epochs": 3}),
        (2, {"rule": PBT(), "folds": UNEQUAL, "batches": "split", "epochs": 8}),
        (2, {"search": {"width": [1, 16]} | RATE, "epochs": 6}),
    ],
)
def test_any_number_of_ranks_gives_the_same_bits(size, options, tmp_path):
    expected = fitted(options | {"save": tmp_path})
    for found in ranks.succeeding(size, fitted, options | {"resume": tmp_path / "step=5.ckpt"}):
        assert_same(found, expected)


def test_a_second_fit_keeps_the_folds_of_the_first():
    swarm = SwarmModule(built(Marking), 2, folds=3, init="copy")
    trainer().fit(swarm, rows_loader(shuffle=True))
    first = [marked(swarm.particle(2 * fold))[0] for fold in range(3)]
    assert sorted(row for seen in first for row in set(range(ROWS)) - seen) == list(range(ROWS))
    trainer().fit(swarm, rows_loader(shuffle=True))
    check_folds(swarm, [(seen, set(range(ROWS)) - seen) for seen in first])
    with pytest.raises(ValueError, match="made for a data set of 36 rows"):
        trainer().fit(swarm, rows_loader(numbered(30)))
    with pytest.warns(UserWarning, match="other values than when its folds were made"):
        trainer(max_steps=1).fit(swarm, rows_loader(Subset(numbered(), range(ROWS)[::-1])))


def test_a_checkpoint_keeps_its_folds():
    (fit := trainer()).fit(swarm := SwarmModule(built(Marking), 1, folds=thirds(), init="copy"), rows_loader())
    fit.save_checkpoint("fit.ckpt")
    loaded = SwarmModule.load_from_checkpoint("fit.ckpt", model=Marking())
    assert_same(loaded.results, swarm.results)
    assert_same(loaded.out_of_fold(rows_loader()), swarm.out_of_fold())
    trainer().fit(loaded, rows_loader())
    check_folds(loaded, thirds())
    with pytest.warns(UserWarning, match="the earlier folds stay"):
        trainer(max_epochs=3).fit(
            other := SwarmModule(Marking(), 1, folds=UNEQUAL), rows_loader(), ckpt_path="fit.ckpt"
        )
    check_folds(other, thirds())
    for folds in (None, 2):
        with pytest.raises(ValueError, match="folds=3"):
            SwarmModule.load_from_checkpoint("fit.ckpt", model=Marking(), folds=folds)


def test_the_ensemble_is_of_the_winning_species_and_the_monitor_sees_the_means():
    models = {"narrow": built(Marking, 1), "wide": built(Marking, 16)}
    swarm = SwarmModule(models, {"narrow": 1, "wide": 2}, folds=thirds(), rule=PullToMean(0.0), every_n_steps=3, seed=0)
    logger = L.pytorch.loggers.CSVLogger(".", flush_logs_every_n_steps=1000)
    changes = []
    logger.log_metrics = lambda metrics, step: changes.extend(v for k, v in metrics.items() if "fitness_change" in k)
    trainer(callbacks=[SwarmMonitor()], logger=logger).fit(swarm, rows_loader(shuffle=True))
    assert [each.head.in_features for each in swarm.ensemble().members] == [swarm.best_module().head.in_features] * 3
    assert changes and max(map(abs, changes)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"islands": 2}, "islands=2.*folds"),
        ({"gradient": False}, "gradient=False.*held-out"),
        ({"param_config": {"head.bias": {"operational": False, "clone": False}}}, "'head.bias'.*clone=True"),
        ({"param_config": {"frozen": {"operational": True}}}, "'frozen'.*held-out"),
        ({"team_size": 3}, "team_size=3 does not divide the 4"),
    ],
)
def test_what_would_mix_the_folds_is_refused(options, message):
    model = Marking()
    model.frozen = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    with pytest.raises(ValueError, match=message):
        (fit := trainer()).fit(SwarmModule(model, 4, folds=3, **options), DataLoader(numbered()))
    assert not fit.global_step


def test_the_history_the_study_and_a_refit_have_each_setting_once():
    swarm = SwarmModule(built(Marking), 4, folds=thirds(), search=RATE, init="copy", every_n_steps=3, seed=0)
    trainer(max_epochs=3).fit(swarm, rows_loader(shuffle=True))
    assert [[row["step"] for row in swarm.history].count(step) for step in (0, 3, 6, 9)] == [4, 4, 2, 1]
    first = [held_out_loss(built(Marking), rows) for _, rows in thirds()]
    start = [swarm.history[0]["fitness"], swarm.history[0]["val_loss"], swarm.history[0]["fitness_std"]]
    assert start == pytest.approx([statistics.fmean(first), statistics.fmean(first), statistics.pstdev(first)], 1e-4)
    assert len(swarm.to_optuna().trials) == 4
    model = swarm.refit(rows_loader(shuffle=True), fit := trainer())
    assert fit.global_step == swarm.best_step and marked(model) == [set(range(ROWS))] * 2
    with pytest.raises(ValueError, match="rows on which no member has trained"):
        swarm.ensemble(weights="greedy")


def test_every_fold_tries_the_values_of_start():
    starts = [{"lr": 0.002, "dropout": 0.25}, {"lr": 0.05, "dropout": 0.125}]
    swarm = SwarmModule(built(Marking), 2, folds=2, search=BOTH, start=starts, rule=None, execution="loop")
    trainer(max_steps=1).fit(swarm, rows_loader())
    found = [swarm.particle(index).hparams.dropout for index in range(4)]
    assert sorted(found[:2]) == pytest.approx([0.125, 0.25]) and found[2:] == found[:2]


@pytest.mark.long
def test_a_resume_can_add_an_architecture():
    def swarm_of(widths):
        return SwarmModule(Marking, 4, folds=thirds(), search={"width": widths}, rule=None, every_n_steps=2, seed=0)

    (fit := trainer()).fit(swarm_of([2, 3]), rows_loader(shuffle=True))
    fit.save_checkpoint("fit.ckpt")
    trainer(max_epochs=4).fit(swarm := swarm_of([2, 3, 16]), rows_loader(shuffle=True), ckpt_path="fit.ckpt")
    assert {row["width"] for row in swarm.results} == {2, 3, 16}
    check_folds(swarm, thirds(), marks_weights=False)


@pytest.mark.long
def test_workers_reloading_and_accumulation_change_nothing():
    class Data(L.LightningDataModule):
        def __init__(self, **options):
            super().__init__()
            self.options = options

        def train_dataloader(self):
            return rows_loader(list(numbered()), shuffle=True, **self.options)

    def members(data, **options):
        swarm = SwarmModule(built(Marking), 2, folds=UNEQUAL, search=RATE, init="copy", every_n_steps=2, seed=0)
        trainer(max_epochs=3, accumulate_grad_batches=3, val_check_interval=2, **options).fit(swarm, data)
        check_folds(swarm, UNEQUAL)
        return [each.state_dict() for each in swarm.ensemble().members]

    expected = members(Data())
    assert_same(members(Data(num_workers=1), reload_dataloaders_every_n_epochs=1), expected)


@pytest.mark.long
def test_a_spawned_fit_brings_its_folds_back():
    swarm = SwarmModule(built(Marking), 2, folds=thirds(), init="copy", seed=0)
    trainer(strategy=ParticleDDPStrategy(start_method="fork"), devices=2).fit(swarm, rows_loader(shuffle=True))
    check_folds(swarm, thirds())
    assert swarm.out_of_fold(rows_loader()).shape == (ROWS, 3)
