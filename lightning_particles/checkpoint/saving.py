"""What a swarm puts into Lightning's checkpoint, and takes from it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lightning_particles.checkpoint import files
from lightning_particles.checkpoint.best import stored_best
from lightning_particles.fit import saved as resume
from lightning_particles.fit.feed import Feed, world_of
from lightning_particles.fit.layout import Record
from lightning_particles.fit.state import Results
from lightning_particles.population.shard import ShardsParticles
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.hooks import HYPERPARAMETERS
from lightning_particles.replica.state import State
from lightning_particles.replica.table import build_layers
from lightning_particles.runtime import lightning
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.search.factory import Finish, Recipe
from lightning_particles.search.origin import Architecture


def show_best_weights(results: Results, state_dict: dict[str, Any], prefix: str) -> None:
    """Put each group's best weights under its name, and those of a species' best group under `<species>.<key>` too."""
    for name, main in results.mains.items():
        if (best := results.best_of(name)) is not None:
            values = {id(each): best.tensors[key] for key, each in named_tensors(main.module) if key in best.tensors}
            for key, tensor in main.module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and id(tensor) in values:
                    state_dict[f"{prefix}{name}.{key}"] = values[id(tensor)].to(tensor.device)
    for key in [key for name in results.retired for key in state_dict if key.startswith(f"{prefix}{name}.")]:
        del state_dict[key]
    for species in (each for each in results.origins if each not in results.mains):
        own = f"{prefix}{results.leading_main(species).name}."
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


def summary(results: Results) -> dict[str, Any]:
    results.note_backends()
    best, mains = results.best() if results.scored else None, {}
    records = {record: record.summary() for record in results.records}
    for name, main in results.mains.items():
        own = [each for each in results.records if each.main == name and each.count]
        leading = next((each for each in own if each.champion.result is results.best_of(name)), own[0])
        architecture = {"variant": asdict(results.architectures[name])} if name in results.architectures else {}
        mains[name] = main.summary() | records[leading]["champion"] | architecture
    return {
        "mode": results.settings.mode,
        "fits": results.fits,
        "best_species": best and results.species_of(best[0].name),
        "best_fitness": best and results.settings.sign * best[1].cost,
        "species": mains,
        "islands": list(records.values()),
    }


def load_summary(results: Results, state: Mapping[str, Any], by_hand: bool, finish: Finish) -> None:
    """Unless it is loaded `by_hand`, the precision plugin sets the dtype and `load` the population."""
    architectures = {
        name: Architecture(**each["variant"]) for name, each in state["species"].items() if "variant" in each
    }
    species = list(
        dict.fromkeys(architectures[name].species if name in architectures else name for name in state["species"])
    )
    if species != list(results.origins):
        raise ValueError(
            f"The checkpoint has the species {species}, but this swarm has {list(results.origins)}; "
            "pass model= with the same names, in that order."
        )
    if state["mode"] != results.settings.mode:
        raise ValueError(f"The checkpoint was made with mode={state['mode']!r}; use the same mode.")
    results.fits = state.get("fits", 1)
    for name, origin in results.origins.items():
        own = {main: each for main, each in architectures.items() if each.species == name}
        if own != {main: each for main, each in results.architectures.items() if each.species == name}:
            recipes = {main: Recipe(**each.recipe) for main, each in own.items()}
            factory = origin.factory(finish, next((each.key for each in own.values()), 0))
            results.set_mains(
                name, origin.mains(recipes, factory, with_weights=False) or [origin.main], [*own.values()]
            )
    for name, main in results.mains.items():
        saved = state["species"][name]
        build_layers(main.module, saved["parameters"])
        main.load_summary(saved, keep_given=not by_hand)
        if by_hand and saved["dtype"] != main.module.dtype:
            main.module.to(saved["dtype"])
    results.records[:] = map(Record.from_summary, files.islands(state, results.settings.particles))
    if by_hand:
        results.saved = results.resume_point = None


@paused_collector()
def save(results: Results, swarm: LightningModule, checkpoint: dict[str, Any]) -> None:
    """All ranks call this."""
    trainer = swarm.trainer
    if isinstance(trainer.strategy, ShardsParticles) and not trainer.strategy.ranks_are_together():
        return
    fit = None if trainer.interrupted else results.started
    with fit.islands.refreshed() if fit else nullcontext():
        if fit:
            for group in fit.groups:
                group.agree_on_backend()
            for champion in [each.champion for each in results.records if each.count] * fit.is_monitored_save():
                champion.verdict = champion.leader  # the score that the file is kept for is the leader's
            checkpoint["state_dict"] = swarm.state_dict()
        bests = {name: stored_best(main, results.best_of(name), trainer) for name, main in results.mains.items()}
        others = {
            each.name: stored_best(results.mains[each.main], each.champion.result, trainer)
            for each in results.records
            if each.count and each.champion.result not in (None, results.best_of(each.main))
        }
        own, arguments = bests[results.best()[0].name if results.scored else next(iter(bests))]
    population = results.population() if "optimizer_states" in checkpoint else None
    if population is not None:
        population = files.stored_population(resume.gather(resume.as_plain_data(population), world_of(trainer)))
        lightning.write_position(checkpoint["loops"], **population["position"])
    # LightningCLI would mistake the swarm's hparams for arguments. Under Lightning's older key, the model's let
    # `MyModel.load_from_checkpoint` get as far as the signpost, and so do the entries that its hook expects.
    checkpoint.pop(swarm.CHECKPOINT_HYPER_PARAMS_NAME, None)
    checkpoint |= {HYPERPARAMETERS: {}, "hparams": arguments}
    checkpoint["state_dict"][files.SIGNPOST] = torch.zeros(0)
    borrowed = {key: value for key, value in own["entries"].items() if key not in checkpoint}
    checkpoint |= borrowed
    checkpoint[files.KEY] = {
        "format": files.FORMAT,
        "settings": results.settings.encoded(),
        "faces": {name: each[0] for name, each in bests.items()},
        "model_hyper_parameters": {name: each[1] for name, each in bests.items()},
        "other_islands": others,
        "borrowed": list(borrowed),
        "population": population,
    }


@paused_collector()
def load(results: Results, checkpoint: Mapping[str, Any], feed: Feed | None, by_hand: bool, finish: Finish) -> None:
    """With a `feed`, a fit is about to resume."""
    files.check_format(checkpoint)
    saved = checkpoint[files.KEY]
    population = files.read_population(saved)
    load_summary(results, checkpoint["state_dict"][files.SUMMARY], by_hand, finish)
    if feed:
        feed.resume(resume.resumable(population, results.settings))
    for name, main in results.mains.items():
        State(module=saved["faces"][name]).write(main.module)
    results.saved, results.resume_point = population, None
