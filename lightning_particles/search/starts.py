"""Values that are tried first: those of `start`, and the model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.search.distributions import Choice, Distribution, IntUniform


@dataclass(frozen=True)
class Start:
    """`is_explicit` says that the user asked for these values. Otherwise the model had them."""

    values: dict[str, Any]
    is_explicit: bool = True


def checked_starts(start: Any, search: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The argument `start`, with each value as the search has it."""
    if start is None:
        return None
    if not isinstance(start, list | tuple) or not all(isinstance(each, Mapping) for each in start):
        raise TypeError(f"start must be a list of dicts, as in start=[{{'lr': 1e-3}}]; got {start!r}.")
    found: list[dict[str, Any]] = [{} for _ in start]
    for place, values in enumerate(start):
        for name, value in values.items():
            if name not in search:
                raise ValueError(f"start[{place}] has {name!r}, which is not searched; search has {list(search)}.")
            own = within(search[name], value) if isinstance(search[name], Distribution) else [value]
            if not own:
                raise ValueError(
                    f"start[{place}] has {name}={value!r}, which is not in its range, {search[name]}; widen that."
                )
            found[place][name] = own[0]
    return found


def within(values: Distribution, value: Any) -> list[Any]:
    """The value as the range would give it, or nothing if it would not."""
    if isinstance(values, Choice):
        return values.matching(value)
    if not values.holds(value) or (isinstance(values, IntUniform) and value != int(value)):
        return []
    return [int(value) if isinstance(values, IntUniform) else float(value)]


def position_for(values: Distribution, value: Any) -> float:
    """Where the range gives this value, to the digits that a particle keeps."""
    if isinstance(values, Choice):
        position: Any = (list(map(repr, values.plain)).index(repr(value)) + 0.5) / len(values.plain)
    elif isinstance(values, IntUniform):
        ends = np.array([values.low, value + 0.5, values.high + 1], dtype=float)
        low, middle, high = np.log(ends) if values.log else ends
        position = (middle - low) / (high - low)
    else:
        position = values.position_of(value)
    return float(np.float32(position))


def with_starts(
    positions: Tensor, search: Mapping[str, Distribution], starts: Sequence[Start], rate: str | None
) -> Tensor:
    """The `[teams, names]` positions of an island, with each start in the place of the team that is nearest to it.

    Nearest in the `rate`, if that is searched, so that the other teams still cover the rates evenly. In each other name
    the team first trades its draw with the team that is nearest there, which keeps those ranges covered too.
    """
    positions, names, free = positions.clone(), list(search), list(range(len(positions)))
    for start in starts[: len(free)]:
        wanted = {
            names.index(name): position_for(search[name], start.values[name]) for name in names if name in start.values
        }
        if not wanted:
            continue

        def nearest(column: int, position: float) -> int:
            return free[int(torch.argmin((positions[free, column] - position).abs()))]

        first = names.index(rate) if rate in start.values else next(iter(wanted))
        row = nearest(first, wanted[first])
        for column, position in wanted.items():
            positions[nearest(column, position), column] = positions[row, column].clone()
            positions[row, column] = position
        free.remove(row)
    return positions
