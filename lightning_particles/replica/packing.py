"""Objects that are not plain data, as bytes that another copy of the module, on any rank, can make its own."""

import importlib
import io
import logging
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from lightning_particles.particles.internals import is_parametrized_class
from lightning_particles.runtime import graph
from lightning_particles.runtime.hook_tables import parametrize_class
from lightning_particles.runtime.namespaces import CALLBACKS, DATA_MODULES, LOGGERS, TRAINERS

# What a module refers to but does not own.
SERVICES = (
    *(Dataset, DataLoader, *DATA_MODULES, *TRAINERS, *CALLBACKS, *LOGGERS),
    *(logging.Logger, Optimizer, LRScheduler, ModuleType),
)
# Pickle cannot name a class that was defined in a function, or the globals of code that is in no module.
_LOCAL_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_WITH_OWN_GLOBALS: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
# The last version of marshal whose bytes do not depend on reference counts.
_STABLE = 2


@dataclass(frozen=True)
class Packed:
    """A value on its way between copies. It never goes into a checkpoint.

    Attributes:
        data: None if the value cannot be pickled, in which case it stays with its copy.
        kind: What identifies a function, a layer or a helper object. Such a value counts as unchanged while its kind
            is, since its fields have paths of their own.
    """

    data: bytes | None
    kind: object = None

    def __reduce__(self) -> Any:
        return "ABSENT" if self is ABSENT else (Packed, (self.data, self.kind))


# Stands for an attribute that was deleted, or never set.
ABSENT = Packed(None, "absent")


def pack(value: Any, names: Mapping[int, Any] | Callable[[Any], Any], services: bool = False) -> bytes | None:
    """Objects that have a name go by it. Any other of the SERVICES fails, unless allowed.

    Args:
        names: By id, or a function that gives an object's name or None.
    """
    file = io.BytesIO()
    try:
        _Pickler(file, names if callable(names) else lambda item: names.get(id(item)), services).dump(value)
    except Exception:  # a class's own __reduce__ may raise anything
        return None
    return file.getvalue()


def unpack(data: bytes, part: Callable[[Any], Any], device: torch.device) -> Any:
    """`part` gives the receiver's object for a name. Tensors that were on an accelerator go to `device`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            how, *rest = reference
            if how == "part":
                return part(*rest)
            if how == "class":
                return _LOCAL_CLASSES.get(*rest) or _subclass(object, *rest)
            if how == "module":
                return importlib.import_module(*rest)
            if how == "globals":
                name, key = rest
                known = _WITH_OWN_GLOBALS.get(key)
                return known.__globals__ if known else vars(importlib.import_module(name))
            raw, dtype, shape, on_cpu = rest
            flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
            return flat.view(shape).to("cpu" if on_cpu else device)

    return Unpickler(io.BytesIO(data)).load()


@dataclass
class _GlobalsOf:
    function: FunctionType


class _Pickler(pickle.Pickler):
    """It also takes lambdas and nested functions. Their variables are copied, and their globals stay shared."""

    def __init__(self, file: io.BytesIO, name_of: Callable[[Any], Any], services: bool) -> None:
        super().__init__(file)
        self._name_of, self._services = name_of, services

    def persistent_id(self, item: Any) -> Any:
        if type(item) in graph.SCALARS:
            return None
        if (name := self._name_of(item)) is not None:
            return "part", name
        if isinstance(item, Tensor) and type(item) is not nn.Parameter:
            # PyTorch's own pickle holds an address, so equal tensors would not give equal bytes.
            raw = item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
            return "tensor", raw, item.dtype, tuple(item.shape), item.is_cpu
        if isinstance(item, type) and item.__module__ != "builtins" and not _is_importable(item):
            _LOCAL_CLASSES[item.__qualname__] = item
            return "class", item.__qualname__
        if isinstance(item, ModuleType):
            return "module", item.__name__
        if isinstance(item, _GlobalsOf):
            scope = item.function.__globals__
            if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope:
                return "globals", scope["__name__"], None
            _WITH_OWN_GLOBALS[id(scope)] = item.function
            return "globals", scope.get("__name__", "__main__"), id(scope)
        if isinstance(item, SERVICES) and not self._services:
            raise TypeError("a service belongs to no copy")
        return None

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is nn.Parameter:
            return nn.Parameter, (item.detach().clone(), item.requires_grad)
        if kind is partial:
            vars(item)  # this makes its dict, so that its bytes do not depend on whether anything has looked there
        if kind is MethodType:  # pickle would look its name up again, and find what wraps it
            return _method, (item.__func__, item.__self__)
        if kind is CellType:
            contents = graph.cell_contents(item, ABSENT)
            return _cell, (), {} if contents is ABSENT else {"cell_contents": contents}, None, None, _set_fields
        if kind is FunctionType and not _is_importable(item):
            parts = marshal.dumps(item.__code__, _STABLE), _GlobalsOf(item), item.__name__, item.__closure__
            return _function, parts, {name: getattr(item, name) for name in _FUNCTION_FIELDS}, None, None, _set_fields
        if isinstance(item, nn.Module) and is_parametrized_class(kind):
            return _layer, kind.__bases__[:1], vars(item), None, None, _set_parametrized
        return NotImplemented


def _method(function: Any, owner: Any) -> MethodType:
    return MethodType(function, owner)


def _cell() -> CellType:
    return CellType()


def _function(code: bytes, scope: dict[str, Any], name: str, cells: Any) -> FunctionType:
    return FunctionType(marshal.loads(code), scope, name, None, cells)


def _set_fields(item: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(item, name, value)


def _layer(kind: type) -> Any:
    return object.__new__(kind)


def _set_parametrized(layer: nn.Module, state: dict[str, Any]) -> None:
    vars(layer).update(state)
    parametrize_class(layer)


def _is_importable(item: Any) -> bool:
    home = sys.modules.get(item.__module__)
    return reduce(lambda owner, name: getattr(owner, name, None), item.__qualname__.split("."), home) is item


def _subclass(base: type, name: str) -> type | None:
    children: list[type] = type.__subclasses__(base)
    for child in reversed(children):
        found = child if child.__qualname__ == name else _subclass(child, name)
        if found is not None:
            return found
    return None
