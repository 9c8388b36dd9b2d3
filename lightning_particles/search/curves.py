"""Numbers that a model computes from a searched value, as functions that a few builds show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_POWERS = (1.0, -1.0, 2.0, 0.5, -0.5)


@dataclass(frozen=True)
class Curve:
    """`offset + scale * value ** power`, for a number or for each entry of a tensor."""

    offset: Any
    scale: Any
    power: float

    def __call__(self, value: float) -> Any:
        return self.offset + self.scale * value**self.power


def curve_through(values: Sequence[float], results: Sequence[Any]) -> Curve | None:
    """The curve through the first two results, if all the others lie on it too."""
    is_tensor = all(isinstance(each, Tensor) and each.is_floating_point() for each in results)
    if is_tensor and len({each.shape for each in results}) == 1:
        table, rounding = torch.stack(list(results)).double(), 8 * torch.finfo(results[0].dtype).eps
    elif all(isinstance(each, float) for each in results):
        table, rounding = torch.tensor(results, dtype=torch.float64), 1e-12
    else:
        return None
    for power in _POWERS:
        if power != 1 and min(values) <= 0:
            break
        scale = (table[1] - table[0]) / (values[1] ** power - values[0] ** power)
        scale = _whole_if_near(scale, rounding * scale.abs())
        offset = _whole_if_near(table[0] - scale * values[0] ** power, rounding * table[:2].abs().amax(0))
        found = torch.stack([Curve(offset, scale, power)(value) for value in values])
        if ((found - table).abs() <= 4 * rounding * table.abs().amax(0)).all():
            return Curve(offset, scale, power) if is_tensor else Curve(float(offset), float(scale), power)
    return None


def _whole_if_near(numbers: Tensor, distance: Tensor) -> Tensor:
    """A buffer that holds the value itself then gets exactly that."""
    return torch.where((numbers - numbers.round()).abs() <= distance, numbers.round(), numbers)
