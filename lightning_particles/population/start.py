"""Where the particles start."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles import Species, copy_module
from lightning_particles.population.held import Held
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
    if init == "reset" and not any(map(_reset_method, module.modules())) and not any(map(_varies, module.parameters())):
        raise ValueError(
            "init='reset' calls reset_parameters(), which no layer of the model has, and its weights are constants; "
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
    if init == "reset":
        names = [name for name in owned if name in trained or name in names]
    if callable(init) or init == "copy" or not storage.modules:
        names = []
    held = Held(storage.modules[0]) if names else None
    drawn, written = _reset_trial(storage.modules[0], names) if init == "reset" and names else ((), ())
    for index, module in zip(indices, storage.modules, strict=True):
        parameters = dict(module.named_parameters())
        with keyed(derive(seed, "init", index), _device(module)):
            if callable(init):
                init(module, index)
            if held is None or (init == "perturb" and index == first_index):
                continue
            masks = {}
            for name in names:
                # Zeros are just a start where the swarm alone searches, or in a vector for which a box is given.
                sparse = name in trained and (parameters[name].dim() > 1 or not configs[name].bounds)
                masks[name] = held.of(name, parameters[name], sparse)
            kept = {name: as_real(parameters[name])[mask] for name, mask in masks.items() if mask is not None}
            if init == "reset":
                _reset(module, names)
                parameters = dict(module.named_parameters())
            for name, mask in masks.items():
                value, bounds = as_real(parameters[name]), configs[name].bounds
                free = value if mask is None else value[~mask]
                if name in drawn or not free.numel() or not value.is_floating_point():
                    pass
                elif init == "uniform" and bounds:
                    value.copy_(bounds[0] + (bounds[1] - bounds[0]) * torch.rand(value.shape, dtype=torch.float64))
                elif init == "reset" and name not in written and _varies(free):
                    value.copy_(_drawn_like(free, value.shape))
                elif init == "reset" or index != first_index:
                    noise = torch.randn(value.shape, dtype=torch.float32) * _noise(free, bounds, name in trained)
                    value.add_(noise.to(value))
                if mask is not None:
                    value[mask] = kept[name]
        if init == "reset" and index == first_index:
            _name_unchanged([name for name, mask in masks.items() if mask is not None and mask.all()])
    storage.collect()


def _device(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def _varies(values: Tensor) -> bool:
    return bool(values.numel() and (values != values.reshape(-1)[0]).any())


def _drawn_like(values: Tensor, shape: torch.Size) -> Tensor:
    """New numbers with the distribution of these, and within their range, so that a positive scale stays positive."""
    ordered = values.detach().reshape(-1).cpu().double().sort().values
    places = torch.rand(shape, dtype=torch.float64) * (len(ordered) - 1)
    return torch.lerp(ordered[places.long()], ordered[places.long() + 1], places.frac())


def _name_unchanged(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"init='reset' leaves {', '.join(map(repr, names))} equal in all particles, because every entry is "
            "padding, masked or not finite. To set them yourself, use init=fn(module, index).",
            stacklevel=1,
        )


def _noise(value: Tensor, bounds: tuple[float, float] | None, trained: bool) -> float:
    if bounds and not trained and bounds[1] - bounds[0] < float("inf"):
        return _BOX_NOISE * (bounds[1] - bounds[0])
    value = value.float().clone()
    spread = float(value.std(correction=0)) or float(value.abs().mean()) or (0.01 if trained else 1.0)
    return spread * (_TRAINED_NOISE if trained else _SWARM_ONLY_NOISE)


def _reset_method(layer: nn.Module) -> Callable[[], object] | None:
    # Attention layers spell it with an underscore.
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def _reset_trial(module: nn.Module, names: list[str]) -> tuple[set[str], set[str]]:
    """The parameters that the layers' resets draw at random, and those that they set at all."""

    def outcome(key: int, shift: int) -> dict[str, Tensor]:
        copy = copy_module(module)
        for name in names:
            copy.get_parameter(name).add_(shift)
        with keyed(key, _device(copy)):
            _reset(copy, names)
        return {name: copy.get_parameter(name).nan_to_num() for name in names}

    first = outcome(0, 0)
    drawn = {name for name, value in outcome(1, 0).items() if not torch.equal(value, first[name])}
    return drawn, {name for name, value in outcome(0, 1).items() if torch.equal(value, first[name])}


def _reset(module: nn.Module, names: list[str]) -> None:
    resettable = {id(module.get_parameter(name)) for name in names}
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
