"""Arithmetic on whole models."""

from __future__ import annotations

import numbers
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_particles.particles.config import ParamConfig
from lightning_particles.particles.copying import copy_module
from lightning_particles.particles.species import (
    ROOT_IDS,
    TABLE,
    TableHolder,
    as_written,
    describe,
    difference,
    holders,
    settle,
)

# A module cannot see its parent, and `self.layers.append(particle)` tells nobody. So a Particle that needs the
# root's ids looks for it here. Copies stay out: they inherit their ids, and there may be thousands.
_constructed: weakref.WeakValueDictionary[int, Particle] = weakref.WeakValueDictionary()


class Particle(TableHolder):
    """A module that can be added, scaled and drawn at random like one vector of its operational parameters.

    Every operation that returns a particle leaves its operands untouched and records no gradient. The result has its
    own buffers and metrics, copied from the left-hand particle.

    >>> class Line(Particle):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.slope = nn.Parameter(torch.tensor(3.0))
    ...         self.offset = nn.Parameter(torch.tensor(1.0))
    ...         self.set_param_config(operational=False, name="offset")
    >>> line = Line()
    >>> [parameter.item() for parameter in (2 * line + line).parameters()]
    [9.0, 1.0]
    """

    # Makes a NumPy scalar on the left defer to the reflected operators below.
    __array_ufunc__ = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _constructed[id(self)] = self

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        """Set switches and tags, for the whole species, on this module's parameters or on those under ``name``.

        ``name`` is a dotted submodule or parameter name, or a glob. A switch left at None stays as it is.
        """
        settle(self).set_param_config(operational, clone, name, **tags)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        """Call ``fn(param_id, config)`` for this module's parameters, or those under ``name``, in id order."""
        if not callable(fn):
            raise TypeError(f"fn must be a function of (param_id, config), got {fn!r}.")
        ids = _root_ids(self)
        table = vars(self)[TABLE]
        # A tie to an earlier layer puts the root's ids out of this module's order.
        chosen = sorted(table.select(name), key=ids.__getitem__)
        part = type(table)(*([column[i] for i in chosen] for column in (table.names, table.shapes, table.configs)))
        part.apply_param_config(lambda i, config: fn(ids[chosen[i]], config))

    def get_param_id(self, parameter: Tensor) -> int:
        """Return the parameter's index in the root's ``parameters()``, which is the same in every particle."""
        for param_id, own in zip(_root_ids(self), self.parameters(), strict=True):
            if own is parameter:
                return param_id
        raise ValueError(
            f"parameter is not one of this {type(self).__name__}'s parameters; pass the nn.Parameter itself, to the "
            "particle that holds it."
        )

    def clone(self) -> Self:
        """Return a new particle of the species with the same values."""
        return self.map_params(lambda _, parameter: parameter)

    def randn(self, generator: torch.Generator | None = None) -> Self:
        """Return a new particle of the species whose operational parameters are standard normal."""
        return self.map_params(lambda _, parameter: _draw(torch.randn, parameter, generator))

    def rand(self, generator: torch.Generator | None = None) -> Self:
        """Return a new particle of the species whose operational parameters are uniform on [0, 1)."""
        return self.map_params(lambda _, parameter: _draw(torch.rand, parameter, generator))

    def clone_from(self, module: nn.Module) -> Self:
        """Return a new particle of the species with the parameter and buffer values of any module of its structure.

        A parameter that the species shares (``operational=False, clone=False``) stays the species' own, unchanged.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}.")
        own, source = describe(self), describe(module)
        if problem := difference(own, source, "this particle", "module"):
            raise ValueError(f"clone_from needs a module of the same structure, but {problem}.")
        configs = settle(self).configs
        values = [
            None if _is_shared(config) else parameter
            for config, parameter in zip(configs, module.parameters(), strict=True)
        ]
        return _offspring(self, values, _matching_buffers(self, module))

    def detach(self) -> Self:
        """Return a particle with the same parameter objects, in a new species with copies of the configs."""
        settle(self)
        result = copy_module(self, {id(parameter): parameter for parameter in self.parameters()})
        vars(result)[ROOT_IDS] = range(len(vars(result)[TABLE].names))  # it is a root now, even if self is not
        settle(result)
        return result

    def map_params(self, fn: Callable[..., Tensor], *others: Particle) -> Self:
        """Return a new particle whose operational parameters are ``fn(config, parameter, *other_parameters)``.

        ``fn`` runs without autograd and must not edit its tensors. The other parameters follow their ``clone`` switch.
        """
        return _offspring(self, _compute(self, fn, others))

    def __pos__(self) -> Self:
        return self.clone()

    def __neg__(self) -> Self:
        return self.map_params(lambda _, parameter: -parameter)

    def __add__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.add, other)

    def __sub__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.sub, other)

    def __mul__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.mul, other)

    def __truediv__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.truediv, other)

    def __pow__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.pow, other)

    def __radd__(self, other: float | Tensor) -> Self:
        return _binary(self, lambda a, b: b + a, other)

    def __rsub__(self, other: float | Tensor) -> Self:
        return _binary(self, lambda a, b: b - a, other)

    def __rmul__(self, other: float | Tensor) -> Self:
        return _binary(self, lambda a, b: b * a, other)

    def __rtruediv__(self, other: float | Tensor) -> Self:
        return _binary(self, lambda a, b: b / a, other)

    def __rpow__(self, other: float | Tensor) -> Self:
        return _binary(self, lambda a, b: b**a, other)

    def __iadd__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.add, other, in_place=True)

    def __isub__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.sub, other, in_place=True)

    def __imul__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.mul, other, in_place=True)

    def __itruediv__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.truediv, other, in_place=True)

    def __ipow__(self, other: Self | float | Tensor) -> Self:
        return _binary(self, operator.pow, other, in_place=True)


# The helpers are functions, so that Particle takes no names from the classes that it is mixed with.


def _binary(particle: Particle, op: Callable[[Any, Any], Tensor], other: Any, in_place: bool = False) -> Any:
    if isinstance(other, nn.Module):
        values = _compute(particle, lambda _, a, b: op(a, b), [other])
    elif isinstance(other, numbers.Real | Tensor):
        number = _as_number(other)
        values = _compute(particle, lambda _, a: op(a, number), [])
    else:
        return NotImplemented
    if not in_place:
        return _offspring(particle, values)
    # Nothing is written until every value is known, so a failure changes nothing.
    with torch.no_grad():
        for parameter, value in zip(particle.parameters(), values, strict=True):
            if value is not None:
                parameter.copy_(value)
    return particle


def _as_number(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if value.numel() != 1:
        raise ValueError(
            f"A particle combines with a number or a particle, got a tensor of shape {tuple(value.shape)}; use "
            "map_params for anything else."
        )
    return value.item()


def _compute(particle: Particle, fn: Callable[..., Tensor], others: Sequence[nn.Module]) -> list[Tensor | None]:
    """Return the new value of each parameter, or None where the operation does not apply."""
    for other in others:
        _check_same_species(particle, other)
    table = settle(particle)
    rows = zip(table.names, table.configs, particle.parameters(), *(o.parameters() for o in others), strict=True)
    values: list[Tensor | None] = []
    with torch.no_grad():
        for name, config, parameter, *operands in rows:
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"The lazy parameter {name!r} has no shape yet; run one batch through the model first."
                )
            # Integers are indices or counts: a mean of two is meaningless.
            if not config.operational or not (parameter.is_floating_point() or parameter.is_complex()):
                values.append(None)
                continue
            try:
                value = fn(config, parameter, *operands)
            except Exception as error:
                error.add_note(f"Raised for the parameter {name!r}.")
                raise
            if not isinstance(value, Tensor):
                raise TypeError(f"fn must return a tensor, got {type(value).__name__} for the parameter {name!r}.")
            if value.shape != parameter.shape:
                raise ValueError(
                    f"fn must return the shape {tuple(parameter.shape)} for the parameter {name!r}, got "
                    f"{tuple(value.shape)}."
                )
            values.append(value)
    return values


def _check_same_species(particle: Particle, other: nn.Module) -> None:
    if not isinstance(other, Particle):
        raise TypeError(
            f"The other operand must be a Particle, got {type(other).__name__}; particle.clone_from(module) turns a "
            "module of the same structure into one."
        )
    # Before settling, so that a particle whose change of structure is undone is still of its species.
    if problem := difference(describe(particle), describe(other), "the first", "the second"):
        raise ValueError(
            f"The particles differ in structure: {problem}. Finish building the model, then clone() the others from it."
        )
    table = settle(particle)
    for name, ours, theirs in zip(table.names, table.configs, settle(other).configs, strict=True):
        if ours is not theirs:
            raise ValueError(
                f"The particles are of different species: each has its own config for the parameter {name!r}. Bring "
                "one into the other's species with first.clone_from(second)."
            )


def _offspring(particle: Any, values: Sequence[Tensor | None], buffers: dict[int, Tensor] | None = None) -> Any:
    """Copy a settled particle within its species, with these values in place of its parameters'."""
    replace: dict[int, Any] = {id(vars(holder)[TABLE]): vars(holder)[TABLE] for holder in holders(particle)}
    replace.update(buffers or {})
    for config, parameter, value in zip(vars(particle)[TABLE].configs, particle.parameters(), values, strict=True):
        replace[id(config)] = config
        if value is not None:
            replace[id(parameter)] = nn.Parameter(_like(parameter, value), parameter.requires_grad)
        elif _is_shared(config):
            replace[id(parameter)] = parameter
    return copy_module(particle, replace)


