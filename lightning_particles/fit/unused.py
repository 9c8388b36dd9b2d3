"""Before the first update: does training read each searched name that is only an attribute?"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_particles.data.batches import Batches
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import alone
from lightning_particles.search import readers, refusals
from lightning_particles.search.distributions import Distribution
from lightning_particles.steps.group import Stepper
from lightning_particles.steps.trial import step_reads


def check_name(
    name: str, values: Distribution, groups: Sequence[tuple[Stepper, Batches]], batch_idx: int, refuses: bool
) -> None:
    """For the groups of one species. This is collective."""
    effects = [stepper.space.effects[name] for stepper, _ in groups]
    module, paths = groups[0][0].group.face.module, {path: None for effect in effects for path in effect.paths}
    named = bool(readers.methods_naming(module, paths, readers.runs_in_training))
    for stepper, batches in groups if named and module.automatic_optimization else ():
        # The step may use a setting of the optimizer too, as an inner loop uses the rate.
        space = stepper.space
        if name in space.search and name not in space.paths and _reads(name, values, stepper, batches, batch_idx):
            space.paths[name] = space.effects[name].paths
            stepper.settle()
    if any(effect.shapes or effect.settings for effect in effects):
        return
    if any(_reads(name, values, *each, batch_idx, at_all=True) for each in groups):
        return
    callbacks: Any = module.trainer.callbacks
    named |= any(readers.methods_naming(each, paths, readers.runs_in_training) for each in callbacks)
    if refuses and not named and all(map(readers.is_on_root, paths)):
        raise refusals.no_effect(name, module)
    rank_zero_warn(
        f"The searched {name!r} made no difference to the first training step. Unless it matters only later, search "
        "what the step reads, such as 'criterion.label_smoothing'."
    )


def _reads(
    name: str, values: Distribution, stepper: Stepper, batches: Batches, batch_idx: int, at_all: bool = False
) -> bool:
    """With `at_all`, the update counts too, and so does a doubt."""
    group, paths, reads = stepper.group, stepper.space.effects[name].paths, False
    if paths and stepper.shard.owner(0) == stepper.world.rank:
        reads = at_all
        with alone(group.trainer), suppress(Exception):  # if that is the model's own bug, the step will meet it again
            reads = step_reads(group, batches.of(0), batch_idx, paths, values.samples()[:2], update=at_all)
    return bool(stepper.world.maximum(reads))
