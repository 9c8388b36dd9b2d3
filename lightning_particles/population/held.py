"""Entries of a weight that the model keeps as they are, and in which no gradient would undo the start's noise."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from lightning_particles.particles import copy_module
from lightning_particles.particles.internals import gradient_hooks
from lightning_particles.population.world import as_real


class Held:
    """Knows from one particle what the model's structure holds, and finds the rest in each particle's values."""

    def __init__(self, module: nn.Module) -> None:
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._masks: dict[str, Tensor] = {}
        found = [(names[id(parameter)], mask) for layer in module.modules() for parameter, mask in _structural(layer)]
        for name, mask in (*found, *_masked_gradients(module)):
            self._masks[name] = self._masks.get(name, mask) | mask
        # Their zeros are where a rotation starts, and no sign of pruning.
        rotations = [layer.get_parameter("original") for layer in module.modules() if _is_orthogonal(layer)]
        self._dense = {names[id(parameter)] for parameter in rotations}

    def of(self, name: str, parameter: Tensor, sparse: bool) -> Tensor | None:
        """A mask over the parameter's real numbers, or None if all are free.

        Args:
            sparse: Whether zeros among other values count as pruned.
        """
        mask = self._masks.get(name)
        if not parameter.sum().isfinite():
            mask = ~parameter.isfinite() if mask is None else mask | ~parameter.isfinite()
        if sparse and name not in self._dense and 0 < int(parameter.count_nonzero()) < parameter.numel():
            zeros = parameter == 0
            if mask is None or not (mask | zeros).all():
                mask = zeros if mask is None else mask | zeros
        if mask is None or not mask.any():
            return None
        return mask[..., None].expand_as(as_real(parameter)) if parameter.is_complex() else mask


def _structural(layer: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
        # A pruned or parametrized table has other names for its weights.
        for parameter in layer.parameters():
            if parameter.shape[:1] == (layer.num_embeddings,):
                mask = torch.zeros_like(parameter, dtype=torch.bool)
                mask[layer.padding_idx] = True
                yield parameter, mask
    elif _is_orthogonal(layer):
        # The diagonal holds signs, which are rounded toward zero.
        original = layer.get_parameter("original")
        mask = torch.zeros_like(original, dtype=torch.bool)
        mask.diagonal(dim1=-2, dim2=-1).fill_(True)
        yield original, mask


def _is_orthogonal(layer: nn.Module) -> bool:
    return isinstance(layer, nn.utils.parametrize.ParametrizationList) and hasattr(layer[0], "orthogonal_map")


def _masked_gradients(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Where a parameter's hooks zero its gradient. They are tried on a copy, since they may keep what they see."""
    if not any("register_hook" in gradient_hooks(parameter) for parameter in module.parameters()):
        return
    for name, parameter in copy_module(module).named_parameters():
        if hooks := gradient_hooks(parameter).get("register_hook"):
            with suppress(Exception):  # a hook may need what only a step provides
                gradient = torch.ones_like(parameter)
                for hook in hooks:
                    edited = hook(gradient)
                    if edited is not None:
                        gradient = edited
                if gradient.any():
                    yield name, gradient == 0
