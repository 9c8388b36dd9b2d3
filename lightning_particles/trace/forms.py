"""Nested containers as a program sees them: their tensors, and a fixed form around those."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.replica.attributes import SCALARS
from lightning_particles.runtime import graph
from lightning_particles.runtime.trees import members, with_members
from lightning_particles.trace.tracer import Tracer
from lightning_particles.vmap.batches import stacked
from lightning_particles.vmap.reasons import NotVectorizable


class Template:
    """A tree that a step made, with a gap for each tensor."""

    _tree: Any = None

    def take(self, tree: Any, tracer: Tracer) -> list[Tensor]:
        """Keep the tree's form, and return its tensors."""
        tensors: list[Tensor] = []

        def emptied(part: Any) -> Any:
            if isinstance(part, Tensor):
                tensors.append(part)
                return Tensor
            if (parts := members(part)) is not None:
                return with_members(part, {key: emptied(each) for key, each in parts.items()})
            if not isinstance(part, SCALARS):
                tracer.refuse(f"passes on a {type(part).__name__}", "use tensors and numbers, in lists and dicts")
            return part

        self._tree = emptied(tree)
        return tensors

    def filled(self, tensors: Iterator[Tensor]) -> Any:
        return _filled(self._tree, tensors)


def _filled(tree: Any, tensors: Iterator[Tensor]) -> Any:
    if tree is Tensor:
        return next(tensors)
    if type(tree) is list:
        return [_filled(each, tensors) for each in tree]
    if type(tree) is dict:
        return {key: _filled(each, tensors) for key, each in tree.items()}
    parts = members(tree)
    return tree if parts is None else with_members(tree, {key: _filled(each, tensors) for key, each in parts.items()})


def _other_attributes(batch: Any, parts: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """What an object in a batch holds beside its members, which a step may read too."""
    held = {id(each) for each in parts.values()}
    for name, value in (*graph.attributes(batch).items(), *graph.slots(batch)):
        if isinstance(value, SCALARS):
            yield name, value
        elif id(value) not in held and not (type(value) is dict and held.issuperset(map(id, value.values()))):
            raise NotVectorizable(f"the batch keeps a {type(value).__name__} in {name!r}; make that an item or a field")


def classes_in(batch: Any) -> list[type]:
    return [type(batch), *(each for part in (members(batch) or {}).values() for each in classes_in(part))]


def flattened(batches: Batches, copy: bool = False) -> tuple[Batches, list[Tensor], Any]:
    """The batches as one tree of dense tensors, those tensors, and all else about it."""
    tensors: list[Tensor] = []
    form: list[Any] = []

    def dense(tree: Any) -> Any:
        if type(tree) is Tensor and tree.layout is torch.strided and not tree.requires_grad:
            tensors.append(tree.clone(memory_format=torch.contiguous_format) if copy else tree.contiguous())
            form.append((tree.shape, tree.dtype, tree.device))
            return tensors[-1]
        if isinstance(tree, SCALARS):
            form.append((type(tree), tree))
            return tree
        if (parts := members(tree)) is None:
            raise NotVectorizable(f"the batch holds a {type(tree).__name__}; use plain tensors, in lists and dicts")
        form.append((type(tree), *parts))
        if type(tree) not in (list, tuple, dict):
            form.extend(_other_attributes(tree, parts))
        return with_members(tree, {key: dense(part) for key, part in parts.items()})

    own = batches.stacked if batches.separate is None else stacked(batches)
    is_shared = own is None
    batches = Batches(dense(batches.shared)) if is_shared else Batches(stacked=dense(own))
    return batches, tensors, (is_shared, *form)
