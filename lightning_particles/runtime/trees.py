"""Nested containers of tensors."""

import sys
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_particles.runtime.pytorch import tree_map_only

_SCALARS = frozenset({bool, int, float, str, type(None)})


def is_flat(tree: Any) -> bool:
    """Whether this is a plain sequence of tensors, as most batches are. Those need no walk through a tree."""
    return type(tree) in (list, tuple) and all(isinstance(each, Tensor) for each in tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return type(tree)(map(function, tree)) if is_flat(tree) else tree_map_only(Tensor, function, tree)


def fresh(batch: Any) -> Any:
    """A copy for one reader, since steps pop keys and scale inputs in place."""
    if is_flat(batch):
        return map_tensors(torch.clone, batch)
    return apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)


def on_cpu(tree: Any, copy: bool = False) -> Any:
    """Without `copy`, tensors that are on the CPU stay views. NumPy numbers become Python's."""
    # A save walks a tree for each particle, and PyTorch's walk takes ten times as long for the usual containers.
    kind = type(tree)
    if kind in _SCALARS:
        return tree
    if kind is dict:
        return {key: on_cpu(value, copy) for key, value in tree.items()}
    if kind is list or kind is tuple:
        return kind([on_cpu(value, copy) for value in tree])
    if isinstance(tree, Tensor):
        return tree.detach() if tree.is_cpu and not copy else tree.detach().to("cpu", copy=copy)
    if isinstance(tree, np.generic):
        return tree.item()
    return tree_map_only((Tensor, np.generic), lambda leaf: on_cpu(leaf, copy), tree)


def as_python(value: Any) -> Any:
    """Any mapping or list as a plain one. Hydra passes OmegaConf's, and has made those of dataclasses too."""
    if type(value).__module__.startswith("omegaconf."):
        return sys.modules["omegaconf"].OmegaConf.to_object(value)
    if isinstance(value, Mapping):
        return {key: as_python(item) for key, item in value.items()}
    return [as_python(item) for item in value] if isinstance(value, MutableSequence) else value
