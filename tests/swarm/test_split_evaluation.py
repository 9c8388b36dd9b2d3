"""`batches="split"`: the ranks divide validation and test, and get what a plain run on one rank gets."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset
from torchmetrics import MaxMetric, MetricCollection, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

from lightning_particles import SwarmModule
from tests.support import basics
from tests.support.basics import Net, assert_same, built, loader, particles, tensors
from tests.support.ranks import on_ranks, succeeding, trainer

ROWS = []


def numbered(size=27):
    return TensorDataset(*tensors(size, 1), torch.arange(size))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[row] for row in range(len(self.data)))


class Evaluates(Net):
    def __init__(self):
        super().__init__()
        self.scores = MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)])
        self.auroc, self.highest = MulticlassAUROC(3), MaxMetric()
        self.outputs = []

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        x, y, rows = batch["a"] if isinstance(batch, dict) else batch
        ROWS.extend(rows.tolist())
        logits = self(x)
        self.log("val_loss", self.loss((x, y)), sync_dist=True, on_step=True, batch_size=len(x))
        self.log("rows", float(len(x)), reduce_fx="sum", sync_dist=True)
        if 26 in rows:
            self.log("rare", logits.max(), reduce_fx="max")
        self.scores(logits, y)
        self.log_dict(self.scores)
        self.auroc.update(logits.softmax(1), y)
        self.highest.update(logits)
        self.outputs.append({"logits": logits})

    def on_test_epoch_end(self):
        median = self.all_gather(torch.cat([each["logits"] for each in self.outputs])).median()
        self.log_dict({"median": median, "auroc": self.auroc.compute(), "highest": self.highest})
        self.outputs.clear()
        self.auroc.reset()

    validation_step, on_validation_epoch_end = test_step, on_test_epoch_end


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.total = 0.0
        self.register_buffer("state", torch.zeros(()))

    def test_step(self, batch, batch_idx):
        self.total += float(batch[2].sum())
        self.state.mul_(0.5).add_(batch[0].mean())
        self.log("state", self.state)

    def on_test_epoch_end(self):
        self.log("total", self.total)


class Correlates(Net):
    def __init__(self):
        super().__init__()
        self.pearson = PearsonCorrCoef()

    def test_step(self, batch, batch_idx):
        self.pearson.update(self(batch[0])[:, 0], batch[0][:, 0])
        self.log("pearson", self.pearson)


class Running(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)

    def test_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("so_far", self.accuracy.compute())


def own_part(rank, ranks):
    return Subset(numbered(), range(27) if ranks == 1 else [range(0, 27, 7), [n for n in range(27) if n % 7]][rank])


# Each gives the loaders for a rank among some.
DIVIDED = {
    "uneven batches": lambda *_: DataLoader(numbered(), 4),
    "one batch": lambda *_: DataLoader(numbered(), 32),
    "two loaders": lambda *_: [DataLoader(numbered(3), 4), DataLoader(Stream(numbered()), 4)],
    "side by side": lambda *_: CombinedLoader({"a": DataLoader(numbered(), 4), "b": range(9)}, "min_size"),
    "sampler": lambda rank, ranks: DataLoader(
        numbered(), 4, sampler=DistributedSampler(numbered(), ranks, rank, False)
    ),
    "iterator": lambda *_: iter(DataLoader(numbered(), 4)),
    "own rows": lambda *place: DataLoader(own_part(*place), 4),
    "own streams": lambda *place: DataLoader(Stream(own_part(*place)), 4),
}
WHOLE = [(Counts, "uneven batches"), (Counts, "iterator"), (Correlates, "own streams"), (Running, "uneven batches")]
CASES = [
    *((Evaluates, name, 1.0) for name in DIVIDED if name != "iterator"),
    (Evaluates, "two loaders", 3),
    *((*each, 1.0) for each in WHOLE),
]


def tested(as_swarm):
    place, results = (int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("TEST_RANKS", "1"))), []
    for kind, name, limit in CASES:
        ROWS.clear()
        model = SwarmModule(built(kind), 2, batches="split") if as_swarm else built(kind)
        results.append((trainer(limit_test_batches=limit).test(model, DIVIDED[name](*place), verbose=False), ROWS[:]))
    return results


tested.__test__ = False


def test_a_divided_test_gives_every_rank_the_plain_result():
    plain = tested(False)
    assert_same(tested(True), plain)
    for case, (expected, rows), first, second in zip(CASES, plain, *succeeding(2, tested, True), strict=True):
        assert_same({case: [first[0], second[0]]}, {case: [expected] * 2}, exact=False, tolerance=1e-5)
        assert sorted(first[1] + second[1]) == sorted(rows), case
        assert second[1] or case[1] == "one batch" or case[0] is not Evaluates, case


class Draws(Evaluates):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("noise", torch.rand(()))


class Keeps(L.pytorch.loggers.Logger):
    name = version = "kept"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *args, **kwargs):
        pass


def fitted():
    swarm = SwarmModule(built(Draws), 2, batches="split", every_n_steps=2, execution="loop", seed=0)
    options = {"logger": (logger := Keeps()), "num_sanity_val_steps": 1, "val_check_interval": 2}
    trainer(**options).fit(swarm, loader(64, shuffle=True), DataLoader(numbered(), 4))
    return particles(swarm), logger.rows


@pytest.mark.long
def test_a_fit_logs_the_same_on_two_ranks_as_on_one():
    (first, logs), (second, _) = succeeding(2, fitted)
    assert sum("noise" in metrics for _, metrics in logs) == 4
    assert_same((first | second, logs), fitted(), exact=False, tolerance=1e-6)


class Adapts(Net):
    def test_step(self, batch, batch_idx):
        self.head.bias.add_(1)


def adapting():
    trainer().test(SwarmModule(built(Adapts), 2, batches="split"), basics.val_loader())


@pytest.mark.long
def test_a_step_that_edits_weights_is_refused():
    assert ["changes a parameter" in str(each) for each in on_ranks(2, adapting)] == [True, True]
