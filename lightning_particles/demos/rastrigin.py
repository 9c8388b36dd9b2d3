"""A test function with many local minima, which needs no data."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn


class Rastrigin(LightningModule):
    """Rastrigin's function of the parameter `x`. Within +-5.12 it has a local minimum near every integer point.

    The global minimum, 0, is moved off the centre, so that an optimizer gains nothing by averaging.

    Args:
        dimensions: The length of `x`.
    """

    optimum: Tensor

    def __init__(self, dimensions: int = 5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.x = nn.Parameter(torch.full((dimensions,), 4.0))
        self.register_buffer("optimum", torch.linspace(-2.0, 2.0, dimensions))

    def forward(self) -> Tensor:
        offset = self.x - self.optimum
        return (offset**2 + 10 * (1 - torch.cos(2 * torch.pi * offset))).sum()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self()
