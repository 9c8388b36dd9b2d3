"""Packed sequences. Their shapes depend on the lengths, so here they stay padded, and only torch's own code sees them.

`data` is `[time * batch, features]`, and `batch_sizes` has the first step's alone.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import pack_padded, pad_packed
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.reasons import Refused


def sealed(axis: Axis, padded: Tensor, lengths: Tensor) -> Tensor:
    """The `data` that stands for these sequences, which are `[time, batch, ...]`."""
    data = padded.flatten(0, 1)
    axis.packed[id(data)] = data, lengths
    return data


def unsealed(axis: Axis, data: Tensor) -> tuple[Tensor, Tensor]:
    """The padded sequences, and their lengths."""
    if id(data) not in axis.packed:
        raise Refused("uses a PackedSequence that it did not pack itself", "call pack_padded_sequence in the step")
    lengths = axis.packed[id(data)][1]
    return data.unflatten(0, (-1, len(lengths))), lengths


def live_steps(padded: Tensor, lengths: Tensor) -> Tensor:
    """Where the sequences have not yet ended, in a shape that broadcasts with them."""
    steps = torch.arange(len(padded), device=padded.device).unsqueeze(1)
    return (steps < lengths.to(padded.device)).reshape(*padded.shape[:2], *[1] * (padded.dim() - 2))


def _sample(op: Any, random: Any) -> Tensor:
    packed = torch.nn.utils.rnn.pack_padded_sequence(random(4, 2, 3), random(2, 3).argmax(1) + 1, enforce_sorted=False)
    return torch.nn.utils.rnn.pad_packed_sequence(packed, padding_value=2.0, total_length=5)[0]


@lowers(pack_padded, sample=_sample)
def _pack(axis: Axis, input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    padded = input.transpose(0, 1) if batch_first else input
    fits = lengths.is_cpu and lengths.shape == padded.shape[1:2] and padded.numel() > 0
    if not (fits and axis.unwrap(_in_order(lengths, len(padded))).all()):
        raise Refused("packs sequences by lengths that do not fit them")
    batch_sizes = torch.tensor([len(lengths)], device="cpu")
    axis.packed[id(batch_sizes)] = batch_sizes, lengths
    return sealed(axis, torch.where(live_steps(padded, lengths), padded, 0), lengths), batch_sizes


def _in_order(lengths: Tensor, most: int) -> Tensor:
    return (lengths[:-1] >= lengths[1:]).all() & (lengths[-1] > 0) & (lengths[0] <= most)


@lowers(pad_packed, sample=_sample)
def _pad(axis: Axis, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int) -> Any:
    padded, lengths = unsealed(axis, data)
    longest = axis.unwrap(lengths)[:, 0]
    if total_length == len(batch_sizes):  # none was given
        total_length = int(longest.min())
    if total_length < len(padded) and longest.max() > total_length:
        raise Refused("pads sequences whose longest differs between particles", "pass total_length")
    padded = torch.where(live_steps(padded, lengths), padded, value)[:total_length]
    if missing := total_length - len(padded):
        padded = torch.cat([padded, padded.new_full((missing, *padded.shape[1:]), value)])
    if batch_first:
        padded = padded.transpose(0, 1)
    return padded, lengths.clone()
