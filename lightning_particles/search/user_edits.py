"""Gives a model that was built again what the user did to the one that they passed."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch

from lightning_particles.population.keys import derive
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.packing import ABSENT
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search import provenance
from lightning_particles.search.factory import OTHER_FORM, ModelFactory, Recipe, common_value

T = TypeVar("T")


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
        self._copy_requires_grad(module)
        self._copy_attributes(module, recipe)
        if with_weights:
            self._check_hooks()
            self._copy_weights(module, recipe)

    def _copy_requires_grad(self, module: Any) -> None:
        usual = {name: each.requires_grad for name, each in self._unedited.named_parameters()}
        flags: dict[str, bool | None] = {}
        for name, parameter in self._model.named_parameters():
            is_edited = name in usual and parameter.requires_grad != usual[name]
            flags[name] = parameter.requires_grad if is_edited else None
        for name, parameter in module.named_parameters():
            flag = counterpart(name, flags)
            if flag is not None:
                parameter.requires_grad_(flag)

    def _copy_attributes(self, module: Any, recipe: Recipe) -> None:
        start = attributes.changes(self._unedited, {})
        searched = attributes.without_modes(attributes.changes(module, start)).keys() | recipe.attributes.keys()
        edits = {path: value for path, value in attributes.changes(self._model, start).items() if path not in searched}
        # An argument that was not saved has its default in the layers that only this model has.
        known = {path: edits.get(path, ABSENT) for path in start}
        added = {path: counterpart(path, known) for path in searched - start.keys() - recipe.attributes.keys()}
        edits |= {path: value for path, value in added.items() if type(value) in (bool, int, float, str)}
        attributes.assign(module, edits, module.device)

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
                    f"on {name or 'the model'!r}; {OTHER_FORM}, with the hook registered."
                )


def _count_hooks(layer: Any) -> int:
    return sum(map(len, (*pytorch.forward_hooks(layer), *pytorch.backward_hooks(layer))))


def counterpart(name: str, table: Mapping[str, T]) -> T | None:
    """The entry of that name or, for a layer that only a deeper model has, what all those that are like it agree on."""
    if name in table:
        return table[name]
    without_numbers = re.sub(r"\d+", "", name)
    return common_value([value for key, value in table.items() if re.sub(r"\d+", "", key) == without_numbers])
