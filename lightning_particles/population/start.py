"""Where the particles start."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles import Species, copy_module
from lightning_particles.population.held import Held
from lightning_particles.population.keys import derive, kept_random_state, keyed, seed_all, seed_torch
from lightning_particles.population.roles import Role
from lightning_particles.population.storage import Storage, parameters_by_name
from lightning_particles.population.world import as_real

INITS = ("perturb", "copy", "reset", "uniform")
Init = str | Callable[[Any, int], object]
Bounds = tuple[float, float] | None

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
    storage: Storage,
    table: Species,
    init: Init,
    indices: Sequence[int],
    firsts: Collection[int],
    trained: Collection[str],
    seed: int,
) -> None:
    """Move this shard's particles from the user's weights to their starts. The indices in `firsts` stay put."""
    configs = dict(zip(table.names, table.configs, strict=True))
    owned = [name for name in table.names if storage.roles[name] is Role.OWN]
    # With nothing operational, the particles would be identical, so their own trained weights take the noise.
    names = [name for name in owned if configs[name].operational] or [name for name in owned if name in trained]
    if init == "reset":
        names = [name for name in owned if name in trained or name in names]
    if not storage.modules or init == "copy" or not (names or callable(init)):
        return
    mover = None if callable(init) else _Mover(storage, {name: configs[name].bounds for name in names}, init, trained)
    device = _device(storage.modules[0])
    runs_model = callable(init) or init == "reset"
    # The model's own code may also draw from Python and NumPy.
    seed_generators = seed_all if runs_model else seed_torch
    with kept_random_state(device):
        for index, module in zip(indices, storage.leads, strict=True):
            seed_generators(derive(seed, "init", index), device)
            if callable(init):
                init(module, index)
            elif mover and (init != "perturb" or index not in firsts):
                mover.move(module, index in firsts)
    if runs_model:
        storage.collect()


class _Mover:
    """Moves one particle at a time. What it measures on weights that all particles start with, it measures once."""

    def __init__(self, storage: Storage, bounds: Mapping[str, Bounds], init: str, trained: Collection[str]) -> None:
        self._bounds = bounds
        self._init = init
        self._trained = trained
        self._held = Held(storage.modules[0])
        self._drawn: set[str] = set()
        self._written: set[str] = set()
        if init == "reset":
            self._drawn, self._written = _reset_trial(storage.modules[0], [*bounds])
        # Hooks have run by now, and may have given each particle its own values.
        stacks = {name: storage.stacked[name] for name in bounds}
        self._alike = {name for name, stack in stacks.items() if torch.equal(stack, stack[:1].expand_as(stack))}
        self._masks: dict[str, Tensor | None] = {}
        self._noises: dict[str, float] = {}

    def move(self, module: nn.Module, first: bool) -> None:
        init = self._init
        parameters = parameters_by_name(module)
        masks = {name: self._mask(name, parameters[name]) for name in self._bounds}
        kept = {name: as_real(parameters[name])[mask] for name, mask in masks.items() if mask is not None}
        if init == "reset":
            reset_layers(module, [*masks])
            parameters = parameters_by_name(module)
        for name, mask in masks.items():
            value = as_real(parameters[name])
            bounds = self._bounds[name]
            free = value if mask is None else value[~mask]
            if name in self._drawn or not free.numel() or not value.is_floating_point():
                pass
            elif init == "uniform" and bounds:
                value.copy_(bounds[0] + (bounds[1] - bounds[0]) * torch.rand(value.shape, dtype=torch.float64))
            elif init == "reset" and name not in self._written and _varies(free):
                value.copy_(_drawn_like(free, value.shape))
            elif init == "reset" or not first:
                value.add_(torch.randn(value.shape, dtype=torch.float32).mul_(self._noise(name, free)).to(value))
            if mask is not None:
                value[mask] = kept[name]
        if init == "reset" and first:
            _name_unchanged([name for name, mask in masks.items() if mask is not None and mask.all()])

    def _mask(self, name: str, parameter: Tensor) -> Tensor | None:
        if name not in self._masks or name not in self._alike:
            # Zeros are just a start where the swarm alone searches, or in a vector for which a box is given.
            sparse = name in self._trained and (parameter.dim() > 1 or not self._bounds[name])
            self._masks[name] = self._held.of(name, parameter, sparse)
        return self._masks[name]

    def _noise(self, name: str, free: Tensor) -> float:
        if name not in self._noises or name not in self._alike or self._init == "reset":
            self._noises[name] = _noise(free, self._bounds[name], name in self._trained)
        return self._noises[name]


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


def _noise(value: Tensor, bounds: Bounds, trained: bool) -> float:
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
            reset_layers(copy, names)
        return {name: copy.get_parameter(name).nan_to_num() for name in names}

    first = outcome(0, 0)
    drawn = {name for name, value in outcome(1, 0).items() if not torch.equal(value, first[name])}
    return drawn, {name for name, value in outcome(0, 1).items() if torch.equal(value, first[name])}


def reset_layers(module: nn.Module, names: list[str]) -> None:
    resettable = {id(module.get_parameter(name)) for name in names}
    # Children first, as in construction, so that a parent's scheme wins.
    for layer in reversed(list(module.modules())):
        method = _reset_method(layer)
        ids = {id(parameter) for parameter in layer.parameters()}
        if method and ids & resettable:
            kept = [
                (parameter, parameter.clone()) for parameter in layer.parameters() if id(parameter) not in resettable
            ]
            method()
            for parameter, value in kept:
                parameter.copy_(value)
