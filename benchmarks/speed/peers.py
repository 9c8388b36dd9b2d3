"""The ways to train a population without this package."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.agreement import flat_weights
from benchmarks.speed.timing import Clock, Timing, batches_for, make_trainer
from benchmarks.speed.workloads import Classifier, Workload, adamw

# Separate fits cost the same each, so this many are timed and the time is scaled to the population.
TIMED_FITS = 4


def bare_loop(workload: Workload, steps: int, device: str, **optimizer_options: Any) -> Timing:
    def clones() -> list[nn.Module]:
        return [workload.start(index).to(device) for index in range(workload.particles)]

    return _loop(clones, workload, steps, device, **optimizer_options)


def nytorch_pool(workload: Workload, steps: int, device: str) -> Timing:
    from nytorch import NytoModule

    class Member(NytoModule):
        def __init__(self, net: nn.Module) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: Tensor) -> Tensor:
            return self.net(x)

    def pool() -> list[nn.Module]:
        first, *others = (Member(workload.start(index).to(device)) for index in range(workload.particles))
        return [first, *map(first.clone_from, others)]

    return _loop(pool, workload, steps, device)


def separate_fits(workload: Workload, steps: int, device: str) -> Timing:
    loader, models, timings = workload.ready_batches(batches_for(steps)), [], []
    for index in range(min(TIMED_FITS, workload.particles)):
        clock = Clock(device, steps)
        models.append(Classifier(workload.start(index)))
        make_trainer(device, [clock]).fit(models[-1], loader)
        timings.append(clock.timing())
    scale = workload.particles / len(models)
    step, warm_up = sum(each.step for each in timings), sum(each.warm_up for each in timings)
    return Timing(scale * step, scale * warm_up, flat_weights(models))


def _loop(
    build: Callable[[], list[nn.Module]], workload: Workload, steps: int, device: str, **optimizer_options: Any
) -> Timing:
    loader = workload.ready_batches(batches_for(steps))
    clock = Clock(device, steps)
    models = build()
    optimizers: list[torch.optim.Optimizer] = [adamw(model.parameters(), **optimizer_options) for model in models]
    for step, (x, y) in enumerate(loader):
        clock.tick(step)
        x, y = x.to(device), y.to(device)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return clock.timing(flat_weights(models))
