"""Dropout, whose probability may be searched, and then differs between the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched, outside_vmap, transform_level
from lightning_particles.vmap import masks
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.reasons import Refused

# PyTorch's own code branches on the probability, so it is shown this in the place of a searched one.
_SOME_RATE = 0.5


@dataclass
class AllRows:
    """The masks that `masks.OneParticle` would give each row."""

    axis: Axis
    searched: Tensor | None = None

    def serves(self, size: int, rate: float) -> bool:
        return size <= masks.LARGEST or rate != 0

    def rate(self, given: float) -> masks.Rate:
        return given if self.searched is None or not given else self.searched

    def skip(self) -> None:
        self.axis.draws.masks += 1

    def noise(self, like: Tensor, rate: masks.Rate) -> Tensor:
        axis = self.axis
        if transform_level() != axis.number:
            raise Refused("applies dropout inside a torch.func transform")
        if like.numel() > masks.LARGEST:
            return axis.wrap(_row_by_row(axis, axis.unwrap(like)[0], axis.numbers(rate)))
        rows = axis.unwrap(like)
        column = (axis.size, *[1] * like.dim())
        rates = axis.unwrap(rate).view(column) if isinstance(rate, Tensor) else rate
        with outside_vmap():
            factors, flips = axis.draws.next_words(like.device).view(*column, 2).unbind(-1)
            noise = masks.hashed(rows.detach()[0], factors, flips, rates)
        return axis.wrap(noise)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, rate: float, **options: Any) -> Tensor:
        """PyTorch's fused kernels hold no table of scores, but have no rules for vmap, and so run outside it."""
        axis = self.axis
        attend: Callable[..., Tensor] = masks.ATTEND
        alike = query.dim() == key.dim() == value.dim() == 4 and len(query) == len(key) == len(value)
        if transform_level() != axis.number or not (alike or rate):
            return masks.attention_by_table(query, key, value, mask, rate, **options)
        rates = axis.numbers(self.rate(rate)) if rate else []
        if mask is not None and not rates and (is_batched(mask) or (mask.dim() == 4 and len(mask) > 1)):
            mask = mask[(None,) * (4 - mask.dim())].expand(len(query), -1, -1, -1)
        shares_mask = mask is None or not (rates or (mask.dim() == 4 and len(mask) == len(query)))
        stacks = axis.unwrap_all([query, key, value] if shares_mask else [query, key, value, mask])
        rest = [mask] if shares_mask else []
        with outside_vmap():
            stacks = [each if each.stride(-1) == 1 else each.contiguous() for each in stacks]
            if rates:

                def one(row: int) -> Tensor:
                    return attend(*(each[row] for each in stacks), *rest, dropout_p=rates[row], **options)

                result = torch.stack(axis.draws.each(one))
            else:
                result = attend(*(each.flatten(0, 1) for each in stacks), *rest, **options)
                result = result.unflatten(0, (axis.size, -1))
        return axis.wrap(result)


def _row_by_row(axis: Axis, like: Tensor, rates: list[float]) -> Tensor:
    """The scaled masks that PyTorch's kernel draws for a contiguous tensor, on each row's stream."""
    with outside_vmap():
        ones = like.new_ones(like.shape)
        return torch.stack(axis.draws.each(lambda row: torch.dropout(ones, rates[row], True)))


def keyed(function: Callable[..., Any], place: int, name: str, axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose probability of dropping has this place, or this name."""
    rate = args[place] if len(args) > place else kwargs.get(name)
    if isinstance(rate, Tensor) and len(args) > place:
        args = (*args[:place], _SOME_RATE, *args[place + 1 :])
    elif isinstance(rate, Tensor):
        kwargs[name] = _SOME_RATE
    with masks.masks_from(AllRows(axis, rate if isinstance(rate, Tensor) else None)):
        return function(*args, **kwargs)


def _sample(dimensions: int, op: Any, random: Any) -> Tensor:
    return op(random(*[2] * dimensions), torch.tensor(0.0), True)


for _drop, _dimensions in (
    (F.dropout, 2),
    (F.dropout1d, 3),
    (F.dropout2d, 4),
    (F.dropout3d, 5),
    (F.alpha_dropout, 2),
    (F.feature_alpha_dropout, 3),
):
    lowers(_drop, sample=partial(_sample, _dimensions))(partial(keyed, _drop, 1, "p"))
