"""Test functions with many local minima and a lowest value of 0 at the origin, and a module that descends one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn


def rastrigin(x: Tensor) -> Tensor:
    return (x.square() + 10 * (1 - torch.cos(2 * math.pi * x))).sum(-1)


def ackley(x: Tensor) -> Tensor:
    # The norm has a gradient at 0, which a square root has not.
    radius = torch.linalg.vector_norm(x, dim=-1) / math.sqrt(x.shape[-1])
    return 20 * (1 - torch.exp(-0.2 * radius)) + (math.e - torch.cos(2 * math.pi * x).mean(-1).exp())


@dataclass(frozen=True)
class Landscape:
    """A function in the box from `-limit` to `limit`, with the rate for gradient descent on it."""

    function: Callable[[Tensor], Tensor]
    dimensions: int
    limit: float
    lr: float = 0.0

    def optimum(self, seed: int) -> Tensor:
        """Off the centre, which would favour any method that contracts."""
        unit = torch.rand(self.dimensions, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        return (unit - 0.5) * self.limit

    def swarm_arguments(self, seed: int) -> dict[str, Any]:
        configs = {"x": {"bounds": (-self.limit, self.limit)}}
        return {"fitness": Point.height, "init": "uniform", "param_config": configs, "seed": seed}


class Point(LightningModule):
    def __init__(self, landscape: Landscape, optimum: Tensor) -> None:
        super().__init__()
        self.function, self.lr, self.optimum = landscape.function, landscape.lr, optimum
        self.x = nn.Parameter(torch.zeros_like(optimum))

    def height(self, batch: object = None) -> Tensor:
        return self.function(self.x - self.optimum)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        return self.height()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)
