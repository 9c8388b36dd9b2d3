"""The weights that a validation would see. A callback may put in others first, such as a moving average."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.keys import derive, keyed
from lightning_particles.population.storage import named_tensors, stand_ins
from lightning_particles.replica import attributes
from lightning_particles.replica.callbacks import UserCallback
from lightning_particles.replica.optimizer_copies import copy_for
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.patches import alone
from lightning_particles.steps.group import Group

START_HOOKS = ("on_validation_start", "on_validation_epoch_start")


@contextmanager
def as_evaluated(groups: Iterable[Group]) -> Iterator[None]:
    """In the block the teams hold those weights, so that they are scored and can be the best. This is collective."""
    replaced: list[tuple[Tensor, Tensor]] = []
    try:
        for group in groups:
            copied = [each for each in group.main.copied_callbacks if _may_put_in_weights(each)]
            if not copied:
                continue
            group.collect()
            count = len(replaced)
            for team in range(len(group.particles.teams)):
                row = group.particles.storage.row(team)
                for name, tensor in _evaluated(group, team, copied).items():
                    replaced.append((row[name], row[name].clone()))
                    row[name].copy_(tensor)
            differs = bool(group.world.maximum(len(replaced) > count))
            for each in copied:
                each.changes_scoring |= differs
        yield
    finally:
        for view, values in reversed(replaced):
            view.copy_(values)


def _may_put_in_weights(callback: UserCallback) -> bool:
    may_edit = callback.only_averages or callback.use & (Use.KEEPS_WEIGHTS | Use.EDITS_TENSORS)
    return bool(may_edit) and not callback.hooks.isdisjoint(START_HOOKS)


@contextmanager
def throw_away(group: Group, row: int, copied: Sequence[UserCallback], validating: bool) -> Iterator[Any]:
    """A copy of a particle with its own copies of these callbacks. The block draws the same numbers every time."""
    particles = group.particles
    source = particles.modules[row]
    tensors = {name: each.detach().clone() for name, each in named_tensors(source)}
    module = plain_copy(source, stand_ins(source, tensors))
    proxy = TrainerProxy(particles.trainer, module.eval() if validating else module, False, trial=True)
    for own, theirs in zip(module.parameters(), source.parameters(), strict=True):
        own.grad = None if theirs.grad is None else theirs.grad.clone()
    proxy.species = source.trainer.species
    proxy.optimization = copy_for(module, source.trainer.optimization)
    for each in copied:
        each.adopt(each.instance_for(module), each.pack(source.trainer.own_callbacks[each.key], [source]), module)
    with (
        keyed(derive(particles.seed, "fitness"), particles.device),
        alone(particles.trainer),
        proxy.silenced(validating),
    ):
        yield module


@torch.no_grad()
def _evaluated(group: Group, team: int, copied: Sequence[UserCallback]) -> dict[str, Tensor]:
    """Those of the team's own tensors that the callbacks change on a throw-away copy."""
    particles = group.particles
    with throw_away(group, particles.leads[team], copied, validating=True) as module:
        for hook in START_HOOKS:
            for each in (each for each in copied if hook in each.hooks):
                # It may need what a real validation has, such as logged values. Its errors will show there.
                with suppress(Exception), each.round(each.surroundings(with_data=True), [group.main.module]):
                    each.call(module, hook, [])
    row, tensors = particles.storage.row(team), dict(named_tensors(module))
    own = {name: tensors[name].detach() for name in particles.storage.stacked if name in tensors}
    return {name: each for name, each in own.items() if not attributes.same(each, row[name])}
