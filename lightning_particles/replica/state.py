"""Everything that makes up one particle, as plain data. It is the same on both paths and on any rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.replica import attributes
from lightning_particles.replica.seat import overrides
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.steps.stepper import Colony


def on_cpu(tree: Any, copy: bool = False) -> Any:
    """Without `copy`, tensors that are on the CPU stay views. NumPy numbers become Python's."""
    tree = pytorch.tree_map_only(np.generic, lambda number: number.item(), tree)
    return pytorch.tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=copy), tree)


def own_checkpoint(module: LightningModule, trainer: Trainer | None) -> dict[str, Any]:
    """What a module saves beside its tensors: extra state, persistent metrics, and `on_save_checkpoint` entries."""
    state = module.state_dict(keep_vars=True)
    tensors = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    extra = {key: value for key, value in state.items() if id(value) not in tensors}
    entries = {}
    if overrides(module, "on_save_checkpoint"):
        given = _checkpoint_for_hooks(module, trainer)
        known = set(given)
        module.on_save_checkpoint(given)
        entries = {key: value for key, value in given.items() if key not in known}
    return {"extra_state": extra, "entries": entries}


def load_own_checkpoint(module: LightningModule, trainer: Trainer | None, saved: Mapping[str, Any]) -> None:
    saved = on_cpu(dict(saved), copy=True)
    if overrides(module, "on_load_checkpoint"):
        module.on_load_checkpoint(_checkpoint_for_hooks(module, trainer) | saved["entries"])
    if saved["extra_state"]:
        module.load_state_dict(saved["extra_state"], strict=False)


def export_particle(colony: Colony, row: int, baseline: Mapping[str, Any], accumulating: bool) -> dict[str, Any]:
    """Call this inside `colony.as_particles()`. Tensors may be views."""
    cohort = colony.cohort
    module, optimization = cohort.modules[row], cohort.optimizations[row]
    gradients = {name: each.grad for name, each in module.named_parameters() if accumulating and each.grad is not None}
    return {
        "tensors": {name: stack[row] for name, stack in cohort.storage.stacked.items()},
        "attributes": attributes.changes(module, baseline),
        "trainable": [name for name, parameter in module.named_parameters() if parameter.requires_grad],
        "module": own_checkpoint(module, cohort.trainer),
        "optimizers": [optimizer.state_dict() for optimizer in optimization.optimizers],
        "schedule": optimization.schedule_state(),
        "gradients": gradients,
        "sick": not bool(colony.sick[row].isfinite()),
    }


@torch.no_grad()
def import_particle(colony: Colony, row: int, state: Mapping[str, Any], with_optimizers: bool) -> None:
    """Call this inside `colony.as_particles()`. It copies."""
    cohort = colony.cohort
    module, optimization = cohort.modules[row], cohort.optimizations[row]
    for name, stack in cohort.storage.stacked.items():
        if name in state["tensors"]:
            stack[row] = state["tensors"][name]
    attributes.assign(module, state["attributes"], cohort.device)
    load_own_checkpoint(module, cohort.trainer, state["module"])
    colony.sick[row] = torch.nan if state["sick"] else 0.0
    if not with_optimizers:
        return
    for name, parameter in module.named_parameters():
        if name in cohort.storage.stacked:
            parameter.requires_grad_(name in state["trainable"])
        gradient = state["gradients"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
    for optimizer, saved in zip(optimization.optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(on_cpu(saved, copy=True))
    optimization.load_schedule_state(state["schedule"])


def _checkpoint_for_hooks(module: LightningModule, trainer: Trainer | None) -> dict[str, Any]:
    epoch, step = (trainer.current_epoch, trainer.global_step) if trainer else (0, 0)
    return {"state_dict": module.state_dict(), "epoch": epoch, "global_step": step}
