"""Hyperparameters that each particle carries, and where in the model they apply."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.keys import derive
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.search.tuning import Tuning


@dataclass(frozen=True)
class Distribution:
    """A range of values, onto which a position from 0 to 1 is mapped."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not all(_is_number(end) and math.isfinite(end) for end in (self.low, self.high)):
            raise TypeError(f"low and high must be finite numbers, got {self.low!r} and {self.high!r}.")
        if not self.low < self.high:
            raise ValueError(f"low must be below high, got low={self.low} and high={self.high}.")

    def at(self, position: float) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Distribution):
    """
    >>> Uniform(0.0, 0.2).at(0.5)
    0.1
    """

    def at(self, position: float) -> float:
        return min(float(self.high), self.low + (self.high - self.low) * position)


@dataclass(frozen=True)
class LogUniform(Distribution):
    """
    >>> round(LogUniform(1e-4, 1e-2).at(0.5), 9)
    0.001
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise ValueError(f"LogUniform needs low above 0, got {self.low}; use Uniform for a range that includes 0.")

    def at(self, position: float) -> float:
        return min(float(self.high), self.low * (self.high / self.low) ** position)


class SearchSpace:
    """The `search` argument, tied to one model. A name is a setting of its optimizer, else a numeric attribute."""

    def __init__(self, search: Mapping[str, Distribution], module: nn.Module, optimization: Optimization) -> None:
        self.search = dict(search)
        self.paths: dict[str, list[str]] = {}
        groups = optimization.groups
        settings = {key for group in groups for key, value in group.items() if _is_number(value)}
        numeric = [path for path, value in attributes.values(module).items() if _is_number(value)]
        for name in search.keys() - settings:
            self.paths[name] = [path for path in (name, f"hparams.{name}") if path in numeric]
            if not self.paths[name]:
                known = sorted(settings) + [path.removeprefix("hparams.") for path in numeric]
                near = difflib.get_close_matches(name, known) or known[:8]
                raise ValueError(
                    f"search has {name!r}, which is no setting of the optimizer and no numeric attribute of "
                    f"{type(module).__name__}; use one such as {', '.join(map(repr, near)) or 'none: it has none'}."
                )
        self._base_rate = 1.0
        if "lr" in search.keys() & settings:
            # The searched value stands for the rate that the user wrote, before a scheduler scaled it.
            self._base_rate = float(groups[0].get("max_lr", groups[0].get("initial_lr", groups[0]["lr"])))
            if not self._base_rate > 0:
                raise ValueError("search['lr'] scales the optimizer's own rate, which is 0; give it any positive one.")

    def starts(self, total: int, key: int) -> Tensor:
        """`[particles, names]` positions that cover each range evenly, as in a Latin hypercube."""
        columns = []
        for name in self.search:
            generator = torch.Generator().manual_seed(derive(key, name))
            strata = torch.randperm(total, generator=generator)
            columns.append((strata + torch.rand(total, generator=generator, dtype=torch.float32)) / total)
        return torch.stack(columns, dim=1)

    def tuning(self, positions: Tensor) -> Tuning:
        values = {name: [each.at(at) for at in column] for (name, each), column in self._columns(positions)}
        tuned = {path: values[name] for name, paths in self.paths.items() for path in paths}
        settings = {name: column for name, column in values.items() if name not in self.paths}
        rates = settings.pop("lr", None)
        return Tuning(rates and [rate / self._base_rate for rate in rates], settings, tuned)

    def values(self, position: Tensor) -> dict[str, float]:
        """One particle's values."""
        return {name: each.at(column[0]) for (name, each), column in self._columns(position[None])}

    def _columns(self, positions: Tensor) -> Any:
        return zip(self.search.items(), positions.nan_to_num(0.5).clamp(0, 1).mT.tolist(), strict=True)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
