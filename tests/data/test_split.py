"""`batches="split"`: the particles divide the training data, as ranks do under DDP."""

import os
import warnings
from collections import Counter
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from lightning_particles import PSO, Halving, LogUniform, SwarmModule
from tests.support import basics
from tests.support.basics import Net, assert_same, built, particles, tensors, val_loader
from tests.support.ranks import on_ranks, succeeding, trainer

SEEN = []


def numbered(size):
    return TensorDataset(*tensors(size, 0), torch.arange(size))


class Scheduled(Net):
    """Its result depends on which rows share a batch, and on the length of the fit."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Validations(L.Callback):
    def __init__(self):
        self.steps = []

    def on_validation_end(self, trainer, _):
        self.steps.append(trainer.global_step)


SCHEDULES = [
    {},
    {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 0.5},
    {"limit_train_batches": 0.6, "val_check_interval": 2},
]


def scheduled(as_swarm, size, schedules):
    results = []
    for options in schedules:
        L.seed_everything(3, verbose=False)
        model, data = built(Scheduled), DataLoader(numbered(53), 4, shuffle=True)
        options = options | {"callbacks": [validations := Validations()]}
        if as_swarm:
            swarm = SwarmModule(model, size, team_size=size, batches="split")
            (fit := trainer(**options)).fit(swarm, data, val_loader())
            model = swarm.particle(swarm.local_particles[0])
        else:
            fit = basics.trainer(strategy=DDPStrategy(timeout=timedelta(seconds=60)), devices=size, **options)
            fit.fit(model, data, val_loader())
        results.append((model.state_dict(), fit.global_step, fit.num_training_batches, validations.steps))
    return results


def both_strategies(*arguments):
    return scheduled(False, *arguments), scheduled(True, *arguments)


@pytest.mark.parametrize(
    ("size", "schedules"),
    [(2, SCHEDULES[1:2]), *(pytest.param(size, SCHEDULES, marks=pytest.mark.long) for size in (2, 3))],
)
def test_one_team_ends_where_ddp_ends_on_as_many_ranks_and_on_one(size, schedules):
    (ddp, swarm), *_ = succeeding(size, both_strategies, size, schedules)
    assert_same(swarm, ddp, exact=False)
    assert_same(scheduled(True, size, schedules), ddp, exact=False)


class Boxed:
    """A batch of the user's own class, such as a graph."""

    def __init__(self, rows):
        self.parts = default_collate(rows)

    def __getitem__(self, place):
        return self.parts[place]


class Records(Net):
    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def training_step(self, batch, batch_idx):
        SEEN.append((self.current_epoch, batch_idx, batch[2].tolist()))
        return self.loss(batch)


def rows_by_epoch(data, count=2, **options):
    """The rows of each epoch on this rank, and the number of steps."""
    SEEN.clear()
    swarm, fit = SwarmModule(built(Records), count, rule=None, batches="split", execution="loop"), trainer(**options)
    if isinstance(data, L.LightningDataModule):
        fit.fit(swarm, data)
    else:
        fit.fit(swarm, data, val_loader())
    return [[row for at, _, rows in SEEN if at == epoch for row in rows] for epoch in range(2)], fit.global_step


class Stream(IterableDataset):
    """Each worker takes its part of the rows."""

    def __init__(self, rows, by_rank=False):
        self.rows, self.by_rank, self.data = rows, by_rank, numbered(64)

    def __iter__(self):
        rows, worker = self.rows, get_worker_info()
        if self.by_rank and dist.is_initialized():
            rows = rows[dist.get_rank() :: dist.get_world_size()]
        return (self.data[row] for row in (rows[worker.id :: worker.num_workers] if worker else rows))


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows) // (dist.get_world_size() if self.by_rank else 1)


class Refills(IterableDataset):
    def __iter__(self):
        batch = [each[:4].clone() for each in numbered(4).tensors]
        for first in range(0, 24, 4):
            batch[2].copy_(torch.arange(first, first + 4))
            yield batch


