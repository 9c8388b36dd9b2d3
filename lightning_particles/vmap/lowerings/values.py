"""Values that Python reads. A truth value or a whole number on which all rows agree is safe to read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import is_all_true, is_batched
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.reasons import KEEP_TENSOR, READS_VALUE, Refused


def _agreed(read: Callable[[Tensor], Any], axis: Axis, tensor: Tensor) -> Any:
    if not is_batched(tensor):
        return NotImplemented
    rows = axis.unwrap(tensor)
    if read is Tensor.__bool__ and tensor.numel() == 1:
        count = int(rows.count_nonzero())
        if 0 < count < axis.size:
            raise Refused(READS_VALUE, KEEP_TENSOR)
        return count > 0
    # Real numbers agree only by accident, as on a rank that has one particle.
    if rows.is_floating_point() or rows.is_complex() or not torch.equal(rows[1:], rows[:-1]):
        raise Refused(READS_VALUE, KEEP_TENSOR)
    return read(rows[0])


READS = (Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.item, Tensor.tolist)
for _read in READS:
    lowers(_read, sample=lambda op, random: random(2) * op((random(3) < 9).sum()))(partial(_agreed, _read))


@lowers(is_all_true, sample=lambda op, random: op(random(2) > 0))
def _is_all_true(axis: Axis, tensor: Tensor) -> Any:
    # The argument checks of torch.distributions. vmap's own rule gives one answer for all rows.
    return tensor.all()


@lowers(torch.tensor, sample=lambda op, random: op([random(2).sum().detach(), random(2).sum().detach()]))
def _tensor(axis: Axis, /, data: Any, **options: Any) -> Any:
    if not any(map(is_batched, tensors_in(data))) or options.keys() - {"dtype", "device"}:
        return NotImplemented
    if isinstance(data, Tensor):
        return data.detach().to(**options, copy=True)
    if not all(isinstance(each, Tensor) and each.numel() == 1 for each in data):
        return NotImplemented
    return torch.stack([each.detach().reshape(()) for each in data]).to(**{"device": "cpu", **options})
