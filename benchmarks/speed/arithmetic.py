"""The arithmetic in a step, and the rate at which the machine multiplies matrices."""

from __future__ import annotations

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.networks import for_vmap
from benchmarks.speed.timing import Timing, now
from benchmarks.speed.workloads import Workload
from lightning_particles.runtime.pytorch import onednn_linear

_SIDE = {"cpu": 768, "cuda": 8192}


def step_operations(workload: Workload) -> int:
    """The floating-point operations in the matrix products and convolutions of one step of the population."""
    # The counter does not see into fused kernels.
    net, (x, y) = for_vmap(workload.start(0)), workload.dataset(workload.batch_size).tensors
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.module.criterion(net(x), y).backward()
    return counter.get_total_flops() * workload.particles


def at_matrix_rate(operations: int, device: str) -> Timing:
    """How long they would take at the rate of the fastest of a few large float32 products, by either library."""
    side = _SIDE[device]
    a, b, result = torch.randn(3, side, side, device=device)
    products = [partial(torch.mm, a, b, out=result)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(partial(onednn_linear, a, b))
    times = []
    for product in products * 5:
        start = now(device)
        product()
        times.append(now(device) - start)
    return Timing(min(times) * operations / (2 * side**3), 0.0)
