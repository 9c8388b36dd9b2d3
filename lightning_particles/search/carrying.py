"""Gives a model that was built again what the user did to the one that they passed."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch

from lightning_particles.population.keys import derive
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.search import provenance
from lightning_particles.search.blueprint import OTHER_FORM, Blueprint, Recipe

T = TypeVar("T")


class Carrier:
    """Compares the model with one that its own hyperparameters give.

    Args:
        writes: How often each of the model's tensors has been written.
    """

    def __init__(self, blueprint: Blueprint, writes: Mapping[str, int]) -> None:
        self._blueprint, self._model, self._writes = blueprint, blueprint.module, writes

    @cached_property
    def _again(self) -> Any:
        return self._blueprint.construct({})

    @cached_property
    def _edited(self) -> list[str]:
        other = self._blueprint.construct({}, derive(self._blueprint.key, "other"))
        return provenance.edited(self._model, self._writes, self._again, provenance.drawn(self._again, other))

    def carry(self, module: Any, recipe: Recipe, weights: bool) -> None:
        """Frozen layers, edited attributes and, with `weights`, the tensors that the user loaded or set."""
        if not recipe.arguments or not self._blueprint.is_instance:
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
        attributes.assign(module, edits, module.device)
        sources, targets = (dict(named_tensors(each)) for each in (self._model, module))
        for name in self._edited if weights else ():
            if name not in targets or targets[name].shape != sources[name].shape:
                values = ", ".join(f"{path}={value!r}" for path, value in recipe.arguments.items())
                raise ValueError(
                    f"search builds {type(module).__name__} again with {values}, which would lose the weights that you "
                    f"loaded or set in {name!r}; {OTHER_FORM}, with the weights that fit loaded."
                )
            with torch.no_grad():
                targets[name].copy_(sources[name])


def counterpart(name: str, table: Mapping[str, T]) -> T | None:
    """The entry of that name or, for a layer that only a deeper model has, what all those that are like it agree on."""
    if name in table:
        return table[name]
    alike = [value for key, value in table.items() if re.sub(r"\d+", "", key) == re.sub(r"\d+", "", name)]
    return alike[0] if alike and all(attributes.same(each, alike[0]) for each in alike) else None
