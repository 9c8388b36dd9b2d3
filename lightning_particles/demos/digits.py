"""The handwritten digits that scikit-learn ships.

They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI
Machine Learning Repository: 1,797 images of 8x8 pixels.
"""

from importlib.util import find_spec

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

_HELD_OUT = 360


class DigitsDataModule(LightningDataModule):
    """1,077 training, 360 validation and 360 test images. The split is stratified, and the same for every seed.

    Args:
        batch_size: The size of a training batch. The other parts come as one batch each.
    """

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        if find_spec("sklearn") is None:
            raise ModuleNotFoundError(
                "The digits come with scikit-learn; install the extra: pip install 'lightning-particles[demo]'."
            )
        self.batch_size = batch_size
        self.parts: dict[str, TensorDataset] = {}

    def setup(self, stage: str) -> None:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        pixels, labels = load_digits(return_X_y=True)
        rest, test = train_test_split(range(len(labels)), test_size=_HELD_OUT, stratify=labels, random_state=0)
        train, val = train_test_split(rest, test_size=_HELD_OUT, stratify=labels[rest], random_state=0)
        inputs, targets = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels, dtype=torch.long)
        for name, rows in (("train", train), ("val", val), ("test", test)):
            self.parts[name] = TensorDataset(inputs[rows], targets[rows])

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        # BatchNorm cannot train on a last batch of one image.
        return DataLoader(self.parts["train"], self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.parts["val"], _HELD_OUT)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.parts["test"], _HELD_OUT)

    def predict_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return self.test_dataloader()
