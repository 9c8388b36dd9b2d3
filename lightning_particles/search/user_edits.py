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
from lightning_particles.search.factory import OTHER_FORM, ModelFactory, Recipe

T = TypeVar("T")


class Carrier:
    """Compares the model with one that the arguments that it was `given` build.

    Args:
        extra_writes: Says how much more often the model's tensors have been written than a new module's.
    """

    def __init__(
        self, factory: ModelFactory, given: Mapping[str, Any], extra_writes: Callable[[Any], dict[str, int]]
    ) -> None:
        self._factory, self._model, self._given, self._extra_writes = factory, factory.module, given, extra_writes
        self._warned = False

    @cached_property
    def _again(self) -> Any:
        return self._factory.construct(self._given)

    @cached_property
    def _own_weights(self) -> tuple[list[str], set[str]]:
        """The tensors that are the user's work, and those that may be."""
        again, extra = self._again, self._extra_writes(self._again)
        if not self._factory.is_instance:
            return [name for name, count in extra.items() if count > 0], set()
        random = provenance.drawn(again, self._factory.construct({}, derive(self._factory.key, "other")))
        return provenance.edited(self._model, extra, again, random), provenance.doubtful(extra, again, random)

    def carry(self, module: Any, recipe: Recipe, weights: bool) -> None:
        """Frozen layers, edited attributes and, with `weights`, the tensors that the user loaded or set."""
        if not recipe.arguments:
            return
        ours, again = (dict(each.named_parameters()) for each in (self._model, self._again))
        flags = {name: each.requires_grad for name, each in ours.items()}
        flags = {
            name: flag if name in again and flag != again[name].requires_grad else None for name, flag in flags.items()
        }
        for name, parameter in module.named_parameters():
            if (flag := counterpart(name, flags)) is not None:
                parameter.requires_grad_(flag)
        start = attributes.changes(self._again, {})
        searched = attributes.without_modes(attributes.changes(module, start)).keys() | recipe.attributes.keys()
        edits = {path: value for path, value in attributes.changes(self._model, start).items() if path not in searched}
        # An argument that was not saved has its default in the layers that only this model has.
        known = {path: edits.get(path, ABSENT) for path in start}
        added = {path: counterpart(path, known) for path in searched - start.keys() - recipe.attributes.keys()}
        edits |= {path: value for path, value in added.items() if type(value) in (bool, int, float, str)}
        attributes.assign(module, edits, module.device)
        if weights:
            self._check_hooks()
            self._carry_weights(module, ", ".join(f"{path}={value!r}" for path, value in recipe.arguments.items()))

    @torch.no_grad()
    def _carry_weights(self, module: Any, values: str) -> None:
        sources, targets = (dict(named_tensors(each)) for each in (self._model, module))
        (edited, doubtful), affected = self._own_weights, provenance.drawn(self._again, module)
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
        again = dict(self._again.named_modules())
        for name, layer in self._model.named_modules():
            if name in again and _count_hooks(layer) > _count_hooks(again[name]):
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
    alike = [value for key, value in table.items() if re.sub(r"\d+", "", key) == re.sub(r"\d+", "", name)]
    return alike[0] if alike and all(attributes.same(each, alike[0]) for each in alike) else None
