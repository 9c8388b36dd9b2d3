"""The ways to train a population without this package. All use fused AdamW, and give each model its own batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.func import functional_call, stack_module_state
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.agreement import flat_weights
from benchmarks.speed.networks import for_vmap
from benchmarks.speed.timing import Clock, Timing, batches_for, make_trainer
from benchmarks.speed.workloads import CLASSES, Batch, ClassifierWithF1, Workload, adamw
from lightning_particles.data.indexed import IndexedBatches


def own_batches(workload: Workload, steps: int, device: str) -> Iterator[Batch]:
    """The examples that a swarm with seed 0 gives its particles, gathered in one call from data on the device."""
    count = batches_for(steps)
    data = [each.to(device) for each in workload.dataset(count * workload.batch_size).tensors]
    places = DataLoader(TensorDataset(torch.arange(len(data[0]))), workload.batch_size, shuffle=True)
    tables = [each.stacked[0].to(device) for each in IndexedBatches(places, 0).epoch(0, 0, range(workload.particles))]
    return (tuple(each.index_select(0, table.flatten()).unflatten(0, table.shape) for each in data) for table in tables)


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(True)


@_unchecked_distributions()
def fused_loop(
    workload: Workload, steps: int, device: str, adopt: Callable[[list[nn.Module]], list[nn.Module]] = list
) -> Timing:
    """The baseline: the fastest loop over clones."""
    batches = own_batches(workload, steps, device)
    clock = Clock(device, steps)
    nets = adopt([workload.start(index).to(device) for index in range(workload.particles)])
    modules = [workload.module(net).to(device) for net in nets]
    optimizers = [adamw(net.parameters()) for net in nets]
    for step, (xs, ys) in enumerate(batches):
        clock.tick(step)
        for net, module, optimizer, x, y in zip(nets, modules, optimizers, xs, ys, strict=True):
            optimizer.zero_grad()
            output = net(x)
            module.criterion(output, y).backward()
            module.measure(output, y)
            optimizer.step()
    return clock.timing(flat_weights(nets))


def nytorch_pool(workload: Workload, steps: int, device: str) -> Timing:
    from nytorch import NytoModule

    class Member(NytoModule):
        def __init__(self, net: nn.Module) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: Tensor) -> Tensor:
            return self.net(x)

    def pool(nets: list[nn.Module]) -> list[nn.Module]:
        first, *others = map(Member, nets)
        return [first, *map(first.clone_from, others)]

    return fused_loop(workload, steps, device, pool)


def plain_fit(workload: Workload, steps: int, device: str) -> Timing:
    """The unit of cost: one model in a Trainer, on ready-made batches."""
    batches: Any = [(x[0].clone(), y[0].clone()) for x, y in own_batches(workload, steps, "cpu")]
    clock = Clock(device, steps)
    module = workload.module(workload.start(0))
    make_trainer(device, [clock]).fit(module, DataLoader(batches, batch_size=None))
    return clock.timing(flat_weights([module]))


class Stacked:
    """`stack_module_state` and `vmap`, with no Trainer. A compiled one compiles in its first run only.

    What `vmap` refuses is written by hand: recurrent cells, a draw, and the counts behind a macro F1.
    """

    def __init__(self, workload: Workload, compiled: bool) -> None:
        self._workload = workload
        template, criterion = for_vmap(workload.start(0)).to("meta"), workload.module.criterion

        def loss(weights: dict[str, Tensor], buffers: dict[str, Tensor], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            output = functional_call(template, (weights, buffers), (x,))
            return criterion(output, y), output.detach()

        self._losses = torch.vmap(loss, randomness="different")
        if compiled:
            torch.compiler.reset()  # the workloads share this code, and so its limit on recompiling
            self._losses = torch.compile(self._losses, dynamic=False, fullgraph=True)

    @_unchecked_distributions()
    def __call__(self, steps: int, device: str) -> Timing:
        workload, size = self._workload, self._workload.particles
        batches = own_batches(workload, steps, device)
        clock = Clock(device, steps)
        weights, buffers = stack_module_state([workload.start(index).to(device) for index in range(size)])
        optimizer = adamw(weights.values())
        confusion = torch.zeros(size, CLASSES * CLASSES, dtype=torch.long, device=device)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no batching rule, and would run model by model
            for step, (x, y) in enumerate(batches):
                clock.tick(step)
                optimizer.zero_grad()
                losses, outputs = self._losses(weights, buffers, x, y)
                losses.sum().backward()
                if workload.module is ClassifierWithF1:
                    confusion.scatter_add_(1, y * CLASSES + outputs.argmax(-1), torch.ones_like(y))
                optimizer.step()
        return clock.timing(torch.cat([each.detach().flatten(1) for each in weights.values()], 1).cpu())
