"""Data that changes, shards itself, draws from its own generators, or is too long to hold an order of."""

import os
import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, RandomSampler, Subset, TensorDataset

from lightning_particles import SwarmModule
from lightning_particles.data.generators import Generators
from lightning_particles.data.orders import StockOrders
from tests.support.basics import Net, assert_same, built, loader, particles, tensors, val_loader
from tests.support.ranks import on_ranks, succeeding, trainer


def numbered(size=8, first=0):
    return TensorDataset(*tensors(size, 0), torch.arange(first, first + size))


def renumbered(rows):
    x, y, number = torch.utils.data.default_collate(rows)
    return x, y, number + 100


EDITS = {
    "tensors": lambda data: setattr(data.dataset.dataset, "tensors", numbered(first=20).tensors),
    "indices": lambda data: setattr(data.dataset, "indices", [-1, 6, 5, 4, 3, 2]),
    "fewer": lambda data: data.dataset.indices.pop(),
    "data set": lambda data: setattr(data.dataset, "dataset", list(numbered(first=30))),
    "collate": lambda data: setattr(data, "collate_fn", renumbered),
    "sampler": lambda data: setattr(data.batch_sampler, "sampler", [0, 0, 1]),
    "batch size": lambda data: setattr(data.batch_sampler, "batch_size", 4),
}


@pytest.mark.parametrize(("edit", "workers"), [*((edit, 0) for edit in EDITS), ("collate", 1), ("data set", 1)])
def test_an_edit_of_the_loader_between_epochs_is_served_as_in_a_plain_fit(edit, workers):
    class Edits(L.Callback):
        def on_train_epoch_start(self, trainer, _):
            epochs.append([])

        def on_train_batch_end(self, trainer, _, outputs, batch, batch_idx):
            epochs[-1].append(batch[2].tolist())

        def on_train_epoch_end(self, trainer, _):
            EDITS[edit](trainer.train_dataloader)

    epochs = []
    for module in (built(Net), SwarmModule(built(Net), 2, execution="loop")):
        data = DataLoader(Subset(numbered(), list(range(6))), 3, shuffle=True, num_workers=workers)
        trainer(callbacks=[Edits()]).fit(module, data, val_loader())
    seen = [(list(map(len, epoch)), sorted(each for batch in epoch for each in batch)) for epoch in epochs]
    assert seen[2:] == seen[:2] and seen[0] != seen[1]


class Sharded(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Subset(numbered(32), range(self.trainer.global_rank, 32, self.trainer.world_size)), 8)

    def val_dataloader(self):
        strategy = self.trainer.strategy
        return DataLoader(Subset(numbered(16), range(strategy.global_rank, 16, strategy.world_size)), 8)


def sharded():
    swarm, fit = SwarmModule(built(Net), 2, execution="loop", every_n_steps=3, seed=0), trainer()
    fit.fit(swarm, data := Sharded())
    assert data.trainer is fit
    return particles(swarm), fit.callback_metrics["val_loss"]


def test_a_data_module_that_shards_by_rank_trains_and_validates_on_all_its_data():
    (first, loss), (second, other) = succeeding(2, sharded)
    assert_same((first | second, loss), sharded())
    assert loss == other


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def different(streamed):
    data = loader(seed=int(os.environ["LOCAL_RANK"]), shuffle=True)
    trainer().fit(SwarmModule(built(Net), 2), DataLoader(Stream(data.dataset), 8) if streamed else data, val_loader())


@pytest.mark.parametrize("streamed", [False, True])
def test_ranks_with_different_training_data_stop(streamed):
    assert ["different training data" in str(each) for each in on_ranks(2, different, streamed)] == [True, True]


class Jitter:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.RandomState()

    def __call__(self, x):
        return x + self.rng.rand()


class Drawing(Dataset):
    """None of its generators is seeded."""

    def __init__(self):
        python = random.Random()
        self.rows, self.rng, self.transforms = (
            numbered(),
            np.random.default_rng(),
            [Jitter(), lambda x: x + python.random()],
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y, _ = self.rows[index]
        return self.transforms[1](self.transforms[0](x)) + self.rng.random(), y


def noisy_collate(generator, rows):
    x, y = torch.utils.data.default_collate(rows)
    return x + torch.rand(x.shape, generator=generator), y


def drawing(workers=0, streamed=False, resume=None, **options):
    rows, generator = ConcatDataset([Drawing(), Drawing()]), torch.Generator()
    sampler = None if streamed else RandomSampler(rows, replacement=True, generator=torch.Generator())
    collate = partial(noisy_collate, generator)
    forked = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    data = DataLoader(Stream(rows) if streamed else rows, 4, sampler=sampler, collate_fn=collate, **forked)
    before = rows.datasets[1].rng.bit_generator.state, generator.get_state().tolist()
    swarm, fit = SwarmModule(built(Net), 2, execution="loop", every_n_steps=3, seed=0), trainer(**options)
    fit.fit(swarm, data, ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    assert before == (rows.datasets[1].rng.bit_generator.state, generator.get_state().tolist())
    return particles(swarm)


@pytest.mark.parametrize("streamed", [False, True])
def test_own_generators_give_the_same_on_any_ranks_and_workers_and_after_a_resume(streamed):
    expected = drawing(streamed=streamed)
    first, second = succeeding(2, drawing, int(not streamed), streamed)
    assert_same(first | second, expected)
    drawing(streamed=streamed, max_steps=6)
    assert_same(drawing(streamed=streamed, resume="last.ckpt"), expected)


GLOBAL = np.random.default_rng()


def test_generators_that_were_seeded_alike_stay_alike_and_others_apart():
    image, mask, other = (np.random.default_rng(seed) for seed in (1, 1, 2))
    generators, draws = Generators({"pair": (image, mask)}, other, lambda: GLOBAL), []
    for key in (0, 0, 1):
        with generators.keyed(key):
            draws.append([each.random() for each in (image, mask, other, GLOBAL)])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] == draws[0][1] and len(set(draws[0])) == 3


def test_a_long_order_is_a_well_mixed_permutation_that_depends_on_its_key_alone():
    rows = 70_001
    data = DataLoader(range(rows), 999, shuffle=True)
    together, alone = StockOrders(data, [5, 6, 7]), StockOrders(data, [6])
    table = torch.cat([together.table(step) for step in range(len(data))], 1)
    assert (table.sort().values == torch.arange(rows)).all()
    assert all(torch.equal(alone.table(step)[0], table[1, 999 * step : 999 * (step + 1)]) for step in (70, 3))
    series = torch.cat([table, table[:1].roll(1), torch.arange(rows)[None]]).double()
    assert (series.corrcoef() - torch.eye(5)).abs().max() < 0.02


class ShardsItsTests(L.LightningDataModule):
    def test_dataloader(self):
        return DataLoader(Subset(loader().dataset, range(self.trainer.global_rank, 40, self.trainer.world_size)), 8)


def scores_of_a_test():
    return trainer().test(SwarmModule(built(Net), 2), ShardsItsTests(), verbose=False)


def test_a_test_run_has_all_its_data_on_every_rank():
    assert succeeding(2, scores_of_a_test) == [scores_of_a_test()] * 2
