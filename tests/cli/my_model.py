"""A user's own module. It must not import lightning_particles: one test loads it where that is impossible."""

import enum
import os
import pickle
import time
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(L.LightningModule):
    """Fits y = 2x. `offset` is added to the validation loss, so a test knows how its trials rank."""

    def __init__(self, offset: float = 0.0, lr: float = 0.1, width: int = 4, trouble: str = "none"):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        loss = (self(batch[0]) - batch[1]).square().mean()
        self.log("val_loss", loss + self.hparams.offset)
        self.log("score", -loss - self.hparams.offset)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", (self(batch[0]) - batch[1]).square().mean())

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def on_train_start(self):
        if self.hparams.trouble == "raise":
            raise RuntimeError("this model is broken")
        if self.hparams.trouble == "hang" and os.environ.get("HANG_FILE"):
            Path(os.environ["HANG_FILE"]).write_text(str(os.getpid()))
            time.sleep(200)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(TensorDataset(X, 2 * X), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(X, 2 * X), batch_size=16)

    test_dataloader = predict_dataloader = val_dataloader


class Side(enum.Enum):
    LEFT, RIGHT = -1, 1


class Bent(Line):
    def __init__(self, layer: type[torch.nn.Module] = torch.nn.Tanh, side: Side = Side.LEFT, width: int = 4, lr=0.1):
        super().__init__(width=width, lr=lr)
        self.net[1] = layer()

    def forward(self, x):
        return self.net(x * self.hparams.side.value)


class Epochs(L.Callback):
    """Leaves a file for each epoch that each rank starts."""

    def on_train_epoch_start(self, trainer, pl_module):
        Path(trainer.default_root_dir, f"rank{trainer.global_rank}-epoch{trainer.current_epoch}").touch()


class Gate(L.Callback):
    """Tells which worker's trial has started, and holds it until the file `go` exists."""

    def on_train_start(self, trainer, pl_module):
        Path(f"started-{os.environ['WORKER']}").touch()
        while not Path("go").exists():
            time.sleep(0.05)


class Labelled(Line):
    """Writes down its arguments, with their types."""

    def __init__(
        self,
        text: str = "",
        optional: str | None = None,
        either: float | bool | str = 0,
        anything: Any = None,
        untyped=None,
        choice: Literal["1", 1] = 1,
        items: list[int | str] | None = None,
        bag: dict | None = None,
        **more,
    ):
        super().__init__()
        given = {"text": text, "optional": optional, "either": either, "anything": anything, "untyped": untyped}
        given |= {"choice": choice, "items": items, "bag": bag, **more}
        with Path("arguments").open("ab") as file:
            pickle.dump(given, file)


def largest_error(module, batch):
    return (module(batch[0]) - batch[1]).abs().max()


X = torch.linspace(-1, 1, 16)[:, None]


def wide_line(doublings: int = 1, lr: float = 0.1) -> Line:
    return Line(lr=lr, width=2**doublings)
