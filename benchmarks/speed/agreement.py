"""The check that contenders computed the same thing."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from benchmarks.speed.table import Row
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import Workload

# Adam turns rounding in a tiny gradient into a whole step of that weight, so equal runs are not equal to 1e-6.
_TOLERANCE_PERCENT = 3.0


def flat_weights(models: Iterable[nn.Module]) -> Tensor:
    return torch.stack([torch.cat([each.detach().flatten() for each in model.parameters()]) for model in models]).cpu()


def agreement(workload: Workload, timings: Iterable[Timing]) -> Row:
    """Compare final weights with the first contender's. One that trained fewer models is compared on those."""
    first, *others = (each.weights for each in timings if each.weights is not None)
    travel = first - flat_weights(map(workload.start, range(len(first))))
    gaps = [(other - first[: len(other)]).norm() / travel[: len(other)].norm() for other in others]
    measure = "same result: largest gap in final weights, over the distance trained"
    return Row(measure, 100 * float(torch.stack(gaps).max()), "%", at_most=_TOLERANCE_PERCENT)
