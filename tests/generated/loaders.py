"""Training loaders of four batches an epoch, whose order is the same in every fit."""

from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from tests.generated.models import registry
from tests.support.basics import tensors

ROWS, BATCH_SIZE = 24, 6
LOADERS, loader = registry()


@loader
def plain():
    return DataLoader(TensorDataset(*tensors(ROWS, 0)), BATCH_SIZE)


@loader
def short_last_batch():
    return DataLoader(TensorDataset(*tensors(ROWS - 2, 0)), BATCH_SIZE)


@loader
def dicts():
    return DataLoader([{"x": x, "y": y} for x, y in zip(*tensors(ROWS, 0), strict=True)], BATCH_SIZE)


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@loader
def dataclasses():
    return DataLoader(plain().dataset, BATCH_SIZE, collate_fn=lambda rows: Pair(*default_collate(rows)))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*tensors(ROWS, 0), strict=True)


@loader
def stream():
    return DataLoader(Stream(), BATCH_SIZE)


class Batches:
    def __iter__(self):
        return iter(plain())

    def __len__(self):
        return len(plain())


@loader
def no_data_loader():
    return Batches()


class Numbered(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index


def shuffled(dataset=None):
    return DataLoader(dataset or plain().dataset, BATCH_SIZE, shuffle=True)


class InOrder:
    """A batch sampler that gives the rows which were seen in each epoch."""

    def __init__(self, epochs):
        self.epochs, self.epoch = epochs, 0
        self.sampler = self  # Lightning tells a batch sampler's sampler the epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return ROWS // BATCH_SIZE

    def __iter__(self):
        yield from self.epochs[self.epoch]  # a resume makes the iterator before it sets the epoch


def in_order(epochs):
    return DataLoader(plain().dataset, batch_sampler=InOrder(epochs))
