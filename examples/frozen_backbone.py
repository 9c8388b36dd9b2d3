"""Train 16 heads over one frozen pretrained backbone, and search their learning rate in the same fit.

The backbone is Meta's DINOv2-small (88 MB, downloaded on first use; it needs `pip install transformers`). It is frozen,
so the swarm stores it once, and with `batches="shared"` it runs once a batch for all the heads. The data are the
handwritten digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them.

    python examples/frozen_backbone.py [--quick]
"""

from __future__ import annotations

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel

from lightning_particles import LogUniform, SwarmModule

BACKBONE = "facebook/dinov2-small"
# Four patches a side. The backbone was trained on larger images, but these are cheap enough for a CPU.
IMAGE_SIZE = 56
BATCH_SIZE = 32


class DigitClassifier(L.LightningModule):
    """An ordinary transfer-learning module: nothing in it knows of the swarm."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(BACKBONE).requires_grad_(False)
        self.head = nn.Linear(2 * self.backbone.config.hidden_size, 10)

    def forward(self, digits: Tensor) -> Tensor:
        images = F.interpolate(digits, size=IMAGE_SIZE, mode="bilinear").expand(-1, 3, -1, -1)
        tokens = self.backbone(pixel_values=images).last_hidden_state
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        digits, labels = batch
        loss = F.cross_entropy(self(digits), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        digits, labels = batch
        self.log("val_loss", F.cross_entropy(self(digits), labels))

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        digits, labels = batch
        self.log("test_accuracy", (self(digits).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.head.parameters(), lr=3e-3)


def digit_loaders(quick: bool) -> list[DataLoader]:
    """Training, validation and test loaders over separate parts of the digits."""
    images, labels = load_digits(return_X_y=True)
    digits = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 4 - 2
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    parts = order[:448].tensor_split([384, 416]) if quick else order.tensor_split([1216, 1408])
    return [
        DataLoader(TensorDataset(digits[part], torch.tensor(labels)[part]), BATCH_SIZE, shuffle=part is parts[0])
        for part in parts
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a dozen batches, only to see that it learns")
    quick = parser.parse_args().quick

    L.seed_everything(0)
    train, validation, test = digit_loaders(quick)
    swarm = SwarmModule(
        DigitClassifier(),
        particles=16,
        batches="shared",
        search={"lr": LogUniform(3e-4, 1e-2)},
        every_n_steps=len(train),
    )
    trainer = L.Trainer(
        max_epochs=1 if quick else 3, devices=1, num_sanity_val_steps=0, logger=False, enable_checkpointing=False
    )
    trainer.fit(swarm, train, validation)
    accuracy = trainer.test(swarm, test, verbose=False)[0]["test_accuracy"]

    print(f"Path: {'vectorized' if swarm.vectorized else 'loop'}")
    print(f"Best validation loss: {swarm.best_fitness:.3f}, at learning rate {swarm.best_hyperparameters['lr']:.2g}")
    print(f"Test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
