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
    step = state["step"].add_(1)
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    rate = rate * state.get("factor", 1.0)
    decay = state.get("decay", decay)
    numbers = rate / (1 - first**step), (1 - second**step).rsqrt(), 1 - rate * decay, decay, 1 - first, 1 - second, eps
    like: Any = weights if weights.element_size() >= 4 else torch.float32
    # Stacking makes the compiler work these out once, and not for every weight.
    size, unbias, shrink, decay, new_mean, new_square, eps = torch.stack(torch.broadcast_tensors(*numbers)).to(like)
    gradient = -gradient if form.maximize else gradient
    if form.decoupled:
        weights.mul_(shrink)
    else:
        gradient = gradient + decay * weights
    mean.add_((gradient - mean) * new_mean)
    square.mul_(1 - new_square).add_(gradient * gradient * new_square)
    if form.amsgrad:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    weights.sub_(size * mean / (square.sqrt() * unbias + eps))