def _matching_buffers(particle: Particle, module: nn.Module) -> dict[int, Tensor]:
    source = {as_written(name): buffer for name, buffer in module.named_buffers(remove_duplicate=False)}
    buffers = {}
    for name, buffer in particle.named_buffers():
        value = source.get(as_written(name))
        if value is None:
            continue
        if value.shape != buffer.shape:
            raise ValueError(
                f"clone_from needs a module of the same structure, but the buffer {name!r} has the shape "
                f"{tuple(buffer.shape)} in this particle and {tuple(value.shape)} in module."
            )
        buffers[id(buffer)] = _like(buffer, value)
    return buffers


def _like(template: Tensor, value: Tensor) -> Tensor:
    """Return the value in new storage, with the template's dtype, device and memory layout."""
    with torch.inference_mode(False), torch.no_grad():
        return torch.empty_like(template).copy_(value)


def _is_shared(config: ParamConfig) -> bool:
    return not config.operational and not config.clone


def _draw(sample: Callable[..., Tensor], like: Tensor, generator: torch.Generator | None) -> Tensor:
    # By shape, not by layout, and on the generator's device: a seed gives the same values wherever the model is.
    device = like.device if generator is None else generator.device
    return sample(like.shape, generator=generator, dtype=like.dtype, device=device)


def _root_ids(particle: Particle) -> Sequence[int]:
    root = particle
    for candidate in list(_constructed.values()):
        if candidate is not root and any(module is root for module in candidate.modules()):
            root = candidate
    settle(root)
    return vars(particle)[ROOT_IDS]
