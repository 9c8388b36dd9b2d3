"""Under vmap, give each particle the random numbers of its own key, whichever particles share its rank."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.population.keys import default_generators
from lightning_particles.runtime import pytorch
from lightning_particles.vmap.masks import MIXER, STRIDE, signed
from lightning_particles.vmap.reasons import Refused

_RANDOM = re.compile(
    "dropout|^rand|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|geometric|cauchy|gumbel|rrelu"
    "|binomial|_gamma|dirichlet|attention|fractional"
)


@lru_cache(maxsize=4096)
def may_draw(name: str) -> bool:
    return bool(_RANDOM.search(name))


class RowKeys:
    """The rows' keys as a tensor, of which every dropout mask is a function.

    Whoever traces a call must `load` before it and before each replay, and give the replay `tensor` as an input.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int64, device=device)
        self._loaded: list[int] = []

    def load(self, key_of: Callable[[int], int]) -> Tensor:
        keys = [key_of(row) for row in range(len(self.tensor))]
        if keys != self._loaded:
            self.tensor.copy_(torch.from_numpy(np.array(keys, dtype=np.int64)), non_blocking=self.tensor.is_cuda)
            self._loaded = keys
        return self.tensor


class KeyedDraws(pytorch.TorchDispatchMode):
    """Splits each random kernel along the particle axis, and runs every part on that particle's stream.

    A dispatch mode slows every operation, so it is entered only around the calls that can be random.

    Attributes:
        masks: How many dropout masks each row has had. Those take nothing from its stream.
    """

    def __init__(self, key_of: Callable[[int], int], keys: RowKeys) -> None:
        super().__init__()
        self._key_of = key_of
        self._keys = keys
        self._size = len(keys.tensor)
        self._generators = default_generators(keys.tensor.device)
        self._loaded: Tensor | None = None
        self.masks = 0
        self._outside = self._states()
        self._streams: dict[int, list[Tensor]] = {}
        self._seed = self._generators[0].initial_seed()
        self._draws = 0
        self._permutations = 0

    def check_none_escaped(self) -> None:
        if self._states() != self._outside:
            raise Refused(
                "seeds or rewinds torch's generator, or draws in a way that cannot be split by particle",
                "leave the seeding to the swarm",
            )

    def each(self, draw: Callable[[int], Any], rows: Iterable[int] | None = None) -> list[Any]:
        """Call `draw(row)` for every row, with the default generators on that row's stream."""
        self.check_none_escaped()
        if rows is None:
            rows = range(self._size)
        results = []
        for row in rows:
            for position, generator in enumerate(self._generators):
                if row in self._streams:
                    generator.set_state(self._streams[row][position])
                else:
                    generator.manual_seed(self._key_of(row))
            results.append(draw(row))
            self._streams[row] = [generator.get_state() for generator in self._generators]
        self._move_on()
        return results

    def next_words(self, device: torch.device) -> Tensor:
        """For each row, the two words from which its next dropout mask is hashed."""
        self.check_none_escaped()
        self._move_on()
        if self._loaded is None:
            self._loaded = self._keys.load(self._key_of)
        self.masks += 1
        seeds = self._loaded.to(device) + signed(self.masks * STRIDE, 64)
        return (seeds * signed(MIXER, 64) | 1).view(torch.int32)

    def _move_on(self) -> None:
        """The generators change with every draw, so that a step which puts back an earlier state is noticed."""
        self._draws += 1
        for generator in self._generators:
            generator.manual_seed(self._seed ^ self._draws)
        self._outside = self._states()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise Refused("draws from a torch.Generator of its own", "use the default one")
        if func.overloadpacket is torch.ops.aten.randperm:
            # vmap already calls this one once for each particle.
            row = self._permutations % self._size
            self._permutations += 1
            return self.each(lambda _: func(*args, **kwargs), [row])[0]
        own_args = list(zip(*map(self._split, args), strict=True))
        parts = self.each(lambda row: func(*own_args[row], **kwargs))
        if func.overloadpacket.__name__.endswith("_"):
            return args[0]
        if isinstance(parts[0], tuple):
            return tuple(torch.cat(column) for column in zip(*parts, strict=True))
        return torch.cat(parts)

    def _split(self, argument: Any) -> Any:
        if isinstance(argument, list) and argument and argument[0] == self._size:
            return [[1, *argument[1:]]] * self._size
        if isinstance(argument, Tensor) and argument.dim():
            if len(argument) % self._size:
                raise Refused("makes a random draw that cannot be split by particle")
            return argument.tensor_split(self._size)
        return [argument] * self._size

    def _states(self) -> list[bytes]:
        return [pytorch.state_bytes(generator) for generator in self._generators]
