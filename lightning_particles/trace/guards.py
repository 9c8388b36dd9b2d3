"""The Python state on which a traced step depends, and the check that it is still the same.

It starts from the module and the globals of the code that runs, and follows every attribute that this code names. That
errs toward too much, which only costs another trace. What it reaches and cannot see into prevents compiling.
"""

import builtins
import gc
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ProxyTypes, ReferenceType

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_particles.replica.attributes import own_items, same
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime import graph, pytorch, tracing
from lightning_particles.runtime.graph import SCALARS, generator_state
from lightning_particles.trace.names import Origin, importable, lookups, names_in, origin
from lightning_particles.trace.visible import is_visible

_ABSENT = object()
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__"})
_DICT_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_OPTIMIZERS = frozenset({"optimizers", "lr_schedulers", "lr_scheduler_configs"})


class Guards:
    """The guards of one trace. Each is added as the step runs, before the code that could change what it watches.

    Args:
        inputs: The ids of the tensors, and the `(id of a dict, key)` of the attributes, that a program is given anew.
        others: What else the step can reach, by name, such as the arguments of its hooks.

    Attributes:
        unseen: The first thing that the step can do or reach, and that no guard can follow.
        tensors: Those that the guards have come to.
    """

    def __init__(self, module: nn.Module, inputs: Collection[Any], others: Mapping[str, Any]) -> None:
        self.unseen: str | None = None
        self.tensors: list[Tensor] = []
        self._inputs = inputs
        self._names: set[str] = {"training_step"}
        self._torch_names = {"_modules", "_parameters", "_buffers", "training"}
        self._any_attribute = False
        self._codes: set[CodeType] = set()
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[str, Any, Mapping[str, Any]]] = []
        self._functions: dict[CodeType, list[tuple[str, FunctionType]]] = {}
        self._watched: set[tuple[int, str]] = set()
        self._patchable: set[tuple[int, str]] = set()
        # A guard is a path, a way to read it, and what that gave. They lie in parallel lists, which `changed` can
        # compare without a Python loop.
        self._slots: tuple[list[str], list[Callable[[], Any]], list[Any]] = [], [], []
        self._sizes: tuple[list[str], list[Any], list[int]] = [], [], []
        self._items: tuple[list[str], list[Iterable[Any]], list[Any]] = [], [], []
        self._contents: list[tuple[str, Callable[[], Any], Any]] = []
        self._lacking: list[tuple[str, Mapping[str, Any], set[str]]] = []
        self._content("a setting of torch", tracing.settings)
        self._seen[id(Tensor)] = Tensor
        # The whole class is watched from the start, since a metric's stand-ins come and go during a step.
        self._watch_items("torch.Tensor", vars(Tensor).values())
        for path, root in {"self": module, **others}.items():
            self._visit(path, root)

    def name(self, code: CodeType, namespace: dict[str, Any], kind: Origin) -> None:
        """This code is about to run."""
        if code in self._codes:
            return
        self._codes.add(code)
        names = names_in(code)
        widened = False
        if kind not in (Origin.LIGHTNING, Origin.OURS):
            self._watch_globals(code, namespace)
            matches = any(operation == "MATCH_CLASS" for operation, *_ in lookups(code))
            widened = not self._any_attribute and (matches or not _ANY_ATTRIBUTE.isdisjoint(names))
        if widened or not names <= self._names:
            new = names - self._names
            self._names |= names
            self._any_attribute |= widened
            self._revisit(None if widened or new & _OPTIMIZERS else new)
        for path, function in self._functions.pop(code, ()):
            self._visit_closure(path, function)

    def name_in_torch(self, code: CodeType) -> None:
        if code not in self._codes:
            self._codes.add(code)
            if new := names_in(code) - self._torch_names:
                self._torch_names |= new
                self._revisit(new)
            for path, function in self._functions.pop(code, ()):
                self._visit_closure(path, function)

    def watch_scalars(self, read: Callable[[], Mapping[str, Any]]) -> None:
        """For what lies beside an input in a container, which is itself replaced whenever the input changes."""
        values = read()
        if values:
            self._content(next(iter(values)), lambda: repr(read()))
        for path, value in values.items():
            if type(value) not in SCALARS:
                self._cannot_see(f"reads a searched value that shares its container with {path!r}, which is no number")

    def call_into_torch(self, module: str) -> None:
        """The user's code calls a Python function of that module."""
        if module not in ("torch", "torch.autograd") and not module.startswith(tracing.PURE_MODULES):
            self._cannot_see(f"calls into {module}, whose state cannot be checked")

    def name_globals_in_torch(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """For a layer or function that the user's code calls: a patch to what it calls in turn counts as a change."""
        for operation, *chain_of_names in lookups(code):
            if operation != "LOAD_GLOBAL":
                continue
            table = namespace
            for key in chain_of_names:
                value = table.get(key)
                if value is not None and (id(table), key) not in self._patchable:
                    self._patchable.add((id(table), key))
                    self._slot(key, partial(table.get, key), follow=isinstance(value, FunctionType))
                    if isinstance(value, dict):
                        self._size(key, value)
                if not isinstance(value, ModuleType):
                    break
                table = vars(value)

    def changed(self) -> str | None:
        """The path of something that is no longer as it was."""
        paths, readers, values = self._slots
        if not all(map(operator.is_, map(operator.call, readers), values)):
            for path, read, value in zip(paths, readers, values, strict=True):
                if not _equal(read(), value):
                    return path
        paths, containers, sizes = self._sizes
        if list(map(len, containers)) != sizes:
            return next(path for path, each, size in zip(paths, containers, sizes, strict=True) if len(each) != size)
        paths, views, items = self._items
        if not all(map(operator.is_, chain.from_iterable(views), items)):
            for path, now, then in zip(paths, chain.from_iterable(views), items, strict=True):
                if not _equal(now, then):
                    return path
        for path, table, names in self._lacking:
            if not table.keys().isdisjoint(names):
                return f"{path}.{min(table.keys() & names)}"
        return next((path for path, read, value in self._contents if not _alike(read(), value)), None)

    def _cannot_see(self, does: str) -> None:
        self.unseen = self.unseen or does

    def _watch_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for operation, argument, *_ in lookups(code):
            if operation.endswith("GLOBAL"):
                self._watch("", namespace, argument)
                if argument not in namespace:
                    self._watch("", vars(builtins), argument)
            elif operation == "IMPORT_NAME":
                for name in importable(argument, namespace):
                    self._visit(name, sys.modules.get(name))

    def _revisit(self, new: set[str] | None) -> None:
        """Look again at the holders that have one of the new names, or at all of them for None."""
        for _, table, lacking in self._lacking:
            lacking |= (self._names if new is None else new & self._names) - table.keys()
        for path, owner, table in self._holders[:]:
            if new is None or not table.keys().isdisjoint(new):
                self._watch_named(path, owner, table)

    def _watch_named(self, path: str, owner: Any, table: Mapping[str, Any]) -> None:
        keys = table.keys() & self._names
        if isinstance(owner, Metric | MetricCollection):  # the rest is its state, or stands in for it during a step
            keys = {key for key in table if key in keys or (type(table[key]) in SCALARS and key[0] != "_")}
            if isinstance(owner, MetricCollection):
                keys.add("_modules")
            keys -= {"forward", "update", "compute", "reset", pytorch.FORWARD_CACHE}
        elif not isinstance(owner, ModuleType):
            kind = origin((owner if isinstance(owner, type) else type(owner)).__module__)
            if kind is Origin.TORCH or isinstance(owner, nn.Module | type):
                keys |= table.keys() & self._torch_names
            if isinstance(owner, type):  # no code names the methods behind operators
                keys |= {key for key, value in table.items() if key[:2] == "__" and isinstance(value, FunctionType)}
            if type(owner) is SimpleNamespace:
                keys |= table.keys()
            if self._any_attribute and kind in (Origin.LIGHTNING, Origin.OURS):
                # Beyond an object's own numbers lie counters that change in every step.
                keys |= {key for key, value in table.items() if type(value) in SCALARS and key[0] != "_"}
            elif self._any_attribute and not (kind is Origin.TORCH and isinstance(owner, type)):
                keys |= {key for key, _ in own_items(dict(table)) if not key.startswith("__")}
        if isinstance(owner, TrainerProxy):
            keys = {"real"}
            if self._names & _OPTIMIZERS:
                keys.add("optimization")
                self._names |= {"optimizers", "schedulers"}
        for key in sorted(keys):
            is_kernel = isinstance(owner, type) and isinstance(table.get(key), BuiltinMethodType)
            self._watch(f"{path}.", table, key, follow=not (is_kernel and origin(owner.__module__) is Origin.TORCH))

    def _watch(self, prefix: str, table: Mapping[str, Any], key: str, follow: bool = True) -> None:
        place = id(table), key
        if place not in self._watched and place not in self._inputs:
            self._watched.add(place)
            self._slot(prefix + key, partial(table.get, key, _ABSENT), follow)

    def _slot(self, path: str, read: Callable[[], Any], follow: bool = True) -> None:
        paths, readers, values = self._slots
        value = read()
        paths.append(path)
        readers.append(read)
        values.append(value)
        if follow:
            self._visit(path, value)

    def _size(self, path: str, container: Any) -> None:
        paths, containers, sizes = self._sizes
        paths.append(path)
        containers.append(container)
        sizes.append(len(container))

    def _content(self, path: str, read: Callable[[], Any]) -> None:
        self._contents.append((path, read, read()))

    def _visit(self, path: str, value: Any) -> None:
        if type(value) in SCALARS or value is _ABSENT or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if type(value) in ProxyTypes:
            self._visit(path, graph.referent(value))
        elif id(value) not in self._inputs and not is_visible(value):
            self._cannot_see(f"can reach {path or value!r}, whose state cannot be checked")
        elif isinstance(value, FunctionType):
            self._hold(path, value, vars(value), grows=True)
            if value.__code__ in self._codes:
                self._visit_closure(path, value)
            else:
                self._functions.setdefault(value.__code__, []).append((path, value))
        elif isinstance(value, ModuleType | type):
            self._visit_namespace(path, value)
        else:
            self._visit_instance(path, value)

    def _visit_namespace(self, path: str, value: ModuleType | type) -> None:
        namespaces = value.__mro__ if isinstance(value, type) else [value]
        for each in namespaces:
            is_class = isinstance(each, type)
            kind = origin(str(each.__module__ if is_class else each.__name__))
            patchable = kind in (Origin.USER, Origin.TORCH) or (kind is Origin.STANDARD and not is_class)
            if patchable and (each is value or id(each) not in self._seen):
                self._seen[id(each)] = each
                self._hold(each.__name__, each, vars(each), grows=is_class)

    def _visit_instance(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._inputs:
                self._content(path, partial(_layout, value))
            self.tensors.append(value)
        elif isinstance(value, dict) and any((id(value), key) in self._inputs for key in dict.keys(value)):
            self._size(path, value)
            for key in value:
                self._watch(f"{path}.", value, key)
        elif isinstance(value, dict):
            kind: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            self._visit_items(path, kind.keys(value), kind.values(value))
        elif isinstance(value, list | set | deque):
            self._visit_items(path, value)
        elif isinstance(value, np.ndarray):
            self._content(path, value.tobytes)
        elif access := generator_state(value):
            self._content(path, access[0])
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            # An iterator's position cannot be read, so this guard counts upward and always fails.
            self._content(path, partial(next, iter(range(sys.maxsize))))
        else:
            for part in _fixed_children(value):
                self._visit(path, part)
            with suppress(TypeError, ValueError):
                self._content(path, memoryview(value).tobytes)
        self._visit(path, type(value))
        if type(value).__dictoffset__ and isinstance(getattr(value, "__dict__", None), dict):
            # A metric's table changes during a step. Lightning adds to its own objects' as it goes.
            grows = (
                not isinstance(value, Metric | MetricCollection | TrainerProxy)
                and origin(type(value).__module__) is not Origin.LIGHTNING
            )
            self._hold(path, value, vars(value), grows)
        for name, _ in graph.declared_slots(type(value)):
            self._slot(f"{path}.{name}", partial(getattr, value, name, _ABSENT))

    def _visit_items(self, path: str, *views: Any) -> None:
        for item in self._watch_items(path, *views):
            self._visit(path, item)

    def _watch_items(self, path: str, *views: Any) -> list[Any]:
        self._size(path, views[0])
        paths, watched, items = self._items
        now = list(chain.from_iterable(views))
        if now:
            watched += views
        paths += [path] * len(now)
        items += now
        return now

    def _visit_closure(self, path: str, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._slot(name, partial(graph.cell_contents, cell, _ABSENT))
        self._visit(path, function.__defaults__)
        self._visit(path, function.__kwdefaults__)

    def _hold(self, path: str, owner: Any, table: Mapping[str, Any], grows: bool) -> None:
        """The step may have looked for an attribute that comes later. Without `grows`, only a named one counts."""
        self._holders.append((path, owner, table))
        if grows:
            self._size(path, table)
        elif not isinstance(owner, Metric | MetricCollection | TrainerProxy):
            self._lacking.append((path, table, self._names - table.keys()))
        self._watch_named(path, owner, table)


def _fixed_children(value: Any) -> Iterable[Any]:
    """The children that an object cannot exchange for others, so that their places need no guard."""
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, _DICT_VIEWS):
        return gc.get_referents(value)
    if isinstance(value, ReferenceType):
        return [value()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords  # The dict of keywords can be edited, so it needs guards.
    return [child for _, _, child in graph.captured(value)]


def _layout(tensor: Tensor) -> Any:
    """A program reads the tensor's values as they are then, but from the same memory."""
    with pytorch.without_function_modes():
        dense = tensor.layout is torch.strided and not pytorch.is_batched(tensor)
        place = (tensor.data_ptr(), tensor.stride()) if dense else None
        return f"{place} {tensor.shape} {tensor.dtype} {tensor.requires_grad}"


def _alike(now: Any, then: Any) -> bool:
    return now == then if isinstance(now, bytes | str) else same(now, then)


def _equal(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and type(now) in SCALARS and now == then)