LOADERS = {
    "shuffled": lambda: DataLoader(numbered(24), 4, shuffle=True),
    "in order": lambda: DataLoader(list(numbered(24)), 4),
    "sampler": lambda: DataLoader(numbered(24), 4, sampler=WeightedRandomSampler([1] * 24, 24, replacement=False)),
    "batch sampler": lambda: DataLoader(numbered(24), batch_sampler=torch.arange(24).view(6, 4).tolist()),
    "distributed sampler": lambda: DataLoader(data := numbered(24), 4, sampler=DistributedSampler(data, 2, 1)),
    "stream": lambda: DataLoader(Stream(range(24)), 4),
    "sized stream": lambda: DataLoader(SizedStream(range(24)), 4),
    "refilled tensors": lambda: DataLoader(Refills(), None),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_an_epoch_has_each_row_once(kind):
    epochs, steps = rows_by_epoch(LOADERS[kind](), count=3)
    assert [sorted(rows) for rows in epochs] == [list(range(24))] * 2 and steps == 4
    assert set(epochs[0][:4]) != set(epochs[1][:4]), "a particle must not keep its share"


@pytest.mark.parametrize(
    ("data", "repeated", "line"),
    [
        (DataLoader(numbered(22), 4), [0, 1], "repeats 2 of its rows"),
        (DataLoader(numbered(16), batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]]), [0, 1, 2, 3], "2 of its batches"),
        (DataLoader(Stream(range(20)), 4), [12, 13, 14, 15], "has 2 batches left"),
    ],
)
def test_what_fills_the_last_step_is_announced(data, repeated, line, lines):
    (rows, _), _ = rows_by_epoch(data, count=3)
    assert sorted(row for row, count in Counter(rows).items() if count > 1) == repeated
    assert set(rows) == set(range(max(rows) + 1)) and sum(line in each for each in lines) == 1


def test_data_that_leaves_a_particle_no_batch_is_refused():
    with pytest.raises(ValueError, match="each of 3 particles less than a batch"):
        rows_by_epoch(DataLoader(numbered(9), 4, drop_last=True), count=3)


