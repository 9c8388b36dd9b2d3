"""A fit's population as plain data, and back: for checkpoints, and to keep it between fits."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.fit import Position, Run
from lightning_particles.fit.settings import Settings
from lightning_particles.population.world import World
from lightning_particles.replica.state import on_cpu
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.steps.stepper import console

State = dict[str, Any]


def export(run: Run) -> State:
    """This rank's particles, by global index, and all that the ranks have in common. Tensors may be views."""
    trainer, position = run.trainer, run.position
    accumulating = not position.last and position.batch % trainer.accumulate_grad_batches != 0
    particles: dict[int, State] = {}
    species = {}
    for each in run.species:
        with each.colony.as_particles():
            particles |= {index: each.export(row, accumulating) for row, index in enumerate(each.shard.indices)}
        shared = each.colony.shared_optimizer
        species[each.name] = on_cpu(
            {
                "count": each.shard.total,
                "searched": list(each.space.search),
                "moves": each.moves,
                "restarts": each.restarts,
                "memory": dict(each.memory),
                "shared": dict(each.storage.shared),
                "shared_optimizer": shared and shared.state_dict(),
                "schedule": each.colony.shown.schedule_state(),
            }
        )
    return {
        "particles": particles,
        "species": species,
        "seed": run.seed,
        "position": asdict(position),
        "fresh": run.fresh,
        "fitness_digest": run.fitness_digest,
        "metrics": on_cpu(
            {name: value for name, value in lightning.latest_metrics(trainer).items() if isinstance(value, Tensor)}
        ),
    }


def gather(state: State, world: World) -> State:
    """The whole population on rank 0, on the CPU. It passes through a device one particle at a time."""
    if world.size == 1:
        return state
    holdings = world.gather_objects(sorted(state["particles"]))
    particles = dict(state["particles"])
    for index in sorted(set().union(*holdings) - set(holdings[0])):
        owner = next(rank for rank, indices in enumerate(holdings) if index in indices)
        # Pickling a view would send its whole storage.
        received = world.share_object(on_cpu(particles[index], copy=True) if owner == world.rank else None, owner)
        if world.rank == 0:
            particles[index] = received
    return state | {"particles": dict(sorted(particles.items()))}


def write_position(checkpoint: dict[str, Any], state: State) -> None:
    lightning.write_position(checkpoint["loops"], **state["position"])


def check_resumable(state: State | None, settings: Settings) -> None:
    if state is None:
        raise ValueError(
            "The checkpoint holds the best model but no population, as with save_weights_only=True; "
            "resume from a full checkpoint, or start a new fit from load_best(path, model)."
        )
    saved = {name: each["count"] for name, each in state["species"].items()}
    if list(saved.items()) != list(settings.particles.items()):
        raise ValueError(
            f"The checkpoint has particles={saved}, but this swarm has {settings.particles}; use the same counts, or "
            "start a new fit from load_best(path, model)."
        )
    for each in state["species"].values():
        if each["searched"] != list(settings.search):
            raise ValueError(
                f"The checkpoint searched {each['searched']}; pass search= with those names, in that order."
            )


def prepare(run: Run, state: State) -> None:
    """What must be known before Lightning asks for data."""
    run.seed, run.position, run.resumed = state["seed"], Position(**state["position"]), True


def can_continue(run: Run, state: State | None) -> bool:
    """Whether a new fit finds the particles of an earlier one here, on every rank."""
    if state is None:
        return False
    fits = all(
        (saved := state["species"].get(each.name))
        and (saved["count"], saved["searched"]) == (each.shard.total, list(each.space.search))
        and saved["shared"].keys() == each.storage.shared.keys()
        and all(index in state["particles"] for index in each.shard.indices)
        for each in run.species
    )
    return not run.world.maximum(not fits)


@torch.no_grad()
def restore(run: Run, state: State) -> None:
    """Put the particles back. As in plain Lightning, only a resume also brings back the optimizers."""
    for each in run.species:
        saved, colony = state["species"][each.name], each.colony
        with colony.as_particles():
            for row, index in enumerate(each.shard.indices):
                each.restore(row, state["particles"][index], with_optimizers=run.resumed)
            for name, tensor in each.storage.shared.items():
                tensor.copy_(saved["shared"][name])
            if run.resumed:
                colony.shown.load_schedule_state(saved["schedule"])
        each.moves, each.restarts = saved["moves"], saved["restarts"]
        if not run.resumed:
            continue
        each.memory.update({name: value.to(run.world.device, copy=True) for name, value in saved["memory"].items()})
        if colony.shared_optimizer:
            colony.shared_optimizer.load_state_dict(on_cpu(saved["shared_optimizer"], copy=True))
        if each.lineage.vectorized is False and run.settings.execution == "auto":
            colony.fall_back("the checkpoint's run did", quietly=run.world.rank > 0)
    run.fresh = run.resumed and state["fresh"]


def settle_trainer(trainer: Trainer, state: State) -> None:
    position = state["position"]
    stepped = trainer.global_step if trainer.lightning_module.automatic_optimization else position["total"]
    lightning.settle_resumed_loops(trainer, position["batch"] > 0, stepped)
    # A plateau scheduler or EarlyStopping may be about to read the validation that came just before the checkpoint.
    trainer.callback_metrics.update(on_cpu(state["metrics"], copy=True))


def rescore(run: Run) -> None:
    """An earlier best was measured on other batches or by another fitness, so its score no longer compares."""
    if run.resumed and run.world.rank == 0:
        console.info("The fitness or its batches differ from the checkpoint's, so its best is scored again.")
    for each in run.species:
        lineage = each.lineage
        if (earlier := lineage.result) is not None:
            # Since then the configs may have changed which tensors a candidate holds.
            lineage.best, lineage.leader = (
                each.scored([replace(earlier, tensors=each.completed(earlier.tensors))])[0],
                None,
            )
        each.rule_state.clear()
    run.fresh = False
