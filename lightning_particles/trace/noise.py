"""The random draws of a traced step. They are made before each replay, on the particles' own streams."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.keys import seed_torch
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.reasons import Refused

aten = torch.ops.aten


class Noise:
    """Fills fixed buffers with the numbers that the vectorized step would draw.

    Args:
        keys: The rows' seeds in the step that is traced, which tell whose draw each is.
    """

    def __init__(self, keys: Sequence[int], device: torch.device) -> None:
        self._rows = {key: row for row, key in enumerate(keys)}
        self.device = device
        self._draws: dict[int, list[Callable[[], object]]] = {}
        self._tables: dict[tuple[Any, ...], Tensor] = {}
        self.buffers: list[Tensor] = []
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._draws)

    def buffer_like(self, layout: Tensor, device: torch.device) -> Tensor:
        self.buffers.append(torch.zeros_like(layout, device=device))
        return self.buffers[-1]

    def row_for(self, drawn: Tensor) -> tuple[Tensor, int]:
        """A place for a draw that has just been made, beside the same draw of the other rows."""
        row = self._row()
        self._counts[row] += 1
        key = self._counts[row], drawn.shape, drawn.stride(), drawn.dtype, drawn.device
        if key not in self._tables:
            shape = (len(self._rows), *drawn.shape)
            strides = (drawn.numel(), *torch.empty_like(drawn).stride())
            self._tables[key] = drawn.new_empty_strided(shape, strides).zero_()
            self.buffers.append(self._tables[key])
        return self._tables[key], row

    def add(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: Tensor) -> None:
        name = func.overloadpacket.__name__
        fills = name.endswith("_") or func is aten.bernoulli.p
        # For these, the first argument gives only the shape.
        like = fills or name.endswith("_like")
        options = args[1:] if like else args
        if kwargs.get("generator") is not None or list(tensors_in((options, kwargs))):
            raise Refused(f"draws with {name}, whose distribution is given by a tensor", "transform torch.rand")
        if fills:
            draw = partial(getattr(target, name.rstrip("_") + "_"), *options, **kwargs)
        elif like:
            draw = partial(_copy_draw, target, partial(func, target, *options, **kwargs))
        else:
            draw = partial(_copy_draw, target, partial(func, *options, **kwargs))
        self._draws.setdefault(self._row(), []).append(draw)

    def draw(self, key_of: Callable[[int], int]) -> None:
        for row, draws in self._draws.items():
            seed_torch(key_of(row), self.device)
            for draw in draws:
                draw()

    def _row(self) -> int:
        row = self._rows.get(torch.default_generator.initial_seed())
        if row is None:
            raise Refused("makes a random draw that belongs to no particle")
        return row


def _copy_draw(target: Tensor, draw: Callable[[], Tensor]) -> None:
    target.copy_(draw())
