"""Before a fit: the main models, islands and search spaces that the settings ask for."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from lightning_particles.fit import extension, layout
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.settings import decode
from lightning_particles.fit.state import SwarmState
from lightning_particles.population.keys import derive
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.trainer_proxy import TrainerProxy, detach_proxy
from lightning_particles.runtime.lightning import Trainer, overrides, rank_zero_warn
from lightning_particles.runtime.patches import alone, as_rank_zero
from lightning_particles.runtime.process import console
from lightning_particles.search.analysis import Analysis, ArchitecturePlan
from lightning_particles.search.architectures import combinations
from lightning_particles.search.distributions import shown
from lightning_particles.search.factory import ModelFactory, Recipe
from lightning_particles.search.source import Architecture
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.surroundings import Surroundings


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
            spaces |= {name: _space(state, name, ArchitecturePlan({}, None)) for name in state.groups_of(species)}
        own, wanted = state.results_of(species), (settings.particles[species], settings.islands)
        if feed.resumed and not layout.is_arranged(own, *wanted):
            raise ValueError(f"The checkpoint has other islands than islands={settings.islands}; resume as before.")
        if not feed.resumed:
            own = [each for each in own if each.count]
            for result in own:
                result.compared_cost = None
        if not layout.is_arranged(own, *wanted):
            arranged = layout.arrange(species, state.groups_of(species), *wanted, own, settings.team_size)
            own = layout.in_folds(arranged, settings.folds, own)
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
    given = [ArchitecturePlan(each.fixed, each.values) for name in names if (each := state.architectures.get(name))]
    # A checkpoint's particles are what they are, even if they would be given architectures today.
    given = given or ([ArchitecturePlan({}, None)] if feed.resumed else [])
    # A single team could compare no architectures, which `check_team_size` then says.
    teams = max(settings.particles[species] // (settings.team_size or 1), min(2, settings.particles[species]))
    count, starts = settings.architectures, settings.start or []
    with alone(trainer), as_rank_zero(feed.world.rank == 0):
        surroundings = Surroundings(trainer, factory.module, settings.gradient, feed.source, feed.setup_used_model)
        winners = [each.winner for each in state.results if each.species == species and each.winner]
        evolved = {name for each in winners for name in each.trail.get("names", ())}
        analysis = Analysis(factory, settings.search, surroundings, evolved)
        found = analysis.replan(given, starts) if given else analysis.plan(teams, factory.key, count, starts)
        added = analysis.extend(_untried(state, species, teams - len(given))) if feed.resumed else []
    # Rounding, or data that is not seeded, could lead the ranks to different plans.
    found, added, factory.aliases = feed.world.share_object((found, added, factory.aliases), 0)
    for warning in analysis.warnings:
        rank_zero_warn(warning)
    for name, reason in analysis.reasons.items():
        if given:
            rank_zero_warn(f"The searched {name!r} goes on evolving as in the checkpoint, although {reason}.")
        elif feed.world.rank == 0:
            console.info(f"The searched {name!r} stays with its particle, which is built with it, because {reason}.")
    if not given and found[0].values is not None:
        names = [f"{species}#{number}" for number in range(len(found))]
        state.set_mains(species, *_build(state, species, dict(zip(names, found, strict=True)), factory, feed))
        arranged = layout.arrange(
            species, names, settings.particles[species], settings.islands, unit=settings.team_size
        )
        state.set_results(species, layout.in_folds(arranged, settings.folds))
        if feed.world.rank == 0 and found[0].fixed:
            possible = combinations({name: settings.search[name] for name in found[0].fixed})
            console.info(_describe(species, found, possible - analysis.dropped))
    elif added:
        names += _add(state, species, added, factory, feed)
    if not given and count not in (None, 1) and not found[0].fixed:
        rank_zero_warn(
            f"architectures={count} does nothing, since no searched name sets the architecture of {species!r}."
        )
    return {name: _space(state, name, each) for name, each in zip(names, found + added, strict=True)}


def _build(
    state: SwarmState, species: str, plans: dict[str, ArchitecturePlan], factory: ModelFactory, feed: Feed
) -> tuple[list[MainModel], list[Architecture]]:
    recipes = {name: factory.make(each.values or {})[1] for name, each in plans.items()}
    mains = state.sources[species].mains(recipes, factory, with_weights=True)
    for main in mains:
        main.module.to(feed.world.device)
    return mains, [
        Architecture(species, each.fixed, each.values or {}, asdict(recipes[name]), factory.key)
        for name, each in plans.items()
    ]


def _untried(state: SwarmState, species: str, room: int) -> list[dict[str, Any]]:
    """For a resumed fit: the leading architecture with each value that its ranges have gained."""
    leading = state.architectures.get(state.leading_main(species).name)
    if leading is None or state.saved is None:
        return []
    earlier, search = decode(state.saved.get("search")) or {}, state.settings.search
    found = [
        leading.fixed | {name: value}
        for name in leading.fixed
        for value in extension.new_values(earlier.get(name), search[name])
    ]
    if left := found[room:]:
        untried = "; ".join(map(shown, left[:4])) + ("; and more" if left[4:] else "")
        rank_zero_warn(f"The resumed search has no particles to spare for {untried}; a new search would try that.")
    return found[:room]


def _add(
    state: SwarmState, species: str, plans: list[ArchitecturePlan], factory: ModelFactory, feed: Feed
) -> list[str]:
    """Let these architectures join those of a checkpoint, and return their names."""
    assert state.saved is not None
    results, kept = state.results_of(species), state.groups_of(species)
    first = 1 + max(int(each.group.rpartition("#")[2]) for each in results)
    new = {f"{species}#{number}": each for number, each in enumerate(plans, first)}
    mains, architectures = _build(state, species, new, factory, feed)
    earlier = [state.mains[name] for name in kept], [state.architectures[name] for name in kept]
    state.set_mains(species, earlier[0] + mains, earlier[1] + architectures)
    start = feed.shards[species].first_index
    state.saved, islands = extension.extended(state.saved, results, [*kept, *new], start, state.settings)
    state.set_results(species, islands)
    if feed.world.rank == 0:
        listed = " and ".join(f"{name!r} ({shown(each.fixed)})" for name, each in new.items())
        console.info(f"The resumed search also tries {listed}, from new weights.")
    return list(new)


def _space(state: SwarmState, main: str, found: ArchitecturePlan) -> SearchSpace:
    architecture, bindings = state.architectures.get(main), found.bindings
    state.mains[main].from_arguments = [path for each in bindings.values() if each.built for path in each.attributes]
    fixed, assigned = (architecture.fixed, architecture.recipe["attributes"]) if architecture else ({}, {})
    state.mains[main].title = f"{main!r} ({shown(fixed)})" if fixed else repr(main)
    return SearchSpace(state.settings.search, bindings, fixed, assigned, found.starts)


def _describe(species: str, found: list[ArchitecturePlan], possible: float) -> str:
    listed = "; ".join(f"#{number} {shown(each.fixed)}" for number, each in enumerate(found))
    rest = "" if len(found) >= possible else " To try more of them, pass architectures=, or more particles."
    return f"The architectures of {species!r} are {listed}.{rest}"
