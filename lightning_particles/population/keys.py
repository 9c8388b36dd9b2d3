"""Random numbers that depend on a key alone, never on what was drawn before."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import mps_generator

# Up to this many numbers, one draw for the whole population is quicker than a generator for each particle.
_JOINT_DRAW = 1 << 14
# Up to this many numbers in a row, a GPU takes longer to launch a kernel than to fill the row.
_SHORT_ROW = 1 << 16


def derive(*parts: int | str) -> int:
    """Mix a seed, a purpose and counters into a 63-bit key."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The generators behind the random calls of a model on this device."""
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]
    if device.type == "mps":
        return [torch.default_generator, mps_generator()]
    return [torch.default_generator]


def seed_torch(key: int, device: torch.device) -> None:
    # torch.manual_seed visits every backend, which is too slow to do for each particle in each step.
    for generator in default_generators(device):
        generator.manual_seed(key)


def seed_all(key: int, device: torch.device, torch_key: int | None = None) -> None:
    """Seed Python, NumPy and PyTorch."""
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    seed_torch(key if torch_key is None else torch_key, device)


@contextmanager
def kept_random_state(device: torch.device) -> Iterator[None]:
    """Put the global generators back after the block."""
    generators = default_generators(device)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)


@contextmanager
def keyed(key: int, device: torch.device) -> Iterator[None]:
    """Seed everything for the block, and put the earlier states back afterwards."""
    with kept_random_state(device):
        seed_all(key, device)
        yield


def uniform_rows(key: int, rows: range, total: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Rows of a `[total, *shape]` table of uniform numbers in [0, 1) that is the same however it is split."""
    size = torch.Size(shape).numel()
    if total * size <= _JOINT_DRAW:
        table = torch.rand(total, size, generator=torch.Generator().manual_seed(key), dtype=torch.float32)
        return table[rows.start : rows.stop].view(len(rows), *shape).to(device)
    if device.type != "cpu" and size <= _SHORT_ROW:
        return _hashed(key, rows.start * size, rows.stop * size, device).view(len(rows), *shape)
    result = torch.empty(len(rows), size, device=device, dtype=torch.float32)
    for row, index in zip(result, rows, strict=True):
        if device.type == "cpu":
            # Sixteen bits a number are plenty for a rule's coefficients, and four times as quick as `torch.rand`.
            bits = np.random.SFC64(derive(key, index)).random_raw(-(-size // 4)).view(np.uint16)
            np.multiply(bits[:size], np.float32(2**-16), out=row.numpy())
        else:
            row.uniform_(generator=torch.Generator(device).manual_seed(derive(key, index)))
    return result.view(len(rows), *shape)


def _hashed(key: int, start: int, stop: int, device: torch.device) -> Tensor:
    """Those uniform numbers of the key's SplitMix64 sequence. The constants are signed, and products wrap around."""
    words = torch.arange(start, stop, device=device).mul_(-0x61C8864680B583EB).add_(key)
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        words.bitwise_xor_((words >> shift).bitwise_and_((1 << (64 - shift)) - 1)).mul_(factor)
    return (words >> 40).bitwise_and_((1 << 24) - 1).to(torch.float32).mul_(2**-24)
