"""Attention. The usual call of a multi-head layer is built here, and any other runs PyTorch's code under vmap."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import outside_vmap
from lightning_particles.vmap import masks
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.lowerings.dropout import keyed
from lightning_particles.vmap.lowerings.linear import affine

_UNUSUAL = ("use_separate_proj_weight", "need_weights", "static_k", "static_v")


def _product_sample(op: Any, random: Any) -> Tensor:
    query, key, value, mask = random(2, 1, 3, 4), random(2, 1, 5, 4), random(2, 1, 5, 4), random(3, 5)
    return op(query, key, value, mask) + op(query[0], key[0], value[0], dropout_p=torch.tensor(0.0))


@lowers(F.scaled_dot_product_attention, sample=_product_sample)
def _product(axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
    return keyed(masks.scaled_dot_product_attention, 4, "dropout_p", axis, *args, **kwargs)


def _heads_sample(op: Any, random: Any) -> Tensor:
    x, padding = random(3, 2, 4), torch.tensor([[False, True, False], [False] * 3])
    layer = 4, 2, random(12, 4), random(12), None, None, False, torch.tensor(0.0), random(4, 4), None
    return op(x, x, x, *layer, key_padding_mask=padding, need_weights=False)[0]


@lowers(F.multi_head_attention_forward, sample=_heads_sample)
def _heads(axis: Axis, /, *args: Any, **options: Any) -> Any:
    query, key, value, width, heads, in_weight, in_bias, bias_k, _, zeros, rate, out_weight, out_bias = args
    padding, mask = options["key_padding_mask"], options["attn_mask"]
    usual = bias_k is None and not zeros and all(options[name] is None or options[name] is False for name in _UNUSUAL)
    # A table of scores is quickest while it is small, unless the device has a fused kernel that dropout allows.
    drops = options["training"] and (isinstance(rate, Tensor) or rate > 0)
    usual = usual and query.numel() // width * heads * len(key) <= masks.LARGEST and (query.is_cpu or drops)
    if not (usual and _fits(query, key, value, width, heads, padding, mask)) or (options["is_causal"] and mask is None):
        return keyed(F.multi_head_attention_forward, 10, "dropout_p", axis, *args, **options)
    if options["is_causal"] and padding is None:
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).triu(1)
    inputs = axis.unwrap_all([query] if query is key is value else [query, key, value])
    in_weight, in_bias, out_weight, out_bias, padding, mask = axis.unwrap_all(
        (in_weight, in_bias, out_weight, out_bias, padding, mask)
    )
    # Positions come last in memory, and keys before queries, so that every kernel runs along whole rows.
    with outside_vmap():
        q, k, v = _projected(inputs, in_weight, in_bias, heads)
        size, batch, _, depth, length = q.shape
        scores = k.mT @ (q * depth**-0.5)
        bias = _bias(padding, mask, scores)
        live = None
        if bias is not None:
            live = bias.amax(-2, keepdim=True) > -math.inf  # a query that sees no key gives zeros
            scores = scores + torch.where(live, bias, 0)
        weights = scores.softmax(-2)
    dropped = keyed(F.dropout, 1, "p", axis, axis.wrap(weights.mT), rate if options["training"] else 0.0)
    weights = axis.unwrap(dropped).mT
    with outside_vmap():
        mixed = v @ weights if live is None else (v @ weights) * live
        result = affine(out_weight, mixed.permute(0, 2, 3, 1, 4).reshape(size, width, -1), out_bias)
        result = result.view(size, -1, batch, length).permute(0, 3, 2, 1)
    return axis.wrap(result), None


def _fits(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, padding: Any, mask: Any) -> bool:
    """Whether the shapes and types are valid. Any others are left to PyTorch's own checks."""
    if query.dim() != 3 or key.shape != value.shape or key.shape[1:] != query.shape[1:] or query.shape[2] != width:
        return False
    batch = query.shape[1]
    pairs = (len(query), len(key))
    return (
        all(each is None or each.dtype == torch.bool or each.is_floating_point() for each in (padding, mask))
        and (padding is None or padding.shape == (batch, len(key)))
        and (mask is None or mask.shape in (pairs, (batch * heads, *pairs)))
        and min(query.numel(), key.numel()) > 0
    )


def _projected(inputs: list[Tensor], weight: Tensor, bias: Tensor | None, heads: int) -> list[Tensor]:
    """Queries, keys and values, each `[particles, batch, heads, depth, positions]`."""
    results: list[Tensor] = []
    biases = [None] * len(inputs) if bias is None else bias.chunk(len(inputs), 1)
    for input, own_weight, own_bias in zip(inputs, weight.chunk(len(inputs), 1), biases, strict=True):
        size, length, batch, width = input.shape
        joined = affine(own_weight, input.transpose(1, 2).reshape(size, -1, width).mT, own_bias)
        parts = joined.view(size, -1, heads, width // heads, batch, length).unbind(1)
        results += [each.permute(0, 3, 1, 2, 4).contiguous() for each in parts]
    return results


def _bias(padding: Tensor | None, mask: Tensor | None, scores: Tensor) -> Tensor | None:
    """What the masks add to the scores."""
    parts = [] if padding is None else [padding[:, :, None, :, None]]
    if mask is not None:
        parts.append((mask[:, None, None] if mask.dim() == 3 else mask.unflatten(1, scores.shape[1:3])).mT)
    parts = [torch.where(each, -math.inf, 0.0) if each.dtype == torch.bool else each for each in parts]
    return sum(parts[1:], parts[0]).to(scores.dtype) if parts else None
