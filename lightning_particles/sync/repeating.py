"""Runs a validation on every particle of a group, where the leader's cannot stand for theirs."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.fitness.sources import validate
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.state import State
from lightning_particles.runtime.patches import alone, without_output
from lightning_particles.steps.group import Group
from lightning_particles.vmap.reasons import is_out_of_memory

Batches = Callable[[], Iterable[FitnessBatch]]


def validate_each(
    group: Group, batches: Batches, around: Callable[[int], AbstractContextManager[None]], may_fail: bool
) -> set[str]:
    """Return the attributes that it changed on this rank. Call this inside `Group.as_particles`.

    Args:
        around: Wraps the validation of the particle in a row.
        may_fail: Whether a particle that raises goes on as it was. A hook may need what only the main model has.
    """
    particles, trainer, changed = group.particles, group.particles.trainer, set[str]()
    with alone(trainer), torch.no_grad():
        for row in particles.in_order():
            module, proxy = particles.modules[row], particles.proxies[row]
            before = State.read(module, {}, Optimization())
            modes = [(layer, layer.training) for layer in module.modules()]
            seed_all(derive(particles.seed, "evaluation", trainer.global_step), particles.device)
            with (
                proxy.silenced(validating=True),
                particles.isolated_call(row, "on_validation_epoch_end", watch_weights=True),
                around(row),
            ):
                try:
                    _validate(module, batches)
                except Exception as error:
                    if not may_fail or is_out_of_memory(error):
                        raise
                    _take_back(module, before, error)
            proxy.take_entries()
            proxy.numbers.take()  # the real validation has set them
            for layer, training in modes:
                layer.training = training
            changed.update(attributes.changes(module, before.attributes))
    return changed


def _validate(module: Any, batches: Batches) -> None:
    with without_output():
        logs, _ = validate(module, module.trainer, batches(), epoch_end=True)
        module.on_validation_end()
    for entry, _ in (records[-1] for records in logs.values()):
        if entry.metric is not None:
            entry.metric.reset()


def _take_back(module: Any, before: State, error: Exception) -> None:
    earlier = {path: before.attributes.get(path, ABSENT) for path in attributes.changes(module, before.attributes)}
    replace(before, attributes=earlier).write(module)
    warnings.warn(
        f"A particle repeated the validation of {type(module).__name__}, which raised {error!r}, so it gets the "
        "leader's edits in place of its own. Put what needs a logger under `if self.trainer.is_global_zero:`.",
        stacklevel=1,
    )
