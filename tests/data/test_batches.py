"""Which examples each particle sees."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, particles, tensors, trainer, val_loader


class Remembers(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch[2].tolist())


def numbered():
    return TensorDataset(*tensors(12, 0), torch.arange(12))


class Stream(IterableDataset):
    def __iter__(self):
        return (numbered()[index] for index in range(10))


def orders(data, **options):
    swarm = SwarmModule(built(Remembers), 3, **{"seed": 0} | options)
    trainer().fit(swarm, data, val_loader())
    return [swarm.particle(index).seen for index in range(3)]


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(Subset(numbered(), range(2, 12)), 4, shuffle=True),
        DataLoader(list(numbered())[2:], 4, shuffle=True, generator=torch.Generator()),
        DataLoader(numbered(), 4, sampler=SubsetRandomSampler(range(2, 12)), num_workers=1, persistent_workers=True),
    ],
    ids=["in memory", "list", "sampler"],
)
def test_each_particle_has_its_own_shuffle_of_every_example(data):
    epochs = [seen[start : start + 3] for seen in orders(data) for start in (0, 3)]
    assert len({str(epoch) for epoch in epochs}) == 6
    for epoch in epochs:
        assert list(map(len, epoch)) == [4, 4, 2]
        assert sorted(index for batch in epoch for index in batch) == list(range(2, 12))


def test_shared_batches_are_shuffled_by_the_seed():
    data = DataLoader(numbered(), 5, shuffle=True, drop_last=True)
    first, second, _ = orders(data, batches="shared")
    assert first == second == orders(data, batches="shared")[0] != orders(data, batches="shared", seed=1)[0]
    assert len(first) == 4 and first[:2] != first[2:]


@pytest.mark.parametrize(
    ("data", "said"), [(DataLoader(Subset(numbered(), range(10)), 5), 0), (DataLoader(Stream(), 5), 1)]
)
def test_a_loader_that_does_not_shuffle_keeps_its_order(data, said, lines):
    assert orders(data) == [[[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]] * 2] * 3
    assert sum("All particles share the batches" in line for line in lines) == said


def test_own_batches_of_different_lengths_are_looped_over(lines):
    class Pools(Net):
        def forward(self, x):
            return super().forward(x.mean(1) if x.dim() == 3 else x)

    def pad(examples):
        rows = torch.nn.utils.rnn.pad_sequence([x for x, _ in examples], batch_first=True)
        return rows, torch.stack([y for _, y in examples])

    examples = [(x.repeat(index + 1, 1), y) for index, (x, y) in enumerate(zip(*tensors(12, 0), strict=True))]
    swarms = [SwarmModule(built(Pools), 3, seed=0, execution=execution) for execution in ("auto", "loop")]
    for swarm in swarms:
        trainer().fit(swarm, DataLoader(examples, 3, shuffle=True, collate_fn=pad))
    assert_same(*map(particles, swarms))
    assert sum("tensors of different shapes" in line for line in lines) == 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randn_like(x),
        lambda x: torch.rand(x.shape) + torch.randint(2, (6,)),
        lambda x: x[torch.randperm(len(x))],
        lambda x: torch.multinomial(x.softmax(1), 1),
        lambda x: torch.nn.functional.gumbel_softmax(x),
    ],
)
def test_random_steps_draw_the_same_on_both_paths(draw):
    class Draws(Net):
        def training_step(self, batch, batch_idx):
            return self.loss((batch[0] + draw(batch[0]), batch[1]))

    swarms = [
        SwarmModule(built(Draws), 3, seed=0, init="copy", execution=execution) for execution in ("vectorized", "loop")
    ]
    for swarm in swarms:
        trainer().fit(swarm, DataLoader(numbered(), 4, shuffle=True), val_loader())
    assert_same(*map(particles, swarms), exact=False)


@dataclass
class Record:
    x: torch.Tensor
    rest: UserDict


def test_own_batches_that_are_dataclasses_or_other_mappings_stack():
    class Reads(Net):
        def training_step(self, batch, batch_idx):
            return self.loss((batch.x, batch.rest.pop("y")))

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return Record(x, UserDict(y=y, note="text"))

    def fitted(execution):
        swarm = SwarmModule(built(Reads), 3, execution=execution, seed=0)
        trainer().fit(swarm, loader(shuffle=True, collate_fn=collate), val_loader())
        return [dict(each) for each in particles(swarm).values()]

    assert_same(fitted("vectorized"), fitted("loop"), exact=False)
