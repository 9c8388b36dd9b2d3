"""Whether the first particle can stand for all, in what hooks may have done to each apart from its attributes."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from lightning_particles.particles.internals import gradient_hooks
from lightning_particles.replica.attributes import same
from lightning_particles.runtime import pytorch
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.reasons import NotVectorizable


def check_alike(particles: Particles, parameters: Sequence[dict[str, nn.Parameter]]) -> None:
    """`parameters` has each particle's, by name."""
    for name, first in parameters[0].items():
        for other in (each[name] for each in parameters):
            if gradient_hooks(other):
                raise NotVectorizable(f"{name!r} has a gradient hook")
            if other.requires_grad != first.requires_grad:
                raise NotVectorizable(f"only some particles train {name!r}")
            if (vars(first) or vars(other)) and not same(vars(first), vars(other)):
                raise NotVectorizable(f"the particles differ in an attribute of {name!r}")
    hooks = [_forward_hooks(module) for module in particles.modules]
    if not all(same(hooks[0], other, depth=8) for other in hooks[1:]):
        raise NotVectorizable("the particles' layers have different forward hooks")
    settings = particles.optimizations[0].schedule_state()
    for optimization in particles.optimizations:
        if not same(settings, optimization.schedule_state(), depth=8):
            raise NotVectorizable("the particles' optimizers or schedulers were given different settings")
        if pytorch.has_step_hooks(optimization.optimizers[0]):
            raise NotVectorizable("the optimizer has step hooks")


def _forward_hooks(module: nn.Module) -> dict[str, list[Any]]:
    found = {}
    for name, layer in module.named_modules():
        if any(pytorch.backward_hooks(layer)):
            raise NotVectorizable(f"{name or type(layer).__name__!r} has a backward hook")
        if any(isinstance(hook, SpectralNorm) for hook in pytorch.forward_hooks(layer)[0].values()):
            raise NotVectorizable(
                f"{name!r} keeps its normalised weight in an attribute; use torch.nn.utils.parametrizations"
            )
        if any(tables := pytorch.forward_hooks(layer)):
            found[name] = [_captured(hook, module) for table in tables for hook in table.values()]
    return found


def _captured(hook: Any, module: nn.Module) -> list[Any]:
    """The code of a hook and the values bound into it. A particle's own tensors count by their place."""
    if isinstance(hook, partial):
        code, values = _captured(hook.func, module), [*hook.args, *hook.keywords.values()]
    elif isinstance(hook, FunctionType):
        cells = [cell.cell_contents for cell in hook.__closure__ or ()]
        code, values = [id(hook.__code__)], [*(hook.__defaults__ or ()), *(hook.__kwdefaults__ or {}).values(), *cells]
    else:
        return [hook]
    if any(isinstance(value, Tensor) for value in values):
        places = {id(each): place for place, each in enumerate((*module.parameters(), *module.buffers()))}
        values = [places.get(id(value), value) for value in values]
    return code + values
