"""Before a fit: the faces, islands and search spaces that the settings ask for."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from lightning_particles.fit import layout
from lightning_particles.fit.feed import Supply
from lightning_particles.fit.state import Results
from lightning_particles.population.keys import derive
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.trainer_proxy import Seat, unseat
from lightning_particles.runtime.lightning import Trainer, overrides
from lightning_particles.runtime.process import alone, console, heard
from lightning_particles.search import architectures as shapes
from lightning_particles.search import readers
from lightning_particles.search.analysis import Shape, Study
from lightning_particles.search.factory import Blueprint, Recipe
from lightning_particles.search.origin import Variant
from lightning_particles.search.space import SearchSpace

# What a trial of `configure_optimizers` is told, unless the model's code shows that it needs the real number.
_SOME_STEPS = 100_000
_STEPS = "estimated_stepping_batches"


def set_up(trainer: Trainer | None, stage: str, module: Any) -> None:
    """Run the hooks in which a new module may build its layers."""
    if trainer is not None and (overrides(module, "setup") or overrides(module, "configure_model")):
        Seat(trainer, module, False, rehearsal=True)
        with alone(trainer), heard(False):
            try:
                module.setup(stage)
            except AttributeError:  # it reads what this hook left on the module
                module.prepare_data()
                module.setup(stage)
            module.configure_model()
        unseat(module)


def plan(results: Results, supply: Supply) -> dict[str, SearchSpace]:
    """The search space of each face."""
    settings, spaces = results.settings, dict[str, SearchSpace]()
    for species in results.origins:
        if settings.search:
            spaces |= _study(results, species, supply)
        else:
            spaces |= {name: _space(results, name, {}) for name in results.faces_of(species)}
        own, wanted = results.records_of(species), (settings.particles[species], settings.islands)
        if supply.resumed and not layout.is_arranged(own, *wanted):
            raise ValueError(f"The checkpoint has other islands than islands={settings.islands}; resume as before.")
        if not supply.resumed:
            own = [each for each in own if each.count]
            for record in own:
                record.mark = None
        if not layout.is_arranged(own, *wanted):
            own = layout.arrange(species, results.faces_of(species), *wanted, own)
        results.set_records(species, own)
    return spaces


def new_weights(results: Results, supply: Supply) -> dict[str, Callable[[int], dict[str, Tensor]]]:
    """For each face whose islands can start apart: other starts, by key."""
    settings, found = results.settings, {}
    for name, face in results.faces.items() if settings.init == "perturb" and not results.scored else ():
        if len(own := [each for each in results.records if each.face == name]) > 1:
            species, variant = own[0].species, results.variants.get(name)
            recipe = Recipe(**variant.recipe) if variant else Recipe()
            if draw := results.origins[species].new_weights(face, recipe, _blueprint(results, species, supply)):
                found[name] = draw
            elif supply.world.rank == 0:
                console.info(f"The islands of {name!r} all start around your weights, which may be trained ones.")
    return found


def _blueprint(results: Results, species: str, supply: Supply) -> Blueprint:
    finish = partial(set_up, supply.trainer, "fit")
    return results.origins[species].blueprint(finish, derive(supply.seed, "shape", species))


def _study(results: Results, species: str, supply: Supply) -> dict[str, SearchSpace]:
    settings, origin, trainer = results.settings, results.origins[species], supply.trainer
    origin.face.show_start()
    blueprint, names = _blueprint(results, species, supply), results.faces_of(species)
    optimize = optimizer_trial(trainer, origin.face.module) if settings.gradient else lambda module: Optimization()
    given = [Shape(each.fixed, each.values) for name in names if (each := results.variants.get(name))]
    # A checkpoint's particles are what they are, even if they would be given shapes today.
    given = given or ([Shape({}, None)] if supply.resumed else [])
    with alone(trainer), heard(supply.world.rank == 0):
        study = Study(blueprint, settings.search, optimize, trainer.datamodule)  # type: ignore[attr-defined]
        found = study.plan(settings.particles[species], blueprint.key, given)
    if not given and found[0].values is not None:
        names = [f"{species}#{number}" for number in range(len(found))]
        recipes = {name: blueprint.make(each.values or {})[1] for name, each in zip(names, found, strict=True)}
        variants = [
            Variant(species, each.fixed, each.values or {}, asdict(recipe), blueprint.key)
            for each, recipe in zip(found, recipes.values(), strict=True)
        ]
        faces = origin.faces(recipes, blueprint, with_weights=True)
        for face in faces:
            face.module.to(supply.world.device)
        results.set_faces(species, faces, variants)
        results.set_records(species, layout.arrange(species, names, settings.particles[species], settings.islands))
        if supply.world.rank == 0 and found[0].fixed:
            console.info(
                _describe(species, found, shapes.combinations({name: settings.search[name] for name in found[0].fixed}))
            )
    return {name: _space(results, name, each.effects) for name, each in zip(names, found, strict=True)}


def _space(results: Results, face: str, effects: dict[str, Any]) -> SearchSpace:
    variant = results.variants.get(face)
    results.faces[face].from_arguments = [path for each in effects.values() if each.built for path in each.paths]
    fixed, assigned = (variant.fixed, variant.recipe["attributes"]) if variant else ({}, {})
    return SearchSpace(results.settings.search, effects, fixed, assigned)


def optimizer_trial(trainer: Trainer, model: Any) -> Callable[[Any], Optimization]:
    """Gives the optimizers of a module like this one, unheard. This is collective, since counting steps is."""
    steps = getattr(trainer, _STEPS) if readers.methods_naming(model, [_STEPS], bool) else _SOME_STEPS

    def optimize(module: Any) -> Optimization:
        setattr(Seat(trainer, module, False, rehearsal=True), _STEPS, steps)
        with heard(False):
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
