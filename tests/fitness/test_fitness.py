"""What is scored, on which batches, and that scoring leaves no trace."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.metrics import f1_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import SwarmModule
from tests.support.basics import (
    Net,
    Noisy,
    assert_same,
    built,
    loader,
    particles,
    tensors,
    trainer,
    val_loader,
    val_loss,
)

PATHS = pytest.mark.parametrize("execution", ["auto", "loop"])


def fitted(model, *data, **options):
    swarm = SwarmModule(model, 3, **{"every_n_steps": 3, "seed": 0} | options)
    trainer().fit(swarm, *(data or (loader(shuffle=True), val_loader())))
    return swarm


def macro_f1(module, batch=None):
    x, y = batch or tensors(20, 1)
    return f1_score(y, module(x).argmax(1), average="macro")


class LogsMuch(Noisy):
    def __init__(self):
        super().__init__()
        self.f1 = tm.F1Score("multiclass", num_classes=3, average="macro")
        self.late = tm.MetricCollection({"late_f1": self.f1.clone()})

    def on_validation_epoch_start(self):
        self.logits, self.labels = [], []

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.f1.update(logits, batch[1])
        self.late.update(logits, batch[1])
        self.logits.append(logits)
        self.labels.append(batch[1])
        self.log("f1", self.f1)
        self.log("val/loss", F.cross_entropy(logits, batch[1]))
        self.log("total", F.cross_entropy(logits, batch[1], reduction="sum"), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.log_dict(self.late.compute())
        self.late.reset()
        self.log("joined", F.cross_entropy(torch.cat(self.logits), torch.cat(self.labels)))


@PATHS
@pytest.mark.parametrize(
    ("fitness", "mode", "measure"),
    [
        (None, "min", val_loss),
        ("total", "min", lambda module: 20 * val_loss(module)),
        ("joined", "min", val_loss),
        ("f1", "max", macro_f1),
        ("late_f1", "max", macro_f1),
    ],
)
def test_best_module_reproduces_best_fitness(fitness, mode, measure, execution, lines):
    swarm = fitted(built(LogsMuch), fitness=fitness, mode=mode, execution=execution)
    best = swarm.best_module()
    assert type(best) is LogsMuch and "log" not in vars(best)
    assert measure(best) == pytest.approx(swarm.best_fitness, rel=1e-5)
    assert not any(line.startswith(("Scoring", "Looping")) for line in lines)
    assert_same(swarm.eval()(tensors(4, 2)[0]), best(tensors(4, 2)[0]))


def test_a_function_that_leaves_pytorch_is_scored_one_by_one(lines):
    swarm = fitted(built(Net), loader(), loader(20, 1, batch_size=20), fitness=macro_f1, mode="max")
    assert swarm.vectorized and sum(line.startswith("Scoring") for line in lines) == 1
    assert macro_f1(swarm.best_module()) == pytest.approx(swarm.best_fitness)


class ReturnsLoss(Net):
    def validation_step(self, batch, batch_idx):
        return {"loss": self.loss(batch)}


@pytest.mark.parametrize(
    ("kind", "data", "said"),
    [
        (Net, lambda: (loader(), val_loader()), "the logged 'val_loss' on 3 validation batches"),
        (ReturnsLoss, lambda: (loader(), val_loader()), "the validation loss on 3 validation batches"),
        (Net, lambda: (val_loader(),), "the training loss on 3 training batches"),
    ],
)
def test_one_line_names_the_default_fitness(kind, data, said, lines):
    swarm = fitted(built(kind), *data())
    assert sum(said in line for line in lines) == 1
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)


def test_fitness_batches_are_spread_over_a_long_validation_set():
    seen = set()

    def note(module, batch):
        seen.add(int(batch[1]))
        return module.head.bias.sum()

    ordered = DataLoader(TensorDataset(torch.zeros(12, 6), torch.arange(12) // 4))
    fitted(built(Net), loader(), ordered, fitness=note, fitness_batches=3, execution="loop")
    assert seen == {0, 1, 2}


@PATHS
def test_every_scoring_has_the_same_draws_for_every_particle(execution):
    def noise(module, batch):
        return (
            F.dropout(torch.ones(99)).sum()
            + torch.rand(())
            + random.random()
            + np.random.rand()
            + 0 * module.head.bias[0]
        )

    swarm, fit = SwarmModule(built(Net), 3, fitness=noise, every_n_steps=2, execution=execution), trainer()
    fit.fit(swarm, loader())
    assert fit.callback_metrics["swarm/worst_fitness"] == fit.callback_metrics["swarm/best_fitness"]


@PATHS
def test_scoring_leaves_no_trace(execution):
    class Counts(LogsMuch):
        validated = 0

        def validation_step(self, batch, batch_idx):
            self.validated += 1
            torch.rand(3)
            super().validation_step(batch, batch_idx)

    often, never = (fitted(built(Counts), rule=None, every_n_steps=n, execution=execution) for n in (1, 99))
    assert_same(particles(often), particles(never))
    assert often.particle(1).validated == 2 * 3


def test_the_result_is_never_worse_than_the_start():
    class Ruins(Net):
        def training_step(self, batch, batch_idx):
            return -self.loss(batch)

    assert fitted(built(Ruins)).best_fitness <= val_loss(built(Net)) + 1e-6


@pytest.mark.parametrize("init", ["perturb", "copy", "reset", "uniform"])
def test_starts(init):
    model = built(Net)
    model.body[0].bias.requires_grad_(False)
    configs = {"head.bias": {"bounds": (2, 3)}} if init == "uniform" else None
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    states = list(particles(fitted(model, init=init, rule=None, param_config=configs)).values())
    assert len({float(state["head.bias"].sum()) for state in states}) == (1 if init == "copy" else 3)
    assert torch.equal(states[0]["head.bias"], model.head.bias) == (init in ("perturb", "copy"))
    assert all(torch.equal(state["body.0.bias"], model.body[0].bias) for state in states)
    if init == "perturb":
        assert 0 < (states[1]["head.weight"] - model.head.weight).norm() < 0.3 * model.head.weight.norm()
    if init == "uniform":
        assert all(state["head.bias"].min() > 2 and state["head.bias"].max() < 3 for state in states)


def test_best_mean_and_worst_reach_tensorboard_and_the_best_the_progress_bar():
    logger, bar = TensorBoardLogger("."), TQDMProgressBar()
    swarm, fit = (
        SwarmModule(built(Net), 3, rule=None, every_n_steps=4),
        trainer(logger=logger, enable_progress_bar=True, callbacks=[bar]),
    )
    fit.fit(swarm, loader(shuffle=True), val_loader())
    events = EventAccumulator(logger.log_dir).Reload()
    logged = {name: events.Scalars(f"swarm/{name}_fitness") for name in ("best", "mean", "worst")}
    losses = [val_loss(swarm.particle(index)) for index in range(3)]
    assert [event.step for event in logged["best"]] == [0, 4, 8, 10]
    assert [each[-1].value for each in logged.values()] == pytest.approx(
        [swarm.best_fitness, np.mean(losses), max(losses)], rel=1e-5
    )
    assert bar.get_metrics(fit, swarm)["swarm/best_fitness"] == swarm.best_fitness


def test_what_a_test_collects_stays_on_the_swarms_model():
    class Collects(Net):
        def __init__(self):
            super().__init__()
            self.sizes = []

        def test_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))

    swarm = fitted(built(Collects))
    trainer().test(swarm, val_loader(), verbose=False)
    assert swarm.model.sizes == [8, 8, 4]


def test_the_default_fitness_survives_an_epoch_hook_that_needs_a_real_validation():
    class Reads(Net):
        def validation_step(self, batch, batch_idx):
            self.log("error", loss := self.loss(batch))
            return loss

        def on_validation_epoch_end(self):
            self.log("doubled", 2 * self.trainer.callback_metrics["error"])

    swarm = fitted(built(Reads))
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)
