"""How a parameter is stored, given its config and `requires_grad`."""

from collections.abc import Collection
from enum import Enum

from torch import nn

from lightning_particles.particles import ParamConfig, Species


class Role(Enum):
    OWN = "one copy for each particle"
    SHARED = "one trained tensor for the species"
    FROZEN = "one frozen tensor for the species"


def role_of(config: ParamConfig, trainable: bool) -> Role:
    if config.operational or config.clone:
        return Role.OWN
    return Role.SHARED if trainable else Role.FROZEN


def assign_roles(table: Species, module: nn.Module) -> dict[str, Role]:
    """Give each parameter its role. Frozen ones that nobody configured get `operational=False, clone=False`."""
    roles = {}
    for (name, parameter), config in zip(module.named_parameters(), table.configs, strict=True):
        if not parameter.requires_grad:
            if unconfigured(config):
                config.operational = False
            if "clone" not in config.explicit and not config.operational:
                config.clone = False
        if unconfigured(config) and parameter.is_floating_point() and parameter.isinf().any() and config.operational:
            # A rule would subtract one infinity from another.
            config.operational = False
            config.clone = True
        if config.operational and not (parameter.is_floating_point() or parameter.is_complex()):
            raise TypeError(
                f"The parameter {name!r} is {parameter.dtype}, which the swarm cannot move; "
                "make it a float and round it in the model, or set operational=False."
            )
        roles[name] = role_of(config, parameter.requires_grad)
    return roles


def rest_untrained(table: Species, trained: Collection[str]) -> None:
    """Leaving a parameter out of the optimizer freezes it, so the swarm moves it only if somebody asked for that."""
    for name, config in zip(table.names, table.configs, strict=True):
        if name not in trained and unconfigured(config):
            config.operational = False
            config.clone = True  # it is already stored for each particle


def unconfigured(config: ParamConfig) -> bool:
    return "operational" not in config.explicit and config.bounds is None


def check_roles(table: Species, roles: dict[str, Role]) -> None:
    """Refuse configs that no longer fit the storage of a running fit."""
    for name, config in zip(table.names, table.configs, strict=True):
        if (role_of(config, trainable=True) is Role.OWN) != (roles[name] is Role.OWN):
            raise RuntimeError(
                f"{config} would change how {name!r} is stored ({roles[name].value}), which a running fit cannot do; "
                "set it before fit, or start with clone=True, which lets operational change at any time."
            )