class ShardsInSetup(L.LightningDataModule):
    """Rank 1 has a fifth of the data."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def setup(self, stage):
        self.stream = self.kind([range(40), range(40, 48)][self.trainer.global_rank])

    def train_dataloader(self):
        return DataLoader(self.stream, 4)

    val_dataloader = train_dataloader


def streams_on_ranks():
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    streams = {
        "whole": DataLoader(Stream(range(48)), 4),
        "by rank and worker": DataLoader(Stream(range(48), by_rank=True), 4, **workers),
        "by rank, with a length": DataLoader(SizedStream(range(48), by_rank=True), 4, collate_fn=Boxed),
        "whole, in objects": DataLoader(Stream(range(48)), 4, collate_fn=Boxed),
        "uneven": ShardsInSetup(Stream),
        "uneven, with a length": ShardsInSetup(SizedStream),
        "one ends early": DataLoader(Stream(range(48 - 20 * int(os.environ["LOCAL_RANK"]))), 4),
    }
    return {name: rows_by_epoch(data, count=3) for name, data in streams.items()}


def test_ranks_lose_and_repeat_nothing_of_a_stream_however_it_shards_itself():
    first, second = succeeding(2, streams_on_ranks)
    for name, (epochs, steps) in first.items():
        joined = [sorted(own + other) for own, other in zip(epochs, second[name][0], strict=True)]
        assert joined == [list(range(48))] * 2 and steps == 8, name


def diverging():
    rows = [*range(4), *range(4 + int(os.environ["LOCAL_RANK"]), 40, 2)]
    rows_by_epoch(DataLoader(Stream(rows), 4))


@pytest.mark.long
def test_streams_that_only_begin_alike_are_refused():
    assert ["began with the same batch" in str(each) for each in on_ranks(2, diverging)] == [True, True]


class Resumable:
    """A loader with a state, which cannot be replayed."""

    def __init__(self, by_rank):
        self.data, self.by_rank, self.read = numbered(64), by_rank, 0

    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if self.by_rank and dist.is_initialized() else (0, 1)
        while self.read < 16 // ranks:
            self.read += 1
            first = 4 * ((self.read - 1) * ranks + rank)
            yield self.data[first : first + 4]
        self.read = 0

    def state_dict(self):
        return {"read": self.read, "rank": os.getenv("LOCAL_RANK") if self.by_rank else None}

    def load_state_dict(self, state):
        assert state["rank"] == self.state_dict()["rank"]
        self.read = state["read"]


RESUMED = {
    "indexed": lambda: DataLoader(numbered(50), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(range(50)), 4),
    "stateful": lambda: Resumable(False),
    "stateful shards": lambda: Resumable(True),
}


def resumed(kinds, resume=False, save=False, stop=False):
    results = {}
    for kind in kinds:
        search = {"lr": LogUniform(1e-3, 1e-1)}
        arguments = {"search": search, "rule": PSO(), "every_n_steps": 2, "execution": "loop", "seed": 0}
        swarm = SwarmModule(built(Net), 4, batches="split", **arguments)
        saver = L.pytorch.callbacks.ModelCheckpoint(".", f"{kind}-{{step}}", every_n_train_steps=6, save_top_k=-1)
        fit = trainer(max_steps=6 if stop else 10, callbacks=[saver] if save else [], enable_checkpointing=save)
        fit.fit(swarm, RESUMED[kind](), val_loader(), ckpt_path=f"{kind}-step=6.ckpt" if resume else None)
        if stop:
            fit.save_checkpoint(f"{kind}-step=6.ckpt")
        results[kind] = particles(swarm)[swarm.local_particles[0]]
    return results


@pytest.mark.long
def test_a_resume_on_another_number_of_ranks_is_exact():
    kinds = ["indexed", "stream", "stateful"]
    expected = resumed(kinds, save=True)
    assert_same(succeeding(2, resumed, kinds, True)[0], expected)


def resumed_shards():
    resumed(["stateful shards"], stop=True)
    return resumed(["stateful shards"]), resumed(["stateful shards"], resume=True)


@pytest.mark.long
def test_each_rank_resumes_its_own_stream_and_other_ranks_are_warned_of():
    for expected, found in succeeding(2, resumed_shards):
        assert_same(found, expected)
    with pytest.warns(UserWarning, match="may repeat or miss"):
        resumed(["stateful shards"], resume=True)


@pytest.mark.parametrize("rows", [21, 7])
def test_a_short_last_batch_loops_for_that_step_alone(rows):
    results = []
    for execution in ("vectorized", "loop"):
        swarm = SwarmModule(built(Net), 4, team_size=2, rule=None, batches="split", execution=execution, seed=0)
        trainer(accumulate_grad_batches=2).fit(swarm, DataLoader(Stream(range(rows)), 2), val_loader())
        results.append(particles(swarm))
        assert swarm.vectorized == (execution == "vectorized")
    assert_same(*results, exact=False)


def test_auto_pools_split_batches_and_halving_knows_the_length_of_the_data(lines):
    swarm = SwarmModule(built(Net), 4, batches="split", search={"lr": LogUniform(1e-3, 1e-1)})
    with warnings.catch_warnings(action="ignore"):
        (fit := trainer(accumulate_grad_batches=2)).fit(swarm, DataLoader(numbered(64), 4), val_loader())
    fit.save_checkpoint("last.ckpt")
    assert any(f"is {Halving()}" in line for line in lines)
    assert torch.load("last.ckpt")["swarm"]["population"]["pace"]["epoch"] == 64 / 4 / 2
