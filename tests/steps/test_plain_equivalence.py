"""The wrapper adds nothing: with no rule and shared batches, a particle ends where plain Lightning ends."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from lightning_particles import SwarmModule
from tests.support import zoo
from tests.support.basics import Net, assert_same, built, loader, tensors, trainer, val_loader

PATHS = pytest.mark.parametrize("execution", ["auto", "loop"])


def shift(module, index):
    module.head.weight.mul_(1 + index)


def compare(kind, execution, data=lambda: (loader(), val_loader()), init=shift, tolerance=2e-4, **options):
    """Return the swarm, its Trainer, and the Trainers of the plain fits."""
    options = {"max_epochs": 3} | options
    swarm = SwarmModule(built(kind), 2, rule=None, batches="shared", init=init, execution=execution, every_n_steps=4)
    ours, theirs = trainer(**options), []
    ours.fit(swarm, *data())
    for index in range(2):
        plain = built(kind)
        with torch.no_grad():
            init(plain, index)
        theirs.append(trainer(**options))
        theirs[-1].fit(plain, *data())
        exact = execution == "loop"
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact, tolerance)
        assert ours.global_step == theirs[-1].global_step
    return swarm, ours, theirs


def unshifted(module, index):
    pass


@PATHS
@pytest.mark.parametrize("name", zoo.ZOO)
def test_each_particle_ends_where_a_plain_fit_ends(name, execution, lines):
    kind = zoo.ZOO[name]
    # A plateau scheduler follows the leader, so only equal particles can match their own plain fits.
    swarm, ours, theirs = compare(kind, execution, init=unshifted if kind is zoo.Plateau else shift)

    plain_logs = [each.callback_metrics for each in theirs]
    leader = min(plain_logs, key=lambda logs: logs.get("val_loss", 0))
    logs = {key: value for key, value in ours.callback_metrics.items() if not key.startswith("swarm/")}
    expected = {
        key: leader[key] if key.startswith("val") else sum(each[key] for each in plain_logs) / 2 for key in leader
    }
    assert_same(logs, expected, exact=False)

    said = [line for line in lines if line.startswith("Looping")]
    assert swarm.vectorized == (execution == "auto" and kind.why is None)
    assert [kind.why in line for line in said] == ([True] if execution == "auto" and kind.why else [])


@PATHS
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.2},
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3},
        {"max_steps": 7},
        {"fast_dev_run": True},
        {"precision": "64-true"},
        {"precision": "bf16-mixed", "tolerance": 3e-2},
        {"limit_train_batches": 3, "val_check_interval": 2, "num_sanity_val_steps": 2},
        {"reload_dataloaders_every_n_epochs": 1, "check_val_every_n_epoch": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_trainer_options_mean_what_they_mean_for_one_model(options, execution):
    swarm, _, _ = compare(zoo.PlainSGD, execution, **options)
    assert swarm.vectorized == (execution == "auto")


def test_falling_back_in_the_middle_of_an_accumulation_keeps_the_gradients():
    swarm, _, _ = compare(zoo.LateItem, "auto", accumulate_grad_batches=2)
    assert not swarm.vectorized


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Rprop", "ASGD"]
)
def test_every_stacked_optimizer_matches_its_plain_self(name):
    class Model(Net):
        def configure_optimizers(self):
            return getattr(torch.optim, name)(self.parameters(), 0.02)

        def on_train_epoch_end(self):  # hands the state to the particles and back
            pass

    assert compare(Model, "auto")[0].vectorized


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*tensors(40, 0), strict=True)


class OwnLoaders(Net):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return val_loader()


class Data(L.LightningDataModule):
    train_dataloader, val_dataloader = OwnLoaders.train_dataloader, OwnLoaders.val_dataloader

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [2 * batch[0], batch[1]]


class DictBatches(Net):
    def loss(self, batch):
        return super().loss((batch.pop("x").mean(1), batch["y"]))


def dict_batches():
    x, y = tensors(40, 0)
    rows = [slice(start, start + 8) for start in range(0, 40, 8)]
    return DataLoader(
        [{"x": x[row, None].repeat(1, n + 1, 1), "y": y[row], "id": "a"} for n, row in enumerate(rows)], None
    )


class SeveralLoaders(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))


@PATHS
@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (OwnLoaders, tuple),
        (Net, lambda: (Data(),)),
        (Net, lambda: (DataLoader(Stream(), 8), DataLoader(Stream(), 8))),
        (DictBatches, lambda: (dict_batches(), dict_batches())),
        (SeveralLoaders, lambda: ({"a": loader(), "b": loader(16, 3)}, [val_loader(), loader(8, 4)])),
    ],
    ids=["module", "data module", "iterable", "dicts", "several"],
)
def test_every_source_of_data(kind, data, execution):
    swarm, _, _ = compare(kind, execution, data)
    assert swarm.vectorized == (execution == "auto")


@pytest.mark.parametrize(
    "data", [lambda: iter(list(loader())), lambda: DataLoader(Stream(), 8, num_workers=1, persistent_workers=True)]
)
def test_scoring_on_training_data_takes_no_batch_from_training(data):
    compare(Net, "loop", lambda: (data(),), max_epochs=1)


class Recorder(Net):
    def __init__(self):
        super().__init__()
        self.calls = []


def _recording(hook):
    def method(self, *args, **kwargs):
        self.calls.append(hook)
        return getattr(Net, hook)(self, *args, **kwargs)

    return method


for _hook in [
    *("training_step", "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"),
    *(
        name
        for name in dir(Net)
        if name.startswith(("on_train_", "on_fit_", "on_before_", "on_after_")) and "transfer" not in name
    ),
    *("setup", "on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
]:
    setattr(Recorder, _hook, _recording(_hook))


def test_hooks_run_in_lightnings_order():
    swarm, _, theirs = compare(Recorder, "auto", accumulate_grad_batches=2, max_epochs=2)
    assert swarm.particle(1).calls == theirs[1].lightning_module.calls


def test_on_train_batch_start_can_end_an_epoch():
    class Skips(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    assert compare(Skips, "auto")[1].global_step == 9


@pytest.mark.parametrize("kind", [zoo.GroupsAndSchedulers, zoo.TwoOptimizers])
def test_lightnings_callbacks_see_what_they_see_for_one_model(kind, tmp_path):
    def run(model, name):
        stop = EarlyStopping("val_loss", min_delta=0.2, patience=2)
        best, rates = ModelCheckpoint(tmp_path / name, monitor="val_loss"), LearningRateMonitor()
        logger = CSVLogger(tmp_path, name)
        fit = trainer(
            max_epochs=9, callbacks=[stop, best, rates], enable_checkpointing=True, logger=logger, log_every_n_steps=1
        )
        fit.fit(model, loader(), val_loader())
        return fit.current_epoch, best.best_model_score, best.best_model_path.rpartition("/")[2], rates.lrs

    expected = run(built(kind), "plain")
    assert expected[0] < 9
    assert_same(run(SwarmModule(built(kind), 2, rule=None, init="copy"), "swarm"), expected, exact=False)


@PATHS
def test_a_callbacks_new_rate_reaches_every_particle(execution):
    class Halves(L.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    compare(Net, execution, callbacks=[Halves()])


@PATHS
def test_a_second_fit_goes_on_from_the_particles_with_new_optimizers(execution):
    swarm, _, theirs = compare(Net, execution)
    plain = theirs[1].lightning_module
    for model in (swarm, plain):
        trainer().fit(model, loader(seed=5), loader(seed=6))
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()), exact=execution == "loop")
    (scores,) = trainer().validate(swarm, loader(seed=6), verbose=False)
    assert scores["val_loss"] == pytest.approx(swarm.best_fitness, rel=1e-5)
