"""A species' model as the user passed it, and the models that a search or an island makes from that."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from lightning_particles.particles import ParamConfig
from lightning_particles.population.keys import keyed
from lightning_particles.population.start import reset_layers
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.trainer_proxy import plain_copy
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search import provenance, refusals
from lightning_particles.search.architectures import spares
from lightning_particles.search.distributions import Distribution, as_given
from lightning_particles.search.factory import Constructor, Finish, ModelFactory, Recipe, built_by
from lightning_particles.search.user_edits import UserEdits, counterpart


@dataclass(frozen=True)
class Architecture:
    """How a main model was built. Checkpoints hold the fields.

    Attributes:
        fixed: Its values of the names that set the architecture.
        values: The values of all the names with which it was built.
        recipe: The fields of the `Recipe` that they came to.
        key: Seeded its constructor.
    """

    species: str
    fixed: dict[str, Any]
    values: dict[str, Any]
    recipe: dict[str, Any]
    key: int


class SourceModel:
    """A species' model as it was passed. Its `main` model trains, unless a search builds other architectures."""

    def __init__(self, species: str, model: Any, search: Mapping[str, Distribution]) -> None:
        self._constructor: Constructor | None = None
        self._given: dict[str, Any] = {}
        if not isinstance(model, MODULES):
            self._constructor = Constructor(model, {})
            model, self._given = _first_model(self._constructor, search)
        self._search = search
        self.main = MainModel(species, model)
        self._writes_at_first = provenance.writes(self.main.module)
        self._writes_before = None if self._constructor else provenance.writes(model)

    def factory(self, finish: Finish, key: int) -> ModelFactory:
        return ModelFactory(self.main.module, self._constructor, finish, key, self._search, self._given)

    def _extra_writes(self, new: Any) -> dict[str, int]:
        """For each tensor: the user's writes beyond those of a `new` model, plus those to the main model since."""
        now, usual = provenance.writes(self.main.module), provenance.writes(new)
        before = usual if self._writes_before is None else self._writes_before
        names = now.keys() & usual.keys() & before.keys() & self._writes_at_first.keys()
        return {name: before[name] - usual[name] + max(0, now[name] - self._writes_at_first[name]) for name in names}

    def mains(self, recipes: Mapping[str, Recipe], factory: ModelFactory, with_weights: bool) -> list[MainModel]:
        """One for each name. Without `with_weights`, a checkpoint is about to bring them."""
        edits = UserEdits(factory, self._given, self._extra_writes)
        mains = []
        for name, recipe in recipes.items():
            module = factory.build(recipe)
            edits.apply(module, recipe, with_weights)
            main = MainModel(name, module)
            self._copy_configs(main)
            mains.append(main)
        return mains

    def _copy_configs(self, main: MainModel) -> None:
        """Give another architecture's parameters the configs of their counterparts in this model."""
        source, target = self.main.table, main.table
        configs = dict(zip(source.names, source.configs, strict=True))
        as_dicts = {name: config.to_dict() for name, config in configs.items()}
        target.modules = target.modules[0], ref(self.main.module), *source.modules[1:]
        for name, config in zip(target.names, target.configs, strict=True):
            saved = counterpart(name, as_dicts)
            if saved is None:
                continue
            config.load_dict(saved)
            if name in configs:
                # A config keeps the user's tags as attributes, and `to_dict` gives only plain data.
                vars(config).update(vars(configs[name]))
            target.given[name] = dict(counterpart(name, source.given) or vars(ParamConfig()))

    def new_weights(
        self, main: MainModel, recipe: Recipe, factory: ModelFactory
    ) -> Callable[[int], dict[str, Tensor]] | None:
        """Draws other starting weights, by key. None if that would discard any that the user gave the model."""
        trainable = {name for name, each in main.module.named_parameters() if each.requires_grad}

        def reset(key: int) -> Any:
            with keyed(key, main.module.device), torch.no_grad():
                module = plain_copy(main.module)
                reset_layers(module, list(trainable))
            return module

        def draw(source: Callable[[int], Any], names: set[str], key: int) -> dict[str, Tensor]:
            return {name: each.detach() for name, each in source(key).named_parameters() if name in names}

        for source in (partial(factory.construct, self._given | recipe.arguments), reset):
            with suppress(Exception):  # it cannot be built again
                one = source(0)
                random = provenance.drawn(one, source(1)) & trainable
                extra = self._extra_writes(one)
                edited = set(provenance.edited(main.module, extra, one, random))
                edited |= provenance.doubtful(extra, one, random)
                if random and not edited & trainable:
                    return partial(draw, source, random)
        return None


def _first_model(constructor: Constructor, search: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A model with some values of the search that it takes, and those as its arguments."""
    ranges = {name: each for name, each in search.items() if isinstance(each, Distribution)}
    usual = {name: each.samples()[0] for name, each in ranges.items()}
    failures = []
    for values in chain([usual], spares(ranges, 0, [usual])):
        explain = partial(refusals.build_failed, values, constructor.name)
        try:
            return built_by(constructor, as_given(ranges, values), explain), constructor.arguments_for(values)
        except ValueError as error:
            failures.append(error)
    raise failures[0]
