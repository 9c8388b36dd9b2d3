"""Guards that give up on whatever they cannot see into, so that a step which passes them is sure to repeat itself.

`Guards` watches what Python holds. What is left is state inside C code, and names that are computed. So here all that
the step can reach must be written in Python or be on a list, and its code must spell out the attributes that it reads.
"""

import builtins
import collections
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_particles.runtime import pytorch, tracing
from lightning_particles.trace.guards import Guards, Origin, lookups

# Checking more than this in each step would cost what a replay saves.
_MOST_ITEMS = 5000
_LARGEST_ARRAY = 1 << 16
_COMPUTES_NAMES = frozenset(
    {"getattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller", "format", "format_map"}
    | {"__dict__", "__getattribute__", "__getattr__", "__globals__", "__reduce_ex__"}
)
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "callable", "chr", "divmod", "hasattr", "isinstance", "issubclass", "iter", "len", "max"}
    | {"min", "next", "ord", "pow", "round", "sorted", "sum"}
)
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "_functools", "_bisect", "_abc"})
_CONTEXT = (torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype)
_KNOWN_CLASSES = frozenset(
    {each for table in (builtins, itertools) for each in vars(table).values() if isinstance(each, type)}
    | {types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType, types.GenericAlias}
    | {types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
    | {types.GetSetDescriptorType, types.MemberDescriptorType, types.MappingProxyType, types.SimpleNamespace}
    | {collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, weakref.ref}
    | {type(collections.namedtuple("Pair", "first").first), np.ndarray, np.ufunc}  # type: ignore[attr-defined]
    | {tracing.TENSOR_BASE, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo}
)
_HEAP_TYPE = 1 << 9


class SureGuards(Guards):
    """`doubt` is told of each thing that the step may do unseen. After the first, nothing more is watched."""

    def __init__(
        self, module: nn.Module, inputs: Collection[Any], others: Mapping[str, Any], doubt: Callable[[str], None]
    ) -> None:
        self._tell = doubt
        self._doubted = False
        super().__init__(module, inputs, others)

    def name(self, code: types.CodeType, namespace: dict[str, Any], kind: Origin) -> None:
        if kind is not Origin.LIGHTNING and code not in self._codes:
            for name in _COMPUTES_NAMES.intersection(code.co_names):
                self._doubt(f"uses {name}")
            for operation, name, *_ in lookups(code):
                if operation == "MATCH_CLASS":
                    self._doubt("matches a class")
                elif operation == "LOAD_GLOBAL" and name not in namespace:
                    self._watch("", vars(builtins), name)
        super().name(code, namespace, kind)

    def call_into_torch(self, module: str) -> None:
        if module not in ("torch", "torch.autograd") and not module.startswith(tracing.PURE_MODULES):
            self._doubt(f"calls into {module}")

    def _doubt(self, does: str) -> None:
        self._doubted = True
        self._tell(does)

    def _visit(self, path: str, value: Any) -> None:
        if self._doubted:
            return
        if id(value) in self._seen or id(value) in self._inputs or _is_checkable(value):
            super()._visit(path, value)
        else:
            self._doubt(f"reaches {path or value!r}, whose state cannot be checked")

    def _visit_items(self, path: str, *views: Any) -> None:
        if len(self._items[2]) + len(views[0]) > _MOST_ITEMS:
            self._doubt(f"reaches {path!r}, which is too large to check")
        else:
            super()._visit_items(path, *views)


def _is_checkable(value: Any) -> bool:
    """Whether guards can see all of its state. An instance is judged by its class, which is visited too."""
    if isinstance(value, type):
        return all(map(_is_known, value.__mro__))
    if isinstance(value, types.BuiltinFunctionType):
        if not (value.__self__ is None or isinstance(value.__self__, types.ModuleType)):
            return True  # a method, whose object is visited
        if value.__self__ is builtins:
            return value.__name__ in _PURE_BUILTINS
        return value.__module__ in _PURE_MODULES or tracing.is_operator(value) or value in _CONTEXT
    if isinstance(value, Tensor):
        with pytorch.without_function_modes():
            return not value.requires_grad  # a replay would give it no gradient
    return not isinstance(value, np.ndarray) or (value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject)


def _is_known(kind: type) -> bool:
    """Whether the class is on the list, or adds no C code to its bases."""
    if kind in _KNOWN_CLASSES or issubclass(kind, np.number | np.bool_) or kind is np.generic:
        return True
    in_c = types.MethodDescriptorType | types.WrapperDescriptorType | types.GetSetDescriptorType
    return bool(kind.__flags__ & _HEAP_TYPE) and not any(
        (isinstance(member, in_c) and member.__objclass__ is kind and key not in ("__dict__", "__weakref__"))
        or (isinstance(member, types.BuiltinFunctionType) and member.__self__ is kind)
        for key, member in vars(kind).items()
    )
