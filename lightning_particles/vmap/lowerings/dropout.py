"""Dropout, whose probability may be searched, and then differs between the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import outside_vmap, tree_map_only
from lightning_particles.vmap.axis import Level
from lightning_particles.vmap.lowerings import lowers


def _row_by_row(
    drop: Callable[..., Tensor], level: Level, input: Tensor, p: Any, training: bool, inplace: bool = False
) -> Any:
    if not isinstance(p, Tensor):
        return NotImplemented
    if not training:
        return input
    rows, rates = level.unwrap(input), level.numbers(p)
    with outside_vmap():
        own = rows.contiguous().unbind()
        result = torch.stack(level.draws.each(lambda row: drop(own[row], rates[row], True)))
    return input.copy_(level.wrap(result)) if inplace else level.wrap(result)


def _sample(dimensions: int, op: Any, random: Any) -> Tensor:
    return op(random(*[2] * dimensions), torch.tensor(0.0), True)


for _drop, _dimensions in {
    **{F.dropout: 2, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5},
    **{F.alpha_dropout: 2, F.feature_alpha_dropout: 3},
}.items():
    lowers(_drop, sample=partial(_sample, _dimensions))(partial(_row_by_row, _drop))


def _attention(attend: Callable[..., Any], place: int, level: Level, *args: Any, **kwargs: Any) -> Any:
    rate = args[place] if len(args) > place else kwargs.get("dropout_p")
    if not isinstance(rate, Tensor) or not kwargs.get("training", True):
        return NotImplemented
    rates, stacks = level.numbers(rate), level.unwrap_all((args[:place], args[place + 1 :], kwargs))

    def one(row: int) -> Any:
        before, after, named = tree_map_only(Tensor, lambda stack: stack[row].contiguous(), stacks)
        if len(args) > place:
            return attend(*before, rates[row], *after, **named)
        return attend(*before, **named | {"dropout_p": rates[row]})

    with outside_vmap():
        results = level.draws.each(one)
    if isinstance(results[0], Tensor):
        return level.wrap(torch.stack(results))
    return tuple(None if each[0] is None else level.wrap(torch.stack(each)) for each in zip(*results, strict=True))


def _heads_sample(op: Any, random: Any) -> Tensor:
    x = random(3, 2, 4)
    return op(x, x, x, 4, 2, random(12, 4), None, None, None, False, torch.tensor(0.0), random(4, 4), None)[0]


def _product_sample(op: Any, random: Any) -> Tensor:
    return op(random(1, 3, 4), random(1, 5, 4), random(1, 5, 2), dropout_p=torch.tensor(0.0))


lowers(F.multi_head_attention_forward, sample=_heads_sample)(partial(_attention, F.multi_head_attention_forward, 10))
lowers(F.scaled_dot_product_attention, sample=_product_sample)(partial(_attention, F.scaled_dot_product_attention, 4))
