"""What a swarm puts into Lightning's checkpoint, and takes from it."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit import resume
from lightning_particles.fit.supply import Supply, world_of
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.hooks import HYPERPARAMETERS
from lightning_particles.replica.state import State
from lightning_particles.replica.table import build_layers
from lightning_particles.runtime import lightning
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.swarm import checkpoint as files
from lightning_particles.swarm.best import stored_best
from lightning_particles.swarm.refusals import ShardsParticles
from lightning_particles.swarm.results import Results


def show_best_weights(results: Results, state_dict: dict[str, Any], prefix: str) -> None:
    """Put each species' best weights under `<species>.<key>`, whichever weights its face shows now."""
    for name, face in results.faces.items():
        if (best := results.champions[name].result) is not None:
            values = {id(each): best.tensors[key] for key, each in named_tensors(face.module) if key in best.tensors}
            for key, tensor in face.module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and id(tensor) in values:
                    state_dict[f"{prefix}{name}.{key}"] = values[id(tensor)].to(tensor.device)


def summary(results: Results) -> dict[str, Any]:
    results.note_paths()
    best = results.best() if results.scored else None
    return {
        "mode": results.settings.mode,
        "fits": results.fits,
        "best_species": best and best[0].name,
        "best_fitness": best and results.settings.sign * best[1].cost,
        "species": {name: face.summary() | results.champions[name].summary() for name, face in results.faces.items()},
    }


def load_summary(results: Results, state: Mapping[str, Any], by_hand: bool) -> None:
    """Unless it is loaded `by_hand`, the precision plugin sets the dtype and `load` the population."""
    if list(state["species"]) != list(results.faces):
        raise ValueError(
            f"The checkpoint has the species {list(state['species'])}, but this swarm has {list(results.faces)}; "
            "pass model= with the same names, in that order."
        )
    if state["mode"] != results.settings.mode:
        raise ValueError(f"The checkpoint was made with mode={state['mode']!r}; use the same mode.")
    results.fits = state.get("fits", 1)
    for name, face in results.faces.items():
        saved = state["species"][name]
        build_layers(face.module, saved["parameters"])
        face.load_summary(saved, keep_given=not by_hand)
        results.champions[name].load_summary(saved)
        if by_hand and saved["dtype"] != face.module.dtype:
            face.module.to(saved["dtype"])
    if by_hand:
        results.parked = results.resume_point = None


@paused_collector()
def save(results: Results, swarm: LightningModule, checkpoint: dict[str, Any]) -> None:
    """All ranks call this."""
    trainer = swarm.trainer
    if isinstance(trainer.strategy, ShardsParticles) and not trainer.strategy.ranks_are_together():
        return
    fit = None if trainer.interrupted else results.started
    with fit.refreshed() if fit else nullcontext():
        if fit:
            for stepper in fit.steppers:
                stepper.agree_on_path()
            for champion in results.champions.values() if fit.is_monitored_save() else ():
                champion.verdict = champion.leader  # the score that the file is kept for is the leader's
            checkpoint["state_dict"] = swarm.state_dict()
        bests = {
            name: stored_best(face, results.champions[name].result, trainer) for name, face in results.faces.items()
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
        "borrowed": list(borrowed),
        "population": population,
    }


@paused_collector()
def load(results: Results, checkpoint: Mapping[str, Any], supply: Supply | None, by_hand: bool) -> None:
    """With a `supply`, a fit is about to resume."""
    files.check_format(checkpoint)
    saved = checkpoint[files.KEY]
    population = files.read_population(saved)
    load_summary(results, checkpoint["state_dict"][files.SUMMARY], by_hand)
    if supply:
        supply.resume(resume.resumable(population, results.settings))
    for name, face in results.faces.items():
        State(module=saved["faces"][name]).write(face.module)
    results.parked, results.resume_point = population, None
