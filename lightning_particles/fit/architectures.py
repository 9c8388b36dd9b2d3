"""Before a fit: the main models, islands and search spaces that the settings ask for."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from lightning_particles.fit import layout
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.state import Results
from lightning_particles.population.keys import derive
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.trainer_proxy import TrainerProxy, detach_proxy
from lightning_particles.runtime.lightning import Trainer, overrides
from lightning_particles.runtime.patches import alone, as_rank_zero
from lightning_particles.runtime.process import console
from lightning_particles.search import readers
from lightning_particles.search.analysis import Analysis, Shape
from lightning_particles.search.architectures import combinations
from lightning_particles.search.factory import ModelFactory, Recipe
from lightning_particles.search.origin import Architecture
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


def plan(results: Results, feed: Feed) -> dict[str, SearchSpace]:
    """The search space of each main model."""
    settings, spaces = results.settings, dict[str, SearchSpace]()
    for species in results.origins:
        if settings.search:
            spaces |= _analyse(results, species, feed)
        else:
            spaces |= {name: _space(results, name, {}) for name in results.groups_of(species)}
        own, wanted = results.records_of(species), (settings.particles[species], settings.islands)
        if feed.resumed and not layout.is_arranged(own, *wanted):
            raise ValueError(f"The checkpoint has other islands than islands={settings.islands}; resume as before.")
        if not feed.resumed:
            own = [each for each in own if each.count]
            for record in own:
                record.mark = None
        if not layout.is_arranged(own, *wanted):
            own = layout.arrange(species, results.groups_of(species), *wanted, own)
        results.set_records(species, own)
    return spaces


def new_weights(results: Results, feed: Feed) -> dict[str, Callable[[int], dict[str, Tensor]]]:
    """For each main model whose islands can start apart: other starts, by key."""
    settings, found = results.settings, {}
    for name, main in results.mains.items() if settings.init == "perturb" and not results.scored else ():
        if len(own := [each for each in results.records if each.main == name]) > 1:
            species, architecture = own[0].species, results.architectures.get(name)
            recipe = Recipe(**architecture.recipe) if architecture else Recipe()
            if draw := results.origins[species].new_weights(main, recipe, _factory(results, species, feed)):
                found[name] = draw
            elif feed.world.rank == 0:
                console.info(f"The islands of {name!r} all start around your weights, which may be trained ones.")
    return found


def _factory(results: Results, species: str, feed: Feed) -> ModelFactory:
    finish = partial(set_up, feed.trainer, "fit")
    return results.origins[species].factory(finish, derive(feed.seed, "shape", species))


def _analyse(results: Results, species: str, feed: Feed) -> dict[str, SearchSpace]:
    settings, origin, trainer = results.settings, results.origins[species], feed.trainer
    origin.main.show_start()
    factory, names = _factory(results, species, feed), results.groups_of(species)
    optimize = optimizer_trial(trainer, origin.main.module) if settings.gradient else lambda module: Optimization()
    given = [Shape(each.fixed, each.values) for name in names if (each := results.architectures.get(name))]
    # A checkpoint's particles are what they are, even if they would be given shapes today.
    given = given or ([Shape({}, None)] if feed.resumed else [])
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
        mains = origin.mains(recipes, factory, with_weights=True)
        for main in mains:
            main.module.to(feed.world.device)
        results.set_mains(species, mains, architectures)
        results.set_records(species, layout.arrange(species, names, settings.particles[species], settings.islands))
        if feed.world.rank == 0 and found[0].fixed:
            console.info(
                _describe(species, found, combinations({name: settings.search[name] for name in found[0].fixed}))
            )
    return {name: _space(results, name, each.bindings) for name, each in zip(names, found, strict=True)}


def _space(results: Results, main: str, bindings: dict[str, Any]) -> SearchSpace:
    architecture = results.architectures.get(main)
    results.mains[main].from_arguments = [path for each in bindings.values() if each.built for path in each.paths]
    fixed, assigned = (architecture.fixed, architecture.recipe["attributes"]) if architecture else ({}, {})
    return SearchSpace(results.settings.search, bindings, fixed, assigned)


def optimizer_trial(trainer: Trainer, model: Any) -> Callable[[Any], Optimization]:
    """Gives the optimizers of a module like this one, unheard. This is collective, since counting steps is."""
    steps = getattr(trainer, _STEPS) if readers.methods_naming(model, [_STEPS], bool) else _SOME_STEPS

    def optimize(module: Any) -> Optimization:
        setattr(TrainerProxy(trainer, module, False, trial=True), _STEPS, steps)
        with as_rank_zero(False):
            return Optimization.of(module)

    return optimize


def _describe(species: str, found: list[Shape], possible: float) -> str:
    listed = "; ".join(
        f"#{number} "
        + ", ".join(
            f"{name}={value:.4g}" if type(value) is float else f"{name}={value!r}" for name, value in each.fixed.items()
        )
        for number, each in enumerate(found)
    )
    rest = "" if len(found) >= possible else " More particles would try more of them."
    return f"The shapes of {species!r} are {listed}.{rest}"
