"""Small data, a small model, and comparisons that most tests share."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


def tensors(size, seed):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] + 0.3 * x[:, 3:] ** 2).argmax(1)


def loader(size=40, seed=0, batch_size=8, **options):
    return DataLoader(TensorDataset(*tensors(size, seed)), batch_size, **options)


def val_loader():
    return loader(20, seed=1)


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self):
        self.x, self.y = tensors(40, 0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        import random

        import numpy as np

        return self.x[index] + 0.1 * (torch.randn(6) + random.random() + float(np.random.rand())), self.y[index]


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    length = {} if "max_steps" in options else {"max_epochs": 2}
    return L.Trainer(**{**quiet, "enable_model_summary": False, "num_sanity_val_steps": 0, **length, **options})


def built(kind, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


class Net(L.LightningModule):
    def __init__(self, width=7):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, width), nn.Tanh())
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)


class Noisy(Net):
    """BatchNorm, dropout and a step schedule. Adam would turn the rounding in a bias before BatchNorm into steps."""

    def __init__(self, width=7):
        super().__init__(width)
        self.body = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Bowl(L.LightningModule):
    """No data and no optimizer."""

    def __init__(self, size=2):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(size))


def distance(module, batch):
    return (module.x - 1.5).square().sum()


def val_loss(module):
    x, y = tensors(20, 1)
    with torch.no_grad():
        return float(F.cross_entropy(module(x), y))


def particles(swarm):
    return {index: swarm.particle(index).state_dict() for index in swarm.local_particles}


def assert_same(a, b, exact=True, tolerance=2e-4):
    """Compare nested plain data."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            try:
                assert_same(a[key], b[key], exact, tolerance)
            except AssertionError as error:
                error.add_note(f"under {key!r}")
                raise
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y, exact, tolerance)
    elif isinstance(a, torch.Tensor | float):
        slack = 0 if exact else tolerance
        torch.testing.assert_close(a, b, rtol=slack, atol=slack, equal_nan=True)
    else:
        assert a == b
