"""Dropout whose mask is a function of a seed and a position, so that a few kernels make those of all particles.

The loop and the vectorized step both put these stand-ins in the place of PyTorch's kernels, and so drop the same units.
The bits are a multiply-shift hash of a fixed random table. Its two words come from the seed, which each mask moves on.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.replica.slots import placed
from lightning_particles.runtime import patches, pytorch

# For a larger mask, PyTorch's fused kernel saves more than a launch for each particle costs.
LARGEST = 1 << 20
STRIDE = 0x9E3779B97F4A7C15
MIXER = 0xD1342543DE82EF95
_SELU_FLOOR = 1.7580993408473766
ATTEND = F.scaled_dot_product_attention
Rate = float | Tensor


class Source(Protocol):
    def serves(self, size: int, rate: float) -> bool:
        """Whether to stand in for a mask of this many entries."""

    def rate(self, given: float) -> Rate: ...

    def skip(self) -> None:
        """Count a mask that drops nothing, since another particle's may."""

    def noise(self, like: Tensor, rate: Any) -> Tensor:
        """The next mask, scaled: 0 or `1 / (1 - rate)`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, rate: float, **options: Any) -> Tensor:
        """Attention that needs none of these masks."""


class OneParticle:
    """The seed is that of torch's generator, so code that seeds or rewinds it, as checkpointing does, still can."""

    def serves(self, size: int, rate: float) -> bool:
        return size <= LARGEST and not pytorch.transform_level()

    def rate(self, given: float) -> Rate:
        return given

    def skip(self) -> None:
        pytorch.relabel_seed((torch.default_generator.initial_seed() + STRIDE) % 2**64)

    def noise(self, like: Tensor, rate: float) -> Tensor:
        self.skip()
        word = torch.default_generator.initial_seed() * MIXER | 1
        factor, flips = signed(word, 32), signed(word >> 32, 32)
        if not (like.is_cpu and like.dtype == torch.float32):
            return hashed(like, factor, flips, rate)
        # The same sums, without the cost of five calls into PyTorch.
        kept = (_bits()[: like.numel()] ^ np.int32(flips)) * np.int32(factor) >= np.int32(_least(rate))
        return torch.from_numpy((kept * np.float32(_scale(rate))).reshape(like.shape))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, rate: float, **options: Any) -> Tensor:
        return ATTEND(query, key, value, mask, dropout_p=rate, **options)


def signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def hashed(like: Tensor, factor: Any, flips: Any, rate: Rate) -> Tensor:
    """Scaled masks in the layout of `like`. The other arguments are numbers, or columns with a row for each mask."""
    table = table_on(like.device)[: like.numel()].view(like.shape)
    if not like.is_contiguous():
        table = torch.empty_like(like, dtype=table.dtype).copy_(table)
    return (table ^ flips).mul_(factor).ge_(_least(rate)).to(like.dtype).mul_(_scale(rate))


def _least(rate: Rate) -> Any:
    """The smallest hash that is kept. A searched rate is single precision under vmap, so a number is rounded so too."""
    if isinstance(rate, Tensor):
        return ((rate.float() * 2**24).int().clamp(max=2**24 - 1) - 2**23) * 256
    return (min(int(float(np.float32(rate)) * 2**24), 2**24 - 1) - 2**23) * 256


@cache
def _bits() -> np.ndarray:
    return np.random.SFC64(0).random_raw(LARGEST // 2).view(np.int32)


@cache
def table_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_bits()).to(device)


def _scale(rate: Rate) -> Any:
    if isinstance(rate, Tensor):
        return torch.where(rate < 1, 1 / (1 - rate), 0.0)
    return 1 / (1 - rate) if rate < 1 else 0.0


# Not local to a thread: on a GPU, another one recomputes what was checkpointed.
_current: dict[str, Source] = {}


def _source_for(input: Tensor, rate: float, size: Callable[[], int]) -> Source | None:
    if torch.compiler.is_compiling() or type(input) not in (Tensor, torch.nn.Parameter):
        return None
    if input.is_nested or input.layout is not torch.strided or not input.is_floating_point():
        return None
    source = _current.get("source")
    return source if source and source.serves(size(), rate) else None


def _dropout(name: str, input: Tensor, p: float, train: bool) -> Tensor:
    """Stands in for the kernel of this name. The `feature` kernels drop whole channels."""
    by_channel = "feature" in name
    in_place = name.endswith("_")
    source = None
    if train:
        source = _source_for(input, p, lambda: math.prod(input.shape[:2] if by_channel else input.shape))
    if source is None or (by_channel and input.dim() < 2):
        return getattr(torch, name)(input, p, train)
    rate = source.rate(p)
    if _is_zero(rate):
        source.skip()
        return input
    like = input.new_empty(*input.shape[:2], *[1] * (input.dim() - 2)) if by_channel else input
    noise = source.noise(like, rate)
    if "alpha" not in name:
        return input.mul_(noise) if in_place else input * noise
    kept = noise * (1 - rate)
    gain = (_scale(rate) / (_SELU_FLOOR**2 * rate + 1)) ** 0.5
    result = ((input * kept + (kept - 1 + rate) * _SELU_FLOOR) * gain).to(input.dtype)
    return input.copy_(result) if in_place else result


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    size, options = (
        math.prod(query.shape[:-1]) * key.shape[-2] if not query.is_nested else 0,
        options | {"is_causal": is_causal},
    )
    source = _source_for(query, dropout_p, lambda: min(size, LARGEST))
    if source is None or not 0 <= dropout_p <= 1 or type(attn_mask) not in (Tensor, type(None)):
        return ATTEND(query, key, value, attn_mask, dropout_p=dropout_p, **options)
    if size <= LARGEST:
        if not _is_zero(source.rate(dropout_p)):
            return attention_by_table(query, key, value, attn_mask, dropout_p, **options)
        source.skip()
    return source.attend(query, key, value, attn_mask, dropout_p, **options)


def attention_by_table(query: Tensor, key: Tensor, value: Tensor, mask: Any, rate: float, **options: Any) -> Tensor:
    """With all scores in memory."""
    weights = _attention_weights(query, key, mask, **options)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return (F.dropout(weights, rate) if rate else weights) @ value


def _attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return pytorch.safe_softmax(scores, -1).to(query.dtype)


def _is_zero(rate: Rate) -> bool:
    return not isinstance(rate, Tensor) and rate == 0


_KERNELS = {name: partial(_dropout, name) for name in patches.DROPOUT_KERNELS}


@contextmanager
def masks_from(source: Source) -> Iterator[None]:
    """A context in which `torch.nn.functional` drops by this source. A mode would slow every other call too."""
    with patches.dropout_replaced(_KERNELS, scaled_dot_product_attention), placed([((_current, "source"), source)]):
        yield
