"""How much memory a fit will need on this rank."""

from collections.abc import Mapping
from typing import Any

from torch import optim

from lightning_particles.fit.settings import AUTO
from lightning_particles.population.roles import Role
from lightning_particles.population.teams import Teams
from lightning_particles.replica.main_model import MainModel
from lightning_particles.rules import PSO, Halving

# The Python objects of one layer of one particle, measured roughly.
_LAYER_BYTES = 3000
# Copies of one particle's weights that a rank holds at its peak whatever the population, from
# `benchmarks/peak_memory.py`: the main model, bests, means and proposals; and what steps leave in the heap.
_COMMON_COPIES, _TRAINING_COPIES = 8, 18


def needed_bytes(main: MainModel, roles: Mapping[str, Role], rule: Any, gradient: bool, shard: Teams) -> int:
    """The peak for one rank's particles of a group, without activations."""
    followers = len(shard.indices) - len(shard.rows)
    gradients = sum(each.nbytes for each in main.module.parameters() if each.requires_grad)
    teams = len(shard.rows) * _particle_bytes(main, roles, rule)
    return _common_bytes(main, roles, gradient) + teams + followers * gradients


def _common_bytes(main: MainModel, roles: Mapping[str, Role], gradient: bool) -> int:
    own = sum(each.nbytes for name, each in main.module.named_parameters() if roles[name] is Role.OWN)
    return own * (_COMMON_COPIES + (_TRAINING_COPIES if gradient else 0))


def _particle_bytes(main: MainModel, roles: Mapping[str, Role], rule: Any) -> int:
    moments = {
        id(parameter): 2
        if isinstance(optimizer, optim.Adam | optim.NAdam | optim.RAdam)
        else int(bool(group.get("momentum")))
        for optimizer in main.optimization.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    keeps_state = rule == AUTO or isinstance(rule, PSO | Halving)
    size = _LAYER_BYTES * len(list(main.module.modules())) + sum(each.nbytes for each in main.module.buffers())
    for (name, parameter), config in zip(main.module.named_parameters(), main.table.configs, strict=True):
        trained = parameter.requires_grad and id(parameter) in moments
        if roles[name] is Role.OWN:
            copies = 1 + (1 + moments[id(parameter)] if trained else 0) + 2 * (keeps_state and config.operational)
        else:
            copies = int(trained)  # its gradient
        size += copies * parameter.nbytes
    return size
