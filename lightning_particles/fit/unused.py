"""Before the first update: does training read each searched name that is only an attribute?"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_particles.data.batches import Batches
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.patches import alone
from lightning_particles.search import readers, refusals
from lightning_particles.search.distributions import Distribution
from lightning_particles.steps.group import Group
from lightning_particles.steps.trial import step_reads


def check_name(
    name: str, values: Distribution, groups: Sequence[tuple[Group, Batches]], batch_idx: int, refuses: bool
) -> None:
    """For the groups of one species. This is collective."""
    bindings = [group.space.bindings[name] for group, _ in groups]
    module, paths = groups[0][0].main.module, {path: None for binding in bindings for path in binding.paths}
    named = bool(readers.methods_naming(module, paths, readers.runs_in_training))
    if named and module.automatic_optimization:
        # The step may use a setting of the optimizer too, as an inner loop uses the rate.
        for group, batches in groups:
            space = group.space
            if name in space.search and name not in space.paths and _reads(name, values, group, batches, batch_idx):
                space.paths[name] = space.bindings[name].paths
                group.apply_bounds_and_values()
    if any(binding.sets_architecture or binding.settings for binding in bindings):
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
    name: str, values: Distribution, group: Group, batches: Batches, batch_idx: int, at_all: bool = False
) -> bool:
    """With `at_all`, the update counts too, and so does a doubt."""
    particles, paths, reads = group.particles, group.space.bindings[name].paths, False
    if paths and group.shard.owner(0) == group.world.rank:
        reads = at_all
        # If that is the model's own bug, the step will meet it again.
        with alone(particles.trainer), suppress(Exception):
            reads = step_reads(particles, batches.of(0), batch_idx, paths, values.samples()[:2], update=at_all)
    return bool(group.world.maximum(reads))
