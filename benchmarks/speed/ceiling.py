"""The ceiling: a population of MLPs batched by hand, inside a Trainer."""

from __future__ import annotations

from collections.abc import Sequence

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.timing import Clock, Timing, batches_for, make_trainer
from benchmarks.speed.workloads import Batch, Workload, adamw


class HandBatched(L.LightningModule):
    """Weights are `[models, in, out]`, the layout in which `baddbmm` and its gradients need no copies."""

    def __init__(self, nets: Sequence[nn.Module]) -> None:
        super().__init__()
        linears = ([layer for layer in net.children() if isinstance(layer, nn.Linear)] for net in nets)
        layers = list(zip(*linears, strict=True))
        self.count = len(nets)
        self.weights = nn.ParameterList(torch.stack([each.weight.detach().T for each in same]) for same in layers)
        self.biases = nn.ParameterList(torch.stack([each.bias.detach()[None] for each in same]) for same in layers)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, y = batch
        x = x.expand(self.count, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu() if depth else x, weight)
        loss = F.cross_entropy(x.flatten(0, 1), y.repeat(self.count))
        self.log("train_loss", loss)
        # The sum over the models gives each the gradient of its own mean loss.
        return loss * self.count

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.parameters(), fused=True)

    def flat_weights(self) -> Tensor:
        pairs = zip(self.weights, self.biases, strict=True)
        return torch.cat([each.detach().flatten(1) for weight, bias in pairs for each in (weight.mT, bias)], 1).cpu()


def hand_batched(workload: Workload, steps: int, device: str) -> Timing:
    loader = workload.ready_batches(batches_for(steps))
    clock = Clock(device, steps)
    module = HandBatched([workload.start(index) for index in range(workload.particles)])
    make_trainer(device, [clock]).fit(module, loader)
    return clock.timing(module.flat_weights())
