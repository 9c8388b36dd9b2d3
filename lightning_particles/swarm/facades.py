"""What the swarm's `configure_optimizers` gives Lightning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from lightning_particles.replica.optimizers import SchedulerFacade, facade_for
from lightning_particles.steps.stepper import Colony


def facades(colonies: Sequence[Colony], automatic: bool) -> tuple[list[Any], list[dict[str, Any]]]:
    """With one optimizer for all species, Lightning keeps its own accumulation, clipping checks and step count."""
    optimizers = [optimizer for colony in colonies for optimizer in colony.shown.optimizers]
    for colony in colonies if len(colonies) > 1 else ():
        for position, group in enumerate(colony.shown.groups):
            # LearningRateMonitor needs the names to differ.
            group["name"] = f"{colony.name}/{group.get('name', f'pg{position + 1}')}"
        colony.keep_shown_settings()
    if automatic:
        joint = facade_for(optimizers)
        facade_of = {id(optimizer): joint for optimizer in optimizers}
    else:
        facade_of = {id(optimizer): facade_for([optimizer]) for optimizer in optimizers}
    schedulers = []
    for colony in colonies:
        for position, config in enumerate(colony.shown.schedulers):
            keys = [field.name for field in fields(config)] if automatic else ["name"]
            facade = SchedulerFacade(facade_of[id(config.scheduler.optimizer)], colony.name, position)
            schedulers.append({key: getattr(config, key) for key in keys} | {"scheduler": facade})
    return [joint] if automatic else list(facade_of.values()), schedulers
