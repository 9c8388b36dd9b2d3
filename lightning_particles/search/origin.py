"""A species' model as the user passed it, and the models that a search or an island makes from that."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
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
from lightning_particles.search.distributions import Distribution
from lightning_particles.search.factory import Constructor, Finish, ModelFactory, Recipe, builder_paths, built_by
from lightning_particles.search.user_edits import Carrier, counterpart


@dataclass(frozen=True)
class Architecture:
    """How a main model was built. Checkpoints hold the fields.

    Attributes:
        fixed: Its values of the names that shape the model.
        values: Those of all the names with which it was built.
        recipe: The fields of the `Recipe` that they came to.
        key: Seeded its constructor.
    """

    species: str
    fixed: dict[str, Any]
    values: dict[str, Any]
    recipe: dict[str, Any]
    key: int


class Origin:
    """Its main model trains, unless a search gives the species other shapes."""

    def __init__(self, species: str, model: Any, search: Mapping[str, Distribution]) -> None:
        self._builder, self._given = None, {}
        if not isinstance(model, MODULES):
            self._builder = builder = Constructor(model, {})
            values = {name: each.samples()[0] for name, each in search.items() if isinstance(each, Distribution)}
            self._given = {path: value for name, value in values.items() for path in builder_paths(builder, name)}
            model = built_by(builder, values, partial(refusals.build_failed, values, builder.name))
        self.main = MainModel(species, model)
        self._writes_at_first = provenance.writes(self.main.module)
        self._writes_before = None if self._builder else provenance.writes(model)

    def factory(self, finish: Finish, key: int) -> ModelFactory:
        return ModelFactory(self.main.module, self._builder, finish, key)

    def _extra_writes(self, new: Any) -> dict[str, int]:
        """Those to the user's own model beyond a new one's, and those to the main model since it was copied."""
        now, usual = provenance.writes(self.main.module), provenance.writes(new)
        before = usual if self._writes_before is None else self._writes_before
        names = now.keys() & usual.keys() & before.keys() & self._writes_at_first.keys()
        return {name: before[name] - usual[name] + max(0, now[name] - self._writes_at_first[name]) for name in names}

    def mains(self, recipes: Mapping[str, Recipe], factory: ModelFactory, with_weights: bool) -> list[MainModel]:
        """One for each name. Without `with_weights`, a checkpoint is about to bring them."""
        carrier, mains, table = Carrier(factory, self._given, self._extra_writes), [], self.main.table
        configs = {name: config.to_dict() for name, config in zip(table.names, table.configs, strict=True)}
        for name, recipe in recipes.items():
            carrier.carry(module := factory.build(recipe), recipe, with_weights)
            mains.append(main := MainModel(name, module))
            main.table.modules = main.table.modules[0], ref(self.main.module), *table.modules[1:]
            for own, config in zip(main.table.names, main.table.configs, strict=True):
                if (saved := counterpart(own, configs)) is not None:
                    config.load_dict(saved)
                    vars(config).update(vars(table.configs[table.names.index(own)]) if own in configs else {})
                    main.table.given[own] = dict(counterpart(own, table.given) or vars(ParamConfig()))
        return mains

    def new_weights(
        self, main: MainModel, recipe: Recipe, factory: ModelFactory
    ) -> Callable[[int], dict[str, Tensor]] | None:
        """Draws other starting weights, by key. None if that would discard any that the user gave the model."""
        trainable = {name for name, each in main.module.named_parameters() if each.requires_grad}

        def reset(key: int) -> Any:
            with keyed(key, main.module.device), torch.no_grad():
                reset_layers(module := plain_copy(main.module), list(trainable))
            return module

        def draw(source: Callable[[int], Any], names: set[str], key: int) -> dict[str, Tensor]:
            return {name: each.detach() for name, each in source(key).named_parameters() if name in names}

        for source in (partial(factory.construct, self._given | recipe.arguments), reset):
            with suppress(Exception):  # it cannot be built again
                one = source(0)
                random = provenance.drawn(one, source(1)) & trainable
                extra = self._extra_writes(one)
                own = {*provenance.edited(main.module, extra, one, random), *provenance.doubtful(extra, one, random)}
                if random and not own & trainable:
                    return partial(draw, source, random)
        return None
