"""Tells weights that the user loaded, trained or set from those that a constructor drew."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import as_real
from lightning_particles.replica.attributes import same
from lightning_particles.runtime import pytorch

# Two samples of one distribution are further apart than this about once in 10^7 (Kolmogorov and Smirnov).
_APART, _SAMPLE = 3.0, 1 << 16


def writes(module: nn.Module) -> dict[str, int]:
    """How often each tensor has been written in place. A copy starts to count anew."""
    return {name: pytorch.version(tensor) for name, tensor in named_tensors(module)}


def drawn(one: nn.Module, other: nn.Module) -> set[str]:
    """The tensors in which two new modules differ."""
    theirs = dict(named_tensors(other))
    return {name for name, tensor in named_tensors(one) if name in theirs and not same(tensor.data, theirs[name].data)}


def edited(module: nn.Module, counts: Mapping[str, int], new: nn.Module, random: set[str]) -> list[str]:
    """The tensors of a module, written `counts` times, that cannot have come about as those of a `new` one did."""
    fresh, fresh_counts = dict(named_tensors(new)), writes(new)

    def is_new(name: str, tensor: Tensor) -> bool:
        if name not in fresh or fresh[name].shape != tensor.shape:
            return False
        if name not in random:
            return same(tensor.data, fresh[name].data.to(tensor))
        return counts.get(name, 0) <= fresh_counts[name] and _alike(tensor, fresh[name])

    return [name for name, tensor in named_tensors(module) if not is_new(name, tensor)]


def _alike(one: Tensor, other: Tensor) -> bool:
    first, second = (as_real(each.detach()).flatten()[:_SAMPLE].cpu().double().sort().values for each in (one, other))
    gaps = torch.searchsorted(first, first, right=True) - torch.searchsorted(second, first, right=True)
    return float(gaps.abs().max()) <= _APART * (2 * len(first)) ** 0.5
