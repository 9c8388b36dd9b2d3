"""Where the particles start."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles import Species
from lightning_particles.population.keys import derive, keyed
from lightning_particles.population.roles import Role
from lightning_particles.population.storage import Storage
from lightning_particles.population.world import as_real

INITS = ("perturb", "copy", "reset", "uniform")
Init = str | Callable[[Any, int], object]

# Noise as a share of a tensor's own spread. Gradient steps spread trained weights further; nothing spreads the others.
_TRAINED_NOISE = 0.1
_SWARM_ONLY_NOISE = 0.2
_BOX_NOISE = 0.25


def check_init(init: Init, table: Species, module: nn.Module) -> None:
    if init == "uniform" and not any(config.operational and config.bounds for config in table.configs):
        raise ValueError(
            "init='uniform' draws within bounds, but no operational parameter has any; "
            "set them with param_config={'<name>': {'bounds': (low, high)}}."
        )
    if init == "reset" and not any(_reset_method(layer) for layer in module.modules()):
        raise ValueError(
            "init='reset' calls reset_parameters(), which no layer of the model has; "
            "use init='uniform' with bounds, or init=fn(module, index)."
        )


@torch.no_grad()
def scatter(
    storage: Storage, table: Species, init: Init, indices: range, first_index: int, trained: Collection[str], seed: int
) -> None:
    """Move this shard's particles from the user's weights to their starts. The species' first index stays put."""
    configs = dict(zip(table.names, table.configs, strict=True))
    owned = [name for name in table.names if storage.roles[name] is Role.OWN]
    # With nothing operational, the particles would be identical, so their own trained weights take the noise.
    names = [name for name in owned if configs[name].operational] or [name for name in owned if name in trained]
    for index, module in zip(indices, storage.modules, strict=True):
        parameters = dict(module.named_parameters())
        device = next((parameter.device for parameter in parameters.values()), torch.device("cpu"))
        with keyed(derive(seed, "init", index), device):
            if callable(init):
                init(module, index)
            elif init == "reset":
                _reset(module, {id(parameters[name]) for name in owned if name in trained or name in names})
            elif init != "copy":
                for name in names:
                    value, bounds = as_real(parameters[name]), configs[name].bounds
                    if init == "uniform" and bounds:
                        value.copy_(bounds[0] + (bounds[1] - bounds[0]) * torch.rand(value.shape, dtype=torch.float64))
                    elif index != first_index:
                        noise = torch.randn(value.shape, dtype=torch.float32) * _noise(value, bounds, name in trained)
                        value.add_(noise.to(value))
    storage.collect()


def _noise(value: Tensor, bounds: tuple[float, float] | None, trained: bool) -> float:
    if bounds and not trained and bounds[1] - bounds[0] < float("inf"):
        return _BOX_NOISE * (bounds[1] - bounds[0])
    value = value.float().clone()
    spread = float(value.std(correction=0)) or float(value.abs().mean()) or (0.01 if trained else 1.0)
    return spread * (_TRAINED_NOISE if trained else _SWARM_ONLY_NOISE)


def _reset_method(layer: nn.Module) -> Callable[[], object] | None:
    # Attention layers spell it with an underscore.
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def _reset(module: nn.Module, resettable: set[int]) -> None:
    # Children first, as in construction, so that a parent's scheme wins.
    for layer in reversed(list(module.modules())):
        method, ids = _reset_method(layer), {id(parameter) for parameter in layer.parameters()}
        if method and ids & resettable:
            kept = [
                (parameter, parameter.clone()) for parameter in layer.parameters() if id(parameter) not in resettable
            ]
            method()
            for parameter, value in kept:
                parameter.copy_(value)
