"""The fitness batches stand for the whole loader."""

from collections import Counter

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_particles import SwarmModule
from lightning_particles.fitness.batches import every_validation_batch
from tests.support.basics import Bowl, trainer


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Validates(Bowl):
    def __init__(self):
        super().__init__()
        self.seen = []

    def validation_step(self, batch, batch_idx, dataloader_idx=None):
        self.seen.append((str(batch), batch_idx, dataloader_idx))


def rows(labels):
    return TensorDataset(torch.arange(len(labels)) + 0.5, labels)


def scored(*data):
    batches = {}
    swarm = SwarmModule(
        Validates(),
        1,
        gradient=False,
        execution="loop",
        fitness_batches=4,
        fitness=lambda module, batch: batches.setdefault(str(batch), batch) and module.x.sum(),
    )
    trainer(max_steps=1).fit(swarm, *data)
    return list(batches.values())


LABELS = {
    "rare at the end": (torch.arange(240) >= 235).long(),
    "rare in the middle": (torch.arange(240) == 101).float(),
    "many sorted classes": torch.arange(240) // 20,
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("validated", [False, True])
def test_every_class_has_its_share(kind, streamed, validated):
    labels = LABELS[kind]
    data = DataLoader(Stream(rows(labels)) if streamed else rows(labels), 8)
    batches = scored(DataLoader(range(9)), data) if validated else scored(data)
    places, found = (torch.cat(column) for column in zip(*batches, strict=True))
    assert len(batches) == 4 and len(places.unique()) == 32 and torch.equal(labels[places.long()], found)
    counts = Counter(found.tolist())
    for label, count in Counter(labels.tolist()).items():
        assert counts[label] >= 1 and abs(counts[label] - count * 32 / 240) <= 1


def test_batches_that_belong_together_stay_whole():
    queries = TensorDataset(torch.arange(240) // 8, torch.randint(30, (240,)))
    assert [len(batch[0].unique()) for batch in scored(DataLoader(queries, 8))] == [1] * 4


def test_combined_loaders_are_covered_to_their_end_and_their_rare_class():
    parts = {"a": DataLoader(rows(LABELS["rare in the middle"]), 8), "b": DataLoader(torch.rand(50), 8)}
    batches = scored(DataLoader(range(9)), CombinedLoader(parts, "max_size_cycle"))
    assert len(batches) == 4 and {0, 101, 239} <= {int(place) for batch in batches for place in batch["a"][0]}


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (lambda: iter(DataLoader(rows(torch.zeros(99)))), "are its first 4"),
        (lambda: DataLoader(Stream(iter(rows(torch.zeros(99))))), "are its first 4"),
        (lambda: DataLoader(Stream(rows(torch.zeros(200)))), "come from its first 128"),
    ],
)
def test_one_line_says_that_only_the_head_of_a_stream_is_scored(data, said, lines):
    scored(data())
    assert sum(said in line for line in lines) == 1


@pytest.mark.parametrize("mode", ["sequential", "min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("limit", [1.0, 3])
def test_every_validation_batch_is_what_lightning_validates(mode, limit):
    def data():
        return CombinedLoader([DataLoader(rows(torch.arange(9)), 2), DataLoader(Stream(range(4)), 2)], mode)

    fit, model = trainer(limit_val_batches=limit), Validates()
    fit.validate(model, data(), verbose=False)
    assert [(str(each.data), each.index, each.loader) for each in every_validation_batch(fit, data())] == model.seen
