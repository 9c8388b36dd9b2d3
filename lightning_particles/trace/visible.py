"""Whether guards can see all the state of an object. It must be written in Python, or be on a list here."""

import abc
import builtins
import collections
import functools
import itertools
import types
import weakref
from typing import Any

import numpy as np
import torch

from lightning_particles.runtime import tracing

# Comparing more than this in each step would cost what compiling saves.
_MOST_ITEMS = 5000
_LARGEST_ARRAY = 1 << 16
# A call of `print` is refused when it happens, and one of `getattr` or `vars` widens the guards.
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "callable", "chr", "divmod", "hasattr", "isinstance", "issubclass", "iter", "len", "max"}
    | {"min", "next", "ord", "pow", "round", "sorted", "sum", "repr", "format", "print", "getattr", "vars"}
)
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "_functools", "_bisect", "_abc", "_warnings"})
_CONTEXT = (torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype)
_KNOWN_CLASSES = frozenset(
    {each for table in (builtins, itertools) for each in vars(table).values() if isinstance(each, type)}
    | {types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType, types.GenericAlias}
    | {types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
    | {types.GetSetDescriptorType, types.MemberDescriptorType, types.MappingProxyType, types.SimpleNamespace}
    | {collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, weakref.ref}
    | {type(collections.namedtuple("Pair", "first").first), np.ndarray, np.ufunc}  # type: ignore[attr-defined]
    | {type(vars(abc.ABC)["_abc_impl"])}
    | {tracing.TENSOR_BASE, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo}
)
_HEAP_TYPE = 1 << 9


def is_visible(value: Any) -> bool:
    """An instance is judged by its class, which is visited too."""
    if isinstance(value, type):
        return all(map(_is_known, value.__mro__))
    if isinstance(value, types.BuiltinFunctionType):
        if not (value.__self__ is None or isinstance(value.__self__, types.ModuleType)):
            return True  # a method, whose object is visited
        if value.__self__ is builtins:
            return value.__name__ in _PURE_BUILTINS
        return value.__module__ in _PURE_MODULES or tracing.is_operator(value) or value in _CONTEXT
    if isinstance(value, dict | list | set | collections.deque):
        return len(value) <= _MOST_ITEMS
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
