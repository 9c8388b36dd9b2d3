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
# So many entries within a bound are no accident.
_ENOUGH = 256


def writes(module: nn.Module) -> dict[str, int]:
    """How often each tensor has been written in place. A copy starts to count anew."""
    return {name: pytorch.version(tensor) for name, tensor in named_tensors(module)}


def drawn(one: nn.Module, other: nn.Module) -> set[str]:
    """The tensors in which two new modules differ."""
    theirs = dict(named_tensors(other))
    return {name for name, tensor in named_tensors(one) if name in theirs and not same(tensor.data, theirs[name].data)}


def edited(module: nn.Module, extra: Mapping[str, int], new: nn.Module, random: set[str]) -> list[str]:
    """The tensors of a module that cannot have come about as those of a `new` one did, of which some are `random`.

    `extra` says how much more often each was written.
    """
    fresh = dict(named_tensors(new))

    def is_new(name: str, tensor: Tensor) -> bool:
        if name not in fresh or fresh[name].shape != tensor.shape:
            return False
        if name not in random:
            return same(tensor.data, fresh[name].data.to(tensor))
        crossed = _fills_bound(fresh[name]) and not _is_within_bound(tensor)
        return extra.get(name, 0) <= 0 and not crossed and _alike(tensor, fresh[name])

    return [name for name, tensor in named_tensors(module) if not is_new(name, tensor)]


def doubtful(extra: Mapping[str, int], new: nn.Module, random: set[str]) -> set[str]:
    """The tensors that are copies, and so count no writes, in a model where `edited` might miss a little training."""
    trainable = {name: each for name, each in new.named_parameters() if each.requires_grad}
    bounded = any(_fills_bound(each) for each in trainable.values())
    shows_training = bounded or any(name not in random for name in trainable)
    if shows_training:
        return set()
    return {name for name in random if extra.get(name, 0) < 0}


def _is_within_bound(weight: Tensor) -> bool:
    """PyTorch usually draws a weight within 1 / sqrt(fan-in). The first steps take some entries beyond that."""
    return weight.dim() > 1 and float(weight.detach().abs().max()) <= 1.001 * weight[0].numel() ** -0.5


def _fills_bound(weight: Tensor) -> bool:
    """Whether the weight fills that bound evenly, as opposed to lying within it by chance."""
    if weight.numel() < _ENOUGH or not _is_within_bound(weight):
        return False
    return float(weight.detach().abs().float().mean()) > 0.42 * weight[0].numel() ** -0.5


def _alike(one: Tensor, other: Tensor) -> bool:
    """Whether the entries of both may come from one distribution."""
    first, second = (as_real(each.detach()).flatten()[:_SAMPLE].cpu().double().sort().values for each in (one, other))
    gaps = torch.searchsorted(first, first, right=True) - torch.searchsorted(second, first, right=True)
    return float(gaps.abs().max()) <= _APART * (2 * len(first)) ** 0.5
