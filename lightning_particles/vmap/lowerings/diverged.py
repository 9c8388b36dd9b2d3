"""The kernels that assert on their input, which one diverged particle must not make them do."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.diverged import call_finite
from lightning_particles.vmap.lowerings import lowers


def _finite(function: Any, axis: Axis, /, *args: Any, **kwargs: Any) -> Tensor:
    return call_finite(function, axis.marks, *args, **kwargs)


def _finite_draw(function: Any, axis: Axis, /, *args: Any, **kwargs: Any) -> Tensor:
    with axis.draws:
        return _finite(function, axis, *args, **kwargs)


def _certain(op: Any, random: Any) -> Tensor:
    """Probabilities that leave nothing to chance."""
    chances = F.one_hot(random(3).argmax(), 3).float()
    return op(chances, 1) if op.__name__ == "multinomial" else op(chances * (op.__name__ != "poisson"))


lowers(F.binary_cross_entropy, sample=lambda op, random: op(random(4).sigmoid(), random(4).sigmoid()))(
    partial(_finite, F.binary_cross_entropy)
)
for _draw in (torch.multinomial, torch.bernoulli, torch.poisson, Tensor.multinomial, Tensor.bernoulli):
    lowers(_draw, sample=_certain)(partial(_finite_draw, _draw))
