"""A small classifier, written as for a plain Trainer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy


class Classifier(LightningModule):
    """A multilayer perceptron with BatchNorm and dropout. The default sizes fit the 8x8 digits.

    Args:
        features: The size of an input.
        classes: The number of classes.
        width: The size of each hidden layer.
        depth: The number of hidden layers.
        dropout: The probability of dropping a hidden unit.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
    """

    def __init__(
        self,
        features: int = 64,
        classes: int = 10,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.2,
        lr: float = 1e-2,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential()
        for _ in range(depth):
            self.body += nn.Sequential(
                nn.Linear(features, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)
            )
            features = width
        self.head = nn.Linear(features, classes)
        self.train_acc = MulticlassAccuracy(classes, average="micro", validate_args=False)
        self.val_acc = self.train_acc.clone()
        self.test_acc = self.train_acc.clone()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "train", self.train_acc)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._step(batch, "val", self.val_acc)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._step(batch, "test", self.test_acc)

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0]).argmax(dim=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def _step(self, batch: Sequence[Tensor], stage: str, accuracy: Metric) -> Tensor:
        inputs, labels = batch
        logits = self(inputs)
        loss = F.cross_entropy(logits, labels)
        accuracy.update(logits, labels)
        self.log(f"{stage}/loss", loss)
        self.log(f"{stage}/acc", accuracy, on_step=False, on_epoch=True, prog_bar=stage == "val")
        return loss
