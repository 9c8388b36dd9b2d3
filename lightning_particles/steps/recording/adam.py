"""Adam and AdamW over stacked weights, with every setting in a tensor, so that one graph serves a whole schedule."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

SETTINGS = 5
SEARCHED = ("factor", "decay")


class Form(NamedTuple):
    """What is fixed in a graph about one parameter's update."""

    decoupled: bool
    maximize: bool
    amsgrad: bool


def form_of(group: Mapping[str, Any]) -> Form:
    return Form(group["decoupled_weight_decay"], group["maximize"], group["amsgrad"])


def settings_of(group: Mapping[str, Any]) -> tuple[float, ...]:
    return float(group["lr"]), *map(float, group["betas"]), float(group["eps"]), float(group["weight_decay"])


def update(weights: Tensor, gradient: Tensor, state: Mapping[str, Tensor], settings: Tensor, form: Form) -> None:
    """`state` has the optimizer's own tensors and, for a search, each particle's `factor` of the rate and `decay`."""
    rate, first, second, eps, decay = settings.unbind()
    step, mean, square = state["step"].add_(1), state["exp_avg"], state["exp_avg_sq"]
    rate, decay = rate * state.get("factor", 1.0), state.get("decay", decay)
    size, root = (rate / (1 - first**step)).to(weights.dtype), (1 - second**step).sqrt().to(weights.dtype)
    gradient = -gradient if form.maximize else gradient
    if form.decoupled:
        weights.mul_((1 - rate * decay).to(weights.dtype))
    else:
        gradient = gradient + decay.to(weights.dtype) * weights
    mean.add_((gradient - mean) * (1 - first).to(weights.dtype))
    square.mul_(second.to(weights.dtype)).add_(gradient * gradient * (1 - second).to(weights.dtype))
    if form.amsgrad:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    weights.sub_(size * mean / (square.sqrt() / root + eps.to(weights.dtype)))
