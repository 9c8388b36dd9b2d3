"""Decide which objects belong to a module, so that a copy needs its own, and which it only refers to."""

import functools
import logging
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_particles.particles import internals
from lightning_particles.runtime import graph

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type, property, types.CodeType, types.EllipsisType}
    | {types.NotImplementedType, torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
WEAK = (weakref.ReferenceType, weakref.ProxyType, weakref.CallableProxyType)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodWrapperType)
_SHARED = (type, types.ModuleType, logging.Logger, Dataset, DataLoader)
_BARE_LAYER = tuple(vars(nn.Module()))
# By name, because this package imports neither Lightning nor a distributed build of PyTorch.
_SHARED_SERVICES = {"Trainer", "TrainerProxy", "Callback", "Fabric", "ProcessGroup"}
_SERVICE_PACKAGES = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_particles", "torch"}


class Ownership:
    """A survey of the objects that a module reaches.

    The module owns what it reaches without looking inside a function or a weak reference. What only a function
    reaches lies outside, and is copied only where it leads back to something owned.

    Attributes:
        owned: The owned objects, by id.
        shared: The objects that a copy holds as they are, by id.
        rebound: The functions and other outside objects that lead back to the module, by id.
        tensors: The owned tensors.
        empty_tables: The classes of the layers' unused tables of hooks and the like, by id. They are most of a layer.
    """

    def __init__(self, module: nn.Module, replaced: Container[int]) -> None:
        self.owned: dict[int, Any] = {}
        self.shared: dict[int, Any] = {}
        self.rebound: dict[int, Any] = {}
        self._replaced = replaced
        self._look_outside(self._look_inside(module))
        self.tensors = [item for item in self.owned.values() if isinstance(item, torch.Tensor)]
        layers = [vars(item) for item in self.owned.values() if issubclass(type(item), nn.Module)]
        tables = (layer.get(name) for layer in layers for name in _BARE_LAYER)
        self.empty_tables = {
            id(table): type(table)
            for table in tables
            if type(table) in (dict, OrderedDict, set) and not table and id(table) in self.owned
        }

    def _look_inside(self, module: nn.Module) -> list[Any]:
        border = []
        pending: list[Any] = [module]
        while pending:
            item = pending.pop()
            kind = type(item)
            key = id(item)
            if kind in ATOMS or key in self.owned:
                continue
            if key in self._replaced:
                self.owned[key] = item
                if issubclass(kind, torch.Tensor):
                    pending.extend(_contents(item))  # its hooks and attributes pass to the replacement
            elif _is_shared(kind):
                self.shared[key] = item
            elif issubclass(kind, _FUNCTIONS + WEAK):
                border.append(item)
            else:
                self.owned[key] = item
                pending.extend(_contents(item))
        return border

    def _look_outside(self, pending: list[Any]) -> None:
        outside: dict[int, Any] = {}
        referrers: dict[int, list[int]] = {}
        while pending:
            item = pending.pop()
            key = id(item)
            if key in outside or key in self.owned or key in self._replaced:
                continue
            outside[key] = item
            for target in self._targets(item):
                if type(target) not in ATOMS:
                    referrers.setdefault(id(target), []).append(key)
                    pending.append(target)
        # The empty tuple is one object for the whole interpreter, so reaching it proves nothing.
        leads_back = [key for key in referrers if key not in outside and not _is_constant(self.owned.get(key, self))]
        while leads_back:
            for key in referrers.get(leads_back.pop(), ()):
                if key in outside:
                    self.rebound[key] = outside.pop(key)
                    leads_back.append(key)
        self.shared.update(outside)

    def _targets(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if _is_shared(kind):
            return ()
        if issubclass(kind, WEAK):
            # Nothing would keep the copy of an outside referent alive.
            target = graph.referent(item)
            owner = target.__self__ if kind is weakref.WeakMethod and target is not None else target
            return [owner] if id(owner) in self.owned else ()
        if kind is types.FunctionType:
            # The cells count too, since a copy of the function shares those that do not lead back to the module.
            held = [child for _, _, child in graph.children(item)]
            return [*(item.__closure__ or ()), *held, *self.globals_of(item).values()]
        if issubclass(kind, _FUNCTIONS):
            return [item.__self__]
        if kind is types.CellType:
            return [graph.cell_contents(item)]
        return _contents(item)

    def globals_of(self, function: types.FunctionType) -> dict[str, Any]:
        """The owned modules and tensors that a function names as globals, as one written in a notebook does."""
        return {
            name: value
            for name, value in graph.named_globals(function).items()
            if id(value) in self.owned and isinstance(value, nn.Module | torch.Tensor)
        }


def _is_constant(item: Any) -> bool:
    return type(item) in ATOMS or (type(item) in (tuple, frozenset) and all(map(_is_constant, item)))


def _is_shared(kind: Any) -> bool:
    # Module classes stay out of the cache: a parametrized one would keep its module alive.
    return nn.Module not in kind.__mro__ and _is_shared_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_shared_class(kind: type) -> bool:
    return (
        any(base in _SHARED for base in kind.__mro__)
        or internals.is_compiler_state(kind)
        or any(
            base.__name__ in _SHARED_SERVICES and base.__module__.partition(".")[0] in _SERVICE_PACKAGES
            for base in kind.__mro__
        )
    )


def _contents(item: Any) -> list[Any]:
    kind = type(item)
    if kind is types.MethodType:
        return [child for _, _, child in graph.captured(item)]
    found: list[Any] = []
    if isinstance(item, dict):
        found += [*dict.keys(item), *dict.values(item)]
        if isinstance(item, defaultdict):
            found.append(item.default_factory)
    elif isinstance(item, list | tuple | set | frozenset | deque):
        found += item
    elif isinstance(item, functools.partial):
        found += [child for _, _, child in graph.captured(item)]
    elif isinstance(item, torch.Tensor):
        return [*vars(item).values(), *(hook for hooks in internals.gradient_hooks(item).values() for hook in hooks)]
    elif isinstance(item, nn.Module):
        if internals.is_compile_wrapper(kind):
            return list(vars(item).values())
        found.append(vars(item).get(internals.COMPILED_CALL))
        if internals.is_parametrized_class(kind):
            found += [f for p in vars(kind).values() if isinstance(p, property) for f in (p.fget, p.fset)]
    if kind.__module__ in ("builtins", "collections"):
        return found
    try:
        state = item.__getstate__()  # honours what a class chooses to leave out
    except Exception:
        state = getattr(item, "__dict__", None)
    return [*found, *state.values()] if type(state) is dict else [*found, state]
