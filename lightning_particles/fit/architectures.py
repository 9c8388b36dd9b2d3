"""Before a fit: the main models, islands and search spaces that the settings ask for."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from lightning_particles.fit import layout
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.state import SwarmState
from lightning_particles.population.keys import derive
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.trainer_proxy import TrainerProxy, detach_proxy
from lightning_particles.runtime.lightning import Trainer, overrides
from lightning_particles.runtime.patches import alone, as_rank_zero
from lightning_particles.runtime.process import console
from lightning_particles.search import readers
from lightning_particles.search.analysis import Analysis, ArchitecturePlan
from lightning_particles.search.architectures import combinations
from lightning_particles.search.factory import ModelFactory, Recipe
from lightning_particles.search.source import Architecture
from lightning_particles.search.space import SearchSpace

# What a trial of `configure_optimizers` is told, unless the model's code shows that it needs the real number.
_SOME_STEPS = 100_000
_STEPS = "estimated_stepping_batches"


def set_up(trainer: Trainer | None, stage: str, module: Any) -> None:
    """Run the hooks in which a new module may build its layers."""
    if trainer is not None and (overrides(module, "setup") or overrides(module, "configure_model")):
        TrainerProxy(trainer, module, False, trial=True)
        with alone(trainer), as_rank_zero(False):
            try:
                module.setup(stage)
            except AttributeError:  # it reads what this hook left on the module
                module.prepare_data()
                module.setup(stage)
            module.configure_model()
        detach_proxy(module)


def plan(state: SwarmState, feed: Feed) -> dict[str, SearchSpace]:
    """The search space of each main model."""
    settings, spaces = state.settings, dict[str, SearchSpace]()
    for species in state.sources:
        if settings.search:
            spaces |= _analyse(state, species, feed)
        else:
            spaces |= {name: _space(state, name, {}) for name in state.groups_of(species)}
        own, wanted = state.results_of(species), (settings.particles[species], settings.islands)
        if feed.resumed and not layout.is_arranged(own, *wanted):
            raise ValueError(f"The checkpoint has other islands than islands={settings.islands}; resume as before.")
        if not feed.resumed:
            own = [each for each in own if each.count]
            for result in own:
                result.compared_cost = None
        if not layout.is_arranged(own, *wanted):
            own = layout.arrange(species, state.groups_of(species), *wanted, own)
        if not feed.resumed:
            settings.check_team_size(species, [each.count for each in own])
            for result in own:
                result.teams = result.count // settings.team_size if settings.team_size else None
        state.set_results(species, own)
    return spaces


def new_weights(state: SwarmState, feed: Feed) -> dict[str, Callable[[int], dict[str, Tensor]]]:
    """For each main model whose islands can start apart: other starts, by key."""
    settings, found = state.settings, {}
    if settings.init != "perturb" or state.scored:
        return {}
    for name, main in state.mains.items():
        if len(own := [each for each in state.results if each.group == name]) > 1:
            species, architecture = own[0].species, state.architectures.get(name)
            recipe = Recipe(**architecture.recipe) if architecture else Recipe()
            if draw := state.sources[species].new_weights(main, recipe, _factory(state, species, feed)):
                found[name] = draw
            elif feed.world.rank == 0:
                console.info(f"The islands of {name!r} all start around your weights, which may be trained ones.")
    return found


def _factory(state: SwarmState, species: str, feed: Feed) -> ModelFactory:
    finish = partial(set_up, feed.trainer, "fit")
    return state.sources[species].factory(finish, derive(feed.seed, "shape", species))


def _analyse(state: SwarmState, species: str, feed: Feed) -> dict[str, SearchSpace]:
    settings, source, trainer = state.settings, state.sources[species], feed.trainer
    source.main.show_start()
    factory, names = _factory(state, species, feed), state.groups_of(species)
    optimize = optimizer_trial(trainer, source.main.module) if settings.gradient else lambda module: Optimization()
    given = [ArchitecturePlan(each.fixed, each.values) for name in names if (each := state.architectures.get(name))]
    # A checkpoint's particles are what they are, even if they would be given architectures today.
    given = given or ([ArchitecturePlan({}, None)] if feed.resumed else [])
    with alone(trainer), as_rank_zero(feed.world.rank == 0):
        analysis = Analysis(factory, settings.search, optimize, trainer.datamodule)  # type: ignore[attr-defined]
        found = analysis.plan(settings.particles[species], factory.key, given)
    if not given and found[0].values is not None:
        names = [f"{species}#{number}" for number in range(len(found))]
        recipes = {name: factory.make(each.values or {})[1] for name, each in zip(names, found, strict=True)}
        architectures = [
            Architecture(species, each.fixed, each.values or {}, asdict(recipe), factory.key)
            for each, recipe in zip(found, recipes.values(), strict=True)
        ]
        mains = source.mains(recipes, factory, with_weights=True)
        for main in mains:
            main.module.to(feed.world.device)
        state.set_mains(species, mains, architectures)
        state.set_results(species, layout.arrange(species, names, settings.particles[species], settings.islands))
        if feed.world.rank == 0 and found[0].fixed:
            console.info(
                _describe(species, found, combinations({name: settings.search[name] for name in found[0].fixed}))
            )
    return {name: _space(state, name, each.bindings) for name, each in zip(names, found, strict=True)}


def _space(state: SwarmState, main: str, bindings: dict[str, Any]) -> SearchSpace:
    architecture = state.architectures.get(main)
    state.mains[main].from_arguments = [path for each in bindings.values() if each.built for path in each.paths]
    fixed, assigned = (architecture.fixed, architecture.recipe["attributes"]) if architecture else ({}, {})
    return SearchSpace(state.settings.search, bindings, fixed, assigned)


def optimizer_trial(trainer: Trainer, model: Any) -> Callable[[Any], Optimization]:
    """Gives the optimizers of a module like this one, silently. This is collective, since counting steps is."""
    steps = getattr(trainer, _STEPS) if readers.methods_naming(model, [_STEPS], bool) else _SOME_STEPS

    def optimize(module: Any) -> Optimization:
        setattr(TrainerProxy(trainer, module, False, trial=True), _STEPS, steps)
        with as_rank_zero(False):
            return Optimization.of(module)

    return optimize


def _describe(species: str, found: list[ArchitecturePlan], possible: float) -> str:
    listed = "; ".join(
        f"#{number} "
        + ", ".join(
            f"{name}={value:.4g}" if type(value) is float else f"{name}={value!r}" for name, value in each.fixed.items()
        )
        for number, each in enumerate(found)
    )
    rest = "" if len(found) >= possible else " More particles would try more of them."
    return f"The architectures of {species!r} are {listed}.{rest}"
