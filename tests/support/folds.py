"""Data whose rows know their numbers, and a model that remembers which of them reached it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.basics import Net, tensors

ROWS = 36


def numbered(size=ROWS):
    return TensorDataset(*tensors(size, 0), torch.arange(size))


def rows_loader(dataset=None, batch_size=8, **options):
    return DataLoader(numbered() if dataset is None else dataset, batch_size, **options)


def thirds(size=ROWS):
    return [([row for row in range(size) if row % 3 != fold], list(range(fold, size, 3))) for fold in range(3)]


class Marking(Net):
    """Every row that it runs on, also in validation, marks a buffer. Every row that it trains on marks a weight."""

    def __init__(self, width=7, lr=0.02, dropout=0.0, size=ROWS):
        super().__init__(width)
        self.save_hyperparameters()
        self.body.append(nn.Dropout(dropout))
        self.trained_on = nn.Parameter(torch.zeros(size))
        self.register_buffer("seen", torch.zeros(size))

    def loss(self, batch):
        hits = (batch[2][:, None] == torch.arange(len(self.seen))).sum(0)
        self.seen.add_(hits)
        mark = (self.trained_on * hits).sum()
        return super().loss(batch) + 1e-3 * (mark - mark.detach())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def marked(module):
    """The rows in the buffer, and those in the weight."""
    return [set(each.nonzero().flatten().tolist()) for each in (module.seen, module.trained_on)]


def held_out_loss(module, rows, dataset=None):
    x, y, _ = (numbered() if dataset is None else dataset)[rows]
    with torch.no_grad():
        return float(nn.functional.cross_entropy(module(x), y))
