"""A loader that gives one plain model the batches of a whole team."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from lightning_particles.runtime.lightning import set_sampler_epoch, sized_len


class Passes:
    """An epoch has as many batches as `members` particles get in one, and each pass over the data is shuffled anew.

    Args:
        sharing: Among how many particles the fit divided each pass.
        ranks: Among how many the loader divides it. Each rank stands for its share of the members.
    """

    def __init__(self, loader: Any, members: int, sharing: int, ranks: int) -> None:
        self._loader, self._members, self._sharing, self._ranks = loader, members, sharing, ranks
        self._count = 0
        self._stream: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        """The model may ask its Trainer's loader for the data set."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._members // self._ranks * math.ceil(len(self._loader) * self._ranks / self._sharing)

    def __iter__(self) -> Iterator[Any]:
        if self._sharing == 1 or not sized_len(self._loader):
            return (batch for _ in range(self._members) for batch in self._new_pass())
        # An epoch ends within a pass, and the next one goes on from there.
        self._stream = self._stream or (batch for _ in count() for batch in self._new_pass())
        return islice(self._stream, len(self))

    def _new_pass(self) -> Iterator[Any]:
        set_sampler_epoch(self._loader, self._count)
        self._count += 1
        return iter(self._loader)
