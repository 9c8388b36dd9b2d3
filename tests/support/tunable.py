"""Models as people write them for a tuning study."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.basics import Net


class Usual(Net):
    """Reads each hyperparameter once, where it is needed."""

    def __init__(
        self, hidden=8, dropout=0.1, activation="Tanh", learning_rate=0.02, decay=0.01, betas=(0.9, 0.999), depth=1
    ):
        super(Net, self).__init__()
        self.save_hyperparameters()
        sizes = [6, *[hidden] * depth]
        self.body = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(size, hidden), getattr(nn, activation)(), nn.Dropout(dropout))
                for size in sizes[:-1]
            )
        )
        self.head = nn.Linear(hidden, 3)

    def configure_optimizers(self):
        own = self.hparams
        return torch.optim.AdamW(self.parameters(), own.learning_rate, own.betas, weight_decay=own.decay)


class Weighted(Net):
    """Has its settings in containers."""

    def __init__(self, weights=None, betas=(0.9, 0.999), body_lr=0.01, head_lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.weights = weights or {"fit": 1.0, "size": 0.1}

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return self.weights["fit"] * F.cross_entropy(logits, batch[1]) + self.weights["size"] * logits.square().mean()

    def configure_optimizers(self):
        own = self.hparams
        groups = [{"params": self.body.parameters(), "lr": own.body_lr}, {"params": self.head.parameters()}]
        optimizer = torch.optim.Adam(groups, own.head_lr, own.betas)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def row_of(swarm, index):
    """A particle's searched values, where they never moved."""
    row = next(row for row in reversed(swarm.results) if row["particle"] == index)
    return {name: row[name] for name in swarm.best_hyperparameters}


class Starts(L.Callback):
    def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
        if not trainer.global_step:
            self.weights = {index: swarm.particle(index).state_dict() for index in swarm.local_particles}
