"""Gives a model that was built again what the user did to the one that they passed."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from inspect import getmembers_static
from typing import Any, TypeVar

import torch

from lightning_particles.population.keys import derive
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search import provenance
from lightning_particles.search.factory import OTHER_FORM, ModelFactory, Recipe, common_value
from lightning_particles.search.snapshots import ATTRIBUTE, LAYER, differing, hooks_of, snapshot

T = TypeVar("T")


class AttributeEdits:
    """What the user did to a model's attributes and frozen layers, found by comparing it with an `unedited` one.

    An argument that was not saved shows here too, since the unedited model has its default.
    """

    def __init__(self, model: Any, unedited: Any) -> None:
        self._start = attributes.changes(unedited, {})
        cached = [name for name, each in getmembers_static(type(model)) if isinstance(each, cached_property)]
        self._edits = {
            path: each for path, each in attributes.changes(model, self._start).items() if path not in cached
        }
        usual = {name: each.requires_grad for name, each in unedited.named_parameters()}
        self._flags = {
            name: each.requires_grad if each.requires_grad != usual.get(name, each.requires_grad) else None
            for name, each in model.named_parameters()
        }

    def apply(self, module: Any, assigned: Collection[str] = ()) -> list[str]:
        """Return the paths that are left out, since searched values have changed them too."""
        for name, parameter in module.named_parameters():
            if (flag := counterpart(name, self._flags)) is not None:
                parameter.requires_grad_(flag)
        if not self._edits:
            return []
        start = self._start
        searched = attributes.without_modes(attributes.changes(module, start)).keys() | set(assigned)
        edits = {path: value for path, value in self._edits.items() if path not in searched}
        # An argument that was not saved has its default in the layers that only this model has.
        known = {path: edits.get(path, ABSENT) for path in start}
        added = {path: counterpart(path, known) for path in searched - start.keys() - set(assigned)}
        edits |= {path: value for path, value in added.items() if type(value) in (bool, int, float, str)}
        attributes.assign(module, edits, module.device)
        kinds = set(map(_without_numbers, self._edits))
        unclear = [path for path, value in added.items() if value is None and _without_numbers(path) in kinds]
        return sorted([*(self._edits.keys() & searched - set(assigned)), *unclear])


class UserEdits:
    """Finds the edits by comparing the user's model with a new one, built from the arguments that it was `given`.

    Args:
        extra_writes: Says how much more often the model's tensors have been written than a new module's.
    """

    def __init__(
        self, factory: ModelFactory, given: Mapping[str, Any], extra_writes: Callable[[Any], dict[str, int]]
    ) -> None:
        self._factory = factory
        self._model = factory.module
        self._given = given
        self._extra_writes = extra_writes
        self._warned = False

    @cached_property
    def _unedited(self) -> Any:
        return self._factory.construct(self._given)

    @cached_property
    def _attribute_edits(self) -> AttributeEdits:
        return AttributeEdits(self._model, self._unedited)

    @cached_property
    def _edited_weights(self) -> tuple[list[str], set[str]]:
        """The tensors that are the user's work, and those that may be."""
        new = self._unedited
        extra = self._extra_writes(new)
        if not self._factory.is_instance:
            return [name for name, count in extra.items() if count > 0], set()
        random = provenance.drawn(new, self._factory.construct({}, derive(self._factory.key, "other")))
        return provenance.edited(self._model, extra, new, random), provenance.doubtful(extra, new, random)

    def apply(self, module: Any, recipe: Recipe, with_weights: bool) -> None:
        """Copy frozen layers, edited attributes and, if asked, the tensors that the user loaded or set."""
        if not recipe.arguments:  # the module is a copy of the user's, and has them all
            return
        left_out = self._attribute_edits.apply(module, recipe.attributes)
        if with_weights:
            self._check_hooks()
            self._check_arguments(module, recipe, left_out)
            self._copy_weights(module, recipe)

    def _check_arguments(self, module: Any, recipe: Recipe, left_out: list[str]) -> None:
        """Refuse if the model differs from a new one in a way that does not carry over."""
        constructor, kind = self._factory.constructor, type(self._model).__name__
        if constructor is None or not self._factory.is_instance:
            return
        searched = {items.split(path)[0] for path in recipe.arguments}
        unsaved = [name for name in constructor.arguments if name not in constructor.given and name not in searched]
        values = attributes.values(module)
        lost = [
            path for path in left_out if not any(values.get(path, ABSENT) is each for each in recipe.arguments.values())
        ]
        if unsaved and (lost := lost or self._not_carried):
            raise ValueError(
                f"search builds {kind} again, which would lose what you passed for {' or '.join(map(repr, unsaved))}: "
                f"with the default, {lost[0]!r} is another. Call save_hyperparameters() in its __init__, "
                f"or {OTHER_FORM}."
            )

    @cached_property
    def _not_carried(self) -> list[str]:
        """The attributes and layers that are not the model's even in a build with its arguments and edits."""
        again = self._factory.light_copy(self._unedited)
        self._attribute_edits.apply(again)
        ours, theirs = (snapshot(each, Optimization()) for each in (self._model, again))
        return sorted(key[1] for key in differing(ours, theirs) if key[0] in (ATTRIBUTE, LAYER))

    @torch.no_grad()
    def _copy_weights(self, module: Any, recipe: Recipe) -> None:
        sources, targets = (dict(named_tensors(each)) for each in (self._model, module))
        edited, doubtful = self._edited_weights
        affected = provenance.drawn(self._unedited, module)
        values = ", ".join(f"{path}={value!r}" for path, value in recipe.arguments.items())
        building = f"search builds {type(module).__name__} again with {values}, which"
        for name, source in sources.items():
            if name in targets and targets[name].shape == source.shape:
                if name in edited or name in doubtful or name not in affected:
                    targets[name].copy_(source)
            elif name in edited:
                raise ValueError(
                    f"{building} would lose the weights that you loaded or set in {name!r}; {OTHER_FORM}, with the "
                    "weights that fit loaded."
                )
            elif name in doubtful and not self._warned:
                self._warned = True
                rank_zero_warn(
                    f"{building} draws new weights for {name!r}. The model is a copy, so there is no telling whether "
                    f"you trained those; if you did, {OTHER_FORM}."
                )

    def _check_hooks(self) -> None:
        unedited = dict(self._unedited.named_modules())
        for name, layer in self._model.named_modules():
            if name in unedited and _count_hooks(layer) > _count_hooks(unedited[name]):
                raise ValueError(
                    f"search builds {type(self._model).__name__} again, which would lose the hook that you registered "
                    f"on {name or 'the model'!r} or its parameters; {OTHER_FORM}, with the hook registered."
                )


def _count_hooks(layer: Any) -> int:
    tables = (*pytorch.forward_hooks(layer), *pytorch.backward_hooks(layer), *map(hooks_of, layer.parameters(False)))
    return sum(map(len, tables))


def counterpart(name: str, table: Mapping[str, T]) -> T | None:
    """The entry of that name or, for a layer that only a deeper model has, what all those that are like it agree on."""
    if name in table:
        return table[name]
    kind = _without_numbers(name)
    return common_value([value for key, value in table.items() if _without_numbers(key) == kind])


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)
