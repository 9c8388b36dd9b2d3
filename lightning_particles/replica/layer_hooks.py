"""The hooks on a module's layers and parameters, which are state as its attributes are."""

import zlib
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.runtime import graph, hook_tables, pytorch
from lightning_particles.runtime.namespaces import CALLBACKS

# The endings of the paths under which a layer's hooks stand among the attributes.
FORWARD, GRADIENT = "(hooks)", "(gradient hooks)"
_TABLES = {FORWARD: hook_tables.forward_tables, GRADIENT: hook_tables.gradient_tables}
_DEPTH = 6
# A larger tensor counts by its shape.
_MOST_NUMBERS = 1 << 20


class _UsesCallback(Exception):
    pass


def hooks_of(module: nn.Module) -> dict[str, dict[Any, Any]]:
    """The tables that are in use, by path."""
    return {
        f"{name}.{ending}" if name else ending: tables
        for name, layer in module.named_modules()
        for ending, read in _TABLES.items()
        if (tables := read(layer))
    }


def is_hooks(path: str) -> bool:
    return path.endswith((FORWARD, GRADIENT))


def tables_at(module: nn.Module, path: str) -> tuple[nn.Module | None, dict[Any, Any]]:
    """The layer, if the module has it, and its tables."""
    name, _, ending = path.rpartition(".")
    layer = dict(module.named_modules()).get(name)
    return layer, {} if layer is None else _TABLES[ending](layer)


def kind_of_hooks(tables: dict[Any, Any]) -> object:
    return kind_of_code(tuple((place, *each.values()) for place, each in tables.items() if isinstance(each, dict)))


def kind_of_code(code: Any) -> object:
    """Equal for functions with the same code and the same values bound into them, whichever copy they belong to.

    None if they use a callback, whose state may hold anything.
    """
    try:
        return _signature(code, _DEPTH)
    except _UsesCallback:
        return None


def _signature(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in graph.SCALARS:
        return value if value == value else "nan"
    if isinstance(value, CALLBACKS):
        raise _UsesCallback
    if not depth or isinstance(value, nn.Module | nn.Parameter):
        return kind.__name__
    if isinstance(value, Tensor):
        return tuple(value.shape), _checksum(value)
    if kind is tuple:
        return tuple(_signature(each, depth - 1) for each in value)
    if isinstance(value, FunctionType | MethodType | partial):
        code = (value.__qualname__, value.__code__.co_firstlineno) if isinstance(value, FunctionType) else ()
        return *code, *(_signature(each, depth - 1) for _, _, each in graph.captured(value))
    if isinstance(value, type):
        return value.__qualname__
    fields = graph.attributes(value).values() if callable(value) else ()
    return kind.__name__, *(_signature(each, depth - 1) for each in fields)


def _checksum(tensor: Tensor) -> int:
    if tensor.numel() > _MOST_NUMBERS or tensor.layout is not torch.strided or pytorch.is_batched(tensor):
        return 0
    return zlib.crc32(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
