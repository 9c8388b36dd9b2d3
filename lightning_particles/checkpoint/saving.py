"""What a swarm puts into Lightning's checkpoint, and takes from it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.checkpoint import files, population
from lightning_particles.checkpoint.best import stored_best
from lightning_particles.data import folds
from lightning_particles.data.loader import KeyedLoader
from lightning_particles.fit.feed import Feed, world_of
from lightning_particles.fit.fit import Fit
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.state import SwarmState
from lightning_particles.population.shard import ShardsParticles
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.hooks import HYPERPARAMETERS
from lightning_particles.replica.state import State
from lightning_particles.replica.table import build_layers
from lightning_particles.runtime import lightning
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.search.factory import Finish, Recipe
from lightning_particles.search.source import Architecture


def show_best_weights(state: SwarmState, state_dict: dict[str, Any], prefix: str) -> None:
    """Put each group's best weights under its name, and those of a species' best group under `<species>.<key>` too."""
    for name, main in state.mains.items():
        if (best := state.best_of(name)) is not None:
            home = group.home if state.fit and (group := state.fit.group(name)) else None
            values = {id(each): best.tensors[key] for key, each in named_tensors(main.module) if key in best.tensors}
            for key, tensor in main.module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and id(tensor) in values:
                    state_dict[f"{prefix}{name}.{key}"] = values[id(tensor)].to(home or tensor.device)
    for key in [key for name in state.retired for key in state_dict if key.startswith(f"{prefix}{name}.")]:
        del state_dict[key]
    for species in (each for each in state.sources if each not in state.mains):
        own = f"{prefix}{state.leading_main(species).name}."
        state_dict |= {
            f"{prefix}{species}.{key[len(own) :]}": state_dict[key] for key in state_dict if key.startswith(own)
        }


def remove_extras(state_dict: dict[str, Any]) -> None:
    """The entries that no submodule takes."""
    state_dict.pop(files.SIGNPOST, None)
    mains = state_dict.get(files.SUMMARY, {}).get("species", {}).values()
    aliases = tuple(f"{each['variant']['species']}." for each in mains if each.get("variant"))
    for key in [key for key in state_dict if key.startswith(aliases)]:
        del state_dict[key]


def summary(state: SwarmState) -> dict[str, Any]:
    state.note_backends()
    saved_results = {result: result.state_dict() for result in state.results}
    groups = {}
    for name, main in state.mains.items():
        own = [each for each in state.results if each.group == name and each.count]
        leading = next((each for each in own if each.winner is state.best_of(name)), own[0])
        groups[name] = main.summary() | saved_results[leading]["champion"]
        if name in state.architectures:
            groups[name]["variant"] = asdict(state.architectures[name])
    best_species = best_fitness = None
    if state.scored:
        main, best = state.best()
        best_species, best_fitness = state.species_of(main.name), state.settings.sign * best.cost
    return {
        "mode": state.settings.mode,
        "fits": state.fits,
        "folds": folds.state_of(state.settings.folds),
        "best_species": best_species,
        "best_fitness": best_fitness,
        "species": groups,
        "islands": list(saved_results.values()),
    }


def load_summary(state: SwarmState, saved: Mapping[str, Any], by_hand: bool, finish: Finish) -> None:
    """Unless it is loaded `by_hand`, the precision plugin sets the dtype and `load` the population."""
    groups = saved["species"]
    architectures = {name: Architecture(**each["variant"]) for name, each in groups.items() if "variant" in each}
    species = list(dict.fromkeys(architectures[name].species if name in architectures else name for name in groups))
    if species != list(state.sources):
        raise ValueError(
            f"The checkpoint has the species {species}, but this swarm has {list(state.sources)}; "
            "pass model= with the same names, in that order."
        )
    if saved["mode"] != state.settings.mode:
        raise ValueError(f"The checkpoint was made with mode={saved['mode']!r}; use the same mode.")
    folds.load_state(state.settings.folds, saved.get("folds"))
    state.fits = saved.get("fits", 1)
    for name, source in state.sources.items():
        own = {group: each for group, each in architectures.items() if each.species == name}
        if own != {group: each for group, each in state.architectures.items() if each.species == name}:
            recipes = {group: Recipe(**each.recipe) for group, each in own.items()}
            factory = source.factory(finish, next((each.key for each in own.values()), 0))
            state.set_mains(name, source.mains(recipes, factory, with_weights=False) or [source.main], [*own.values()])
    for name, main in state.mains.items():
        build_layers(main.module, groups[name]["parameters"])
        main.load_summary(groups[name], keep_given=not by_hand)
        if by_hand and groups[name]["dtype"] != main.module.dtype:
            main.module.to(groups[name]["dtype"])
    state.results[:] = map(IslandResult.from_state_dict, files.islands(saved, state.settings.particles))
    if by_hand:
        state.saved = state.resume_point = None


def _results_to_save(fit: Fit) -> dict[str, IslandResult]:
    results = fit.islands.refreshed_results()
    for group in fit.groups:
        group.execution.agree()
    if fit.is_monitored_save():
        for result in results.values():  # the score that the file is kept for is the leader's
            result.published = replace(result.published, override=result.published.leader)
    if not fit.islands.are_scored_on_schedule and fit.resume_point is None:  # a resume will not use these leaders
        for result in results.values():
            result.published = result.published.without_stale_leader()
    return results


@paused_collector()
def save(state: SwarmState, swarm: LightningModule, checkpoint: dict[str, Any]) -> None:
    """All ranks call this."""
    trainer = swarm.trainer
    if isinstance(trainer.strategy, ShardsParticles) and not trainer.strategy.ranks_are_together():
        return
    fit = None if trainer.interrupted else state.started
    with state.showing(_results_to_save(fit) if fit else {}):
        if fit:
            checkpoint["state_dict"] = swarm.state_dict()
        bests = {name: stored_best(main, state.best_of(name), trainer) for name, main in state.mains.items()}
        others = {
            each.name: stored_best(state.mains[each.group], each.winner, trainer)
            for each in state.results
            if each.count and each.winner not in (None, state.best_of(each.group))
        }
        own, arguments = bests[state.best()[0].name if state.scored else next(iter(bests))]
    particles = state.population() if "optimizer_states" in checkpoint else None
    if particles is not None:
        distributed = isinstance(trainer.strategy, ShardsParticles) and trainer.strategy.save_distributed_checkpoint
        particles = population.stored(particles, world_of(trainer), distributed)
        if isinstance(trainer.train_dataloader, KeyedLoader):
            particles["split"] = trainer.train_dataloader.export_split()
        lightning.write_position(checkpoint["loops"], **particles["position"])
    # LightningCLI would mistake the swarm's hparams for arguments. Under Lightning's older key, the model's let
    # `MyModel.load_from_checkpoint` get as far as the signpost, and so do the entries that its hook expects.
    checkpoint.pop(swarm.CHECKPOINT_HYPER_PARAMS_NAME, None)
    checkpoint |= {HYPERPARAMETERS: {}, "hparams": arguments}
    checkpoint["state_dict"][files.SIGNPOST] = torch.zeros(0)
    borrowed = {key: value for key, value in own["entries"].items() if key not in checkpoint}
    checkpoint |= borrowed
    checkpoint[files.KEY] = {
        "format": files.FORMAT,
        "settings": state.settings.encoded(),
        "faces": {name: each[0] for name, each in bests.items()},
        "model_hyper_parameters": {name: each[1] for name, each in bests.items()},
        "other_islands": others,
        "borrowed": list(borrowed),
        "population": particles,
    }


@paused_collector()
def load(state: SwarmState, checkpoint: Mapping[str, Any], feed: Feed | None, by_hand: bool, finish: Finish) -> None:
    """With a `feed`, a fit is about to resume."""
    files.check_format(checkpoint)
    saved = checkpoint[files.KEY]
    particles = population.read(saved)
    if particles and by_hand:
        particles = population.in_memory(particles)
    if not feed and not by_hand:
        _warn_if_worse(state, checkpoint["state_dict"][files.SUMMARY]["best_fitness"])
    load_summary(state, checkpoint["state_dict"][files.SUMMARY], by_hand, finish)
    if feed:
        feed.resume(population.resumable(particles, state.settings))
    for name, main in state.mains.items():
        own = saved["faces"][name]
        State(module=own | {"entries": lightning.progress_in(checkpoint) | own["entries"]}).write(main.module)
    state.saved, state.resume_point = particles, None


def _warn_if_worse(state: SwarmState, fitness: float | None) -> None:
    """`ckpt_path="best"` is a habit, but the file that a `ModelCheckpoint` keeps need not hold the best of the fit."""
    sign = state.settings.sign
    if state.scored and fitness is not None and (cost := state.best()[1].cost) < sign * fitness:
        lightning.rank_zero_warn(
            f"ckpt_path replaces the swarm's results, and its best fitness of {sign * cost:.6g} by the checkpoint's "
            f"{fitness:.6g}. To evaluate the best of the fit and keep it, leave ckpt_path out."
        )
