"""Stand-ins for the parts of torchmetrics that read values, or make tensors whose sizes depend on values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from lightning_particles.replica.slots import Slot, placed
from lightning_particles.runtime import patches, pytorch
from lightning_particles.vmap.axis import Axis

_ASSIGN = Tensor.__setitem__


@contextmanager
def stand_ins(axis: Axis, metric: Metric) -> Iterator[None]:
    """For a block in which this metric runs under vmap. A mode would double the cost of its dozens of small calls."""
    # Only the library's own metrics are known to give the whole length as `minlength`.
    is_stock = type(metric).update.__module__.startswith("torchmetrics.")
    bincount = partial(_bincount, axis) if is_stock else None
    on_metric: list[tuple[Slot, Any]] = []
    if isinstance(metric, MeanMetric | SumMetric) and metric.nan_strategy in ("warn", "ignore"):
        on_metric.append(((vars(metric), pytorch.NAN_FILTER), partial(_without_nans, metric)))
    with (
        patches.metric_kernels_replaced(_assign, _probabilities, partial(_class_counts, axis), bincount),
        placed(on_metric),
    ):
        yield


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
    if is_mask and pytorch.is_batched(tensor) and isinstance(value, int | float):
        tensor.masked_fill_(index, value)
    else:
        _ASSIGN(tensor, index, value)


def _probabilities(tensor: Tensor, normalization: str | None) -> Tensor:
    if not normalization:
        return tensor
    is_probability = ((tensor >= 0) & (tensor <= 1)).all()
    return torch.where(is_probability, tensor, tensor.sigmoid() if normalization == "sigmoid" else tensor.softmax(1))


def _bincount(
    axis: Axis, original: Callable[..., Tensor], input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Tensor:
    if weights is not None or not minlength:
        return original(input, weights, minlength)
    places = axis.unwrap(input).long()
    return axis.wrap(_counts(places, torch.ones_like(places), minlength))


def _counts(places: Tensor, weights: Tensor, length: int) -> Tensor:
    return weights.new_zeros(len(places), length).scatter_add_(1, places, weights)


def _class_counts(
    axis: Axis,
    original: Callable[..., Any],
    preds: Tensor,
    target: Tensor,
    classes: int,
    top_k: int,
    average: str | None,
    multidim_average: str,
    ignore_index: int | None,
) -> Any:
    """True positives, false positives, true negatives and false negatives."""
    if top_k != 1 or multidim_average != "global" or preds.shape != target.shape:
        return original(preds, target, classes, top_k, average, multidim_average, ignore_index)
    preds, target = axis.unwrap(preds), axis.unwrap(target)
    with pytorch.outside_vmap():
        preds, target = preds.flatten(1), target.flatten(1)
        counted = torch.ones_like(target, dtype=torch.long) if ignore_index is None else (target != ignore_index).long()
        if average == "micro":
            total = counted.sum(1)
            right = (counted * (preds == target)).sum(1)
            wrong = total - right
            results = right, wrong, (classes - 1) * total - wrong, wrong
        else:
            preds, target = preds.long(), target.long()
            if ignore_index is not None:  # An ignored label may be no valid index.
                preds, target = preds * counted, target * counted
            right = _counts(target, counted * (preds == target), classes)
            predicted = _counts(preds, counted, classes)
            missed = _counts(target, counted, classes) - right
            results = right, predicted - right, counted.sum(1, keepdim=True) - predicted - missed, missed
    return tuple(map(axis.wrap, results))


def _without_nans(metric: Metric, value: Any, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """What the metric would remove gets no weight."""
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=metric.dtype, device=metric.device)
    weight = torch.ones_like(value) if weight is None else weight
    missing = value.isnan() | weight.isnan()
    return torch.where(missing, 0, value).to(metric.dtype), torch.where(missing, 0, weight).to(metric.dtype)
