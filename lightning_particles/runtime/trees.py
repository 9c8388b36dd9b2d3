"""Nested containers of tensors, such as batches. Unlike the objects of `graph`, these can be rebuilt."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.runtime.graph import SCALARS
from lightning_particles.runtime.pytorch import tree_map_only


def is_flat(tree: Any) -> bool:
    """Whether this is a plain sequence of tensors, as most batches are. Those need no walk through a tree."""
    return type(tree) in (list, tuple) and all(isinstance(each, Tensor) for each in tree)


def members(tree: Any) -> dict[Any, Any] | None:
    """The items of a sequence or mapping, or the fields of a dataclass. None for anything else."""
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        return dict(enumerate(tree))
    if isinstance(tree, MutableMapping):
        return dict(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree) if hasattr(tree, each.name)}
    return None


def with_members(tree: Any, new: dict[Any, Any]) -> Any:
    """A copy of the container with these members in place of its own."""
    if isinstance(tree, tuple):
        return tree._make(new.values()) if hasattr(tree, "_make") else type(tree)(new.values())
    result = shallow_copy(tree)
    for key, value in new.items():
        if isinstance(tree, list | MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if is_flat(tree):
        return type(tree)(map(function, tree))
    if type(tree) in SCALARS:
        return tree
    parts = members(tree)
    if parts is None:
        return tree
    return with_members(tree, {key: map_tensors(function, part) for key, part in parts.items()})


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    # This runs on the arguments of single operators, so the usual containers skip `members`.
    kind = type(tree)
    if kind is tuple or kind is list:
        parts = tree
    elif kind is dict:
        parts = tree.values()
    elif kind in SCALARS:
        return []
    else:
        parts = (members(tree) or {}).values()
    found = []
    for part in parts:
        found += tensors_in(part)
    return found


def zip_trees(join: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    """One tree that has `join(leaves)` at each place. Where the structures differ, the subtrees are the leaves."""
    first = trees[0]
    parts = None if isinstance(first, Tensor) else members(first)
    if parts is None:
        return join(trees)
    columns = [members(each) if type(each) is type(first) else None for each in trees]
    if any(each is None or each.keys() != parts.keys() for each in columns):
        return join(trees)
    return with_members(first, {key: zip_trees(join, [each[key] for each in columns if each]) for key in parts})


def fresh(batch: Any) -> Any:
    """A copy for one reader, since steps pop keys and scale inputs in place."""
    return map_tensors(torch.clone, batch)


def on_cpu(tree: Any, copy: bool = False) -> Any:
    """Without `copy`, tensors that are on the CPU stay views. NumPy numbers become Python's."""
    # A save walks a tree for each particle, and PyTorch's walk takes ten times as long for the usual containers.
    kind = type(tree)
    if kind in SCALARS:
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


def take_out(tree: Any, smallest_bytes: int = 0) -> tuple[Any, list[Tensor]]:
    """An outline of the tree that can be stored or sent without its dense tensors from that size on, and those."""
    tensors: list[Tensor] = []
    are_taken: list[bool] = []

    def take(tensor: Tensor) -> Tensor:
        is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_quantized
        is_dense = is_dense and not (tensor.is_meta or tensor.is_nested)
        are_taken.append(is_dense and tensor.nbytes >= smallest_bytes)
        if not are_taken[-1]:
            return tensor.clone() if is_dense else tensor  # a view would bring its whole storage
        tensors.append(tensor.detach().resolve_conj().resolve_neg())
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return (map_tensors(take, tree), are_taken), tensors


def put_back(outline: Any, given: Iterator[Tensor] | None = None) -> tuple[Any, list[Tensor]]:
    """The tree of an outline from `take_out`, and its tensors. Unless given, they are new and have yet to be filled."""
    tensors: list[Tensor] = []
    tree, are_taken = outline[0], iter(outline[1])

    def put(tensor: Tensor) -> Tensor:
        if not next(are_taken):
            return tensor
        tensors.append(next(given) if given else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        return tensors[-1]

    return map_tensors(put, tree), tensors


def as_python(value: Any) -> Any:
    """Any mapping or list as a plain one. Hydra passes OmegaConf's, and has made those of dataclasses too."""
    if type(value).__module__.startswith("omegaconf."):
        return sys.modules["omegaconf"].OmegaConf.to_object(value)
    if isinstance(value, Mapping):
        return {key: as_python(item) for key, item in value.items()}
    return [as_python(item) for item in value] if isinstance(value, MutableSequence) else value
