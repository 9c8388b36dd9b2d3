"""Independent copies of modules.

``copy.deepcopy`` is not enough: it leaves closures bound to the original, so a copy silently computes with the
original's weights, and it raises on a non-leaf tensor.
"""

import copy
import copyreg
import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_particles.particles import internals
from lightning_particles.particles.ownership import ATOMS, WEAK, Ownership
from lightning_particles.runtime.graph import referent

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
# A layer's state, and the entries of it that are no atoms.
_Layout = tuple[dict[str, Any], dict[str, Any]]
_NEW = vars(copyreg)["__newobj__"]
_CACHED_FUNCTION = type(functools.lru_cache(len))


def copy_module(module: ModuleT, replace: Mapping[int, Any] | None = None) -> ModuleT:
    """Return a deep copy of ``module`` that computes with its own tensors.

    Ties and aliases are kept. Functions that refer to the module or to its parts refer to the copy's. Datasets, data
    loaders and whatever a closure holds from outside the module are shared. Gradients are not copied.

    Args:
        module: Any module. It is left untouched.
        replace: Maps ``id(original)`` to the object that the copy holds in its place; the original's data is never
            copied. A tensor given here receives the Python attributes and gradient hooks of the original, unless
            it has its own.
    """
    return next(copies(module, [replace or {}]))


def copies(module: ModuleT, replacements: Iterable[Mapping[int, Any]]) -> Iterator[ModuleT]:
    """Yield a `copy_module` for each `replace`. All have the same keys, so that one survey of the module serves."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}.")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"The lazy tensor {name!r} has no shape yet; run one batch through the model first.")
    survey = None
    layouts: dict[int, _Layout | None] = {}
    try:
        for replace in replacements:
            # Tensors made in inference mode could never be trained.
            with torch.inference_mode(False), torch.no_grad():
                survey = survey or Ownership(module, replace)
                result = _Copier(module, survey, layouts, replace).run()
            yield result
    except _Uncopyable as failure:
        path = type(module).__name__ + "".join(reversed(failure.steps))
        raise TypeError(
            f"Cannot copy {path}, a {failure.kind.__name__} ({failure.__cause__}). Each particle needs its own copy "
            "of the model: create that attribute where it is used, or leave it out in __getstate__."
        ) from failure.__cause__


class _Uncopyable(Exception):
    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.steps: list[str] = []  # the path to the object, collected innermost first as the stack unwinds


class _Copier:
    def __init__(
        self, module: nn.Module, survey: Ownership, layouts: dict[int, _Layout | None], replace: Mapping[int, Any]
    ) -> None:
        self.module = module
        self.survey = survey
        self.layouts = layouts
        # In copy.deepcopy's format, so that a class's own __deepcopy__ can take part.
        self.memo: dict[int, Any] = {key: kind() for key, kind in survey.empty_tables.items()}
        self.memo.update({**survey.shared, **replace})
        self.alive: list[Any] = []  # an id in the memo must not be reused by a later temporary
        self.tensors = survey.tensors
        self.delegated = False

    def run(self) -> Any:
        result = self.copy(self.module)
        if self.delegated:
            self._repair(result)
        for tensor in self.tensors:
            self._pass_on_extras(tensor, self.memo.get(id(tensor), tensor))
        return result

    def copy(self, item: Any, step: str = "") -> Any:
        kind = type(item)
        if kind in ATOMS:
            return item
        if id(item) in self.memo:
            return self.memo[id(item)]
        self.alive.append(item)
        try:
            return self.memo.setdefault(id(item), self._build(item, kind))
        except _Uncopyable as failure:
            failure.steps.append(step)
            raise
        except Exception as error:
            uncopyable = _Uncopyable(kind)
            uncopyable.steps.append(step)
            raise uncopyable from error

    def _build(self, item: Any, kind: type) -> Any:
        if kind is dict or (kind is OrderedDict and not vars(item)):
            return self._fill(self._keep(item, kind()), item)
        if issubclass(kind, nn.Module):
            return self._module(item, kind)
        if kind is list:
            result = self._keep(item, [])
            result.extend(self.copy(value, f"[{i}]") for i, value in enumerate(item))
            return result
        if kind in (tuple, set, frozenset):
            return kind([self.copy(value, f"[{i}]") for i, value in enumerate(item)])
        if kind is types.MethodType:
            return types.MethodType(self.copy(item.__func__), self.copy(item.__self__, ".__self__"))
        if issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType, types.MethodWrapperType, *WEAK)):
            return self._rebind(item, kind) if id(item) in self.survey.rebound else item
        if kind is _CACHED_FUNCTION:  # its __deepcopy__ returns itself, with the original's results in it
            return functools.lru_cache(**item.cache_parameters())(self.copy(item.__wrapped__))
        if kind is types.CellType:
            cell = self._keep(item, types.CellType())
            cell.cell_contents = self.copy(item.cell_contents)
            return cell
        if issubclass(kind, torch.Tensor):
            return self._tensor(item)
        return self._object(item, kind)

    def _keep(self, item: Any, result: Any) -> Any:
        """Record a copy before filling it, so that a cycle finds it."""
        self.memo[id(item)] = result
        return result

    def _fill(self, result: Any, source: Mapping[Any, Any]) -> Any:
        memo = self.memo
        for key, value in source.items():
            if type(key) is not str:
                result[self.copy(key)] = self.copy(value, "[...]")
            elif type(value) in ATOMS:
                result[key] = value
            elif (known := memo.get(id(value))) is not None:
                result[key] = known
            else:
                result[key] = self.copy(value, "" if key in _MODULE_TABLES else f".{key}")
        return result

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in (torch.Tensor, nn.Parameter) and tensor.is_leaf:
            return copy.deepcopy(tensor, self.memo)
        # Unlike deepcopy, clone takes only a view's own elements, not the whole storage behind it.
        data = tensor.detach().clone()
        if type(tensor) is nn.Parameter:
            return nn.Parameter(data, tensor.requires_grad)
        return data.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def _pass_on_extras(self, tensor: torch.Tensor, result: Any) -> None:
        if result is tensor or not isinstance(result, torch.Tensor):
            return
        if type(tensor) in (torch.Tensor, nn.Parameter):
            for name, value in vars(tensor).items():
                if name not in vars(result):
                    vars(result)[name] = self.copy(value, f".<tensor>.{name}")
        found = internals.gradient_hooks(tensor)
        if found and result.requires_grad and result.is_leaf and not internals.gradient_hooks(result):
            for method, hooks in found.items():
                for hook in hooks:
                    getattr(result, method)(self.copy(hook, ".<gradient hook>"))

    def _module(self, module: nn.Module, kind: type) -> nn.Module:
        if id(module) not in self.layouts and id(module) in self.survey.owned:
            self.layouts[id(module)] = _layout(module, kind)
        if layout := self.layouts.get(id(module)):
            result = self._keep(module, object.__new__(kind))
            result.__setstate__(self._fill(layout[0].copy(), layout[1]))
            return result
        if internals.is_compile_wrapper(kind):
            result = self._keep(module, object.__new__(kind))
            _renew_wrapper_id(module, result, self._fill(vars(result), vars(module)))
            return result
        parametrized = internals.is_parametrized_class(kind)
        result = self._parametrized(module, kind) if parametrized else self._object(module, kind)
        if (compiled := vars(module).get(internals.COMPILED_CALL)) is not None:
            vars(result)[internals.COMPILED_CALL] = self.copy(compiled)
        return result

    def _parametrized(self, module: nn.Module, kind: type) -> nn.Module:
        # A class of its own: the properties cache under the original's id, and removing one edits the class.
        own_kind = type(kind)(kind.__name__, kind.__bases__, dict(vars(kind)))
        result = self._keep(module, object.__new__(own_kind))
        for name, member in vars(kind).items():
            if isinstance(member, property):
                setattr(own_kind, name, property(self.copy(member.fget), self.copy(member.fset)))
        # That class refuses __getstate__, so ask the user's; but an RNN's would run the parametrizations.
        user_class: Any = kind.__bases__[0]
        state = vars(module) if isinstance(module, nn.RNNBase) else user_class.__getstate__(module)
        result.__setstate__(self._fill({}, state))
        return result

    def _rebind(self, item: Any, kind: type) -> Any:
        if issubclass(kind, WEAK):
            make = kind if issubclass(kind, weakref.ReferenceType) else weakref.proxy
            return make(self.copy(referent(item)))
        if kind is not types.FunctionType:
            return getattr(self.copy(item.__self__), item.__name__)
        # Cells that lead nowhere near the module are in the memo as themselves, and so stay shared.
        cells = tuple(self.copy(cell, ".<closure>") for cell in item.__closure__ or ())
        own_globals = self.survey.globals_of(item)
        scope = {**item.__globals__, **self._fill({}, own_globals)} if own_globals else item.__globals__
        if id(item) in self.memo:  # a cycle led back here while the cells were copied
            return self.memo[id(item)]
        result = self._keep(item, types.FunctionType(item.__code__, scope, item.__name__, None, cells))
        # From Python 3.14 on, reading `__annotations__` would evaluate them.
        annotations = "__annotate__" if getattr(item, "__annotate__", None) else "__annotations__"
        for name in ("__qualname__", "__module__", "__doc__", annotations):
            setattr(result, name, getattr(item, name))
        result.__defaults__ = self.copy(item.__defaults__)
        result.__kwdefaults__ = self.copy(item.__kwdefaults__)
        _renew_wrapper_id(item, result, self._fill(vars(result), vars(item)))
        return result

    def _object(self, item: Any, kind: type) -> Any:
        """Copy by the protocols of ``copy.deepcopy``, but recurse through this class."""
        if hasattr(kind, "__deepcopy__"):
            if not self.delegated and getattr(item, "__dict__", None):
                self.delegated = True
                for tensor in self.tensors:  # deepcopy would refuse the non-leaf ones
                    self.copy(tensor)
            return item.__deepcopy__(self.memo)
        reducer = copyreg.dispatch_table.get(kind)
        recipe: Any = reducer(item) if reducer else item.__reduce_ex__(4)
        if isinstance(recipe, str):  # the name of a global
            return item
        make, args, *rest = recipe
        state, values, pairs = [*rest, None, None, None][:3]
        args = [self.copy(arg) for arg in args]
        if id(item) in self.memo:
            return self.memo[id(item)]
        result = self._keep(item, make(*args))
        if result is item:  # a singleton
            return item
        if state is not None:
            _set_state(result, self.copy(state))
        for i, value in enumerate(values or ()):
            result.append(self.copy(value, f"[{i}]"))
        for key, value in pairs or ():
            result[self.copy(key)] = self.copy(value, f"[{key!r}]")
        return result

    def _repair(self, result: nn.Module) -> None:
        """Redo what a class's own ``__deepcopy__`` gets wrong: it keeps functions, and may ignore the memo."""
        for key, original in self.survey.owned.items():
            made = self.memo.get(key, original)
            if made is original or isinstance(made, torch.Tensor):
                continue
            slots: Any = made if isinstance(made, dict | list) else getattr(made, "__dict__", {})
            for slot, value in list(enumerate(slots) if isinstance(slots, list) else slots.items()):
                if id(value) in self.survey.rebound:
                    slots[slot] = self.copy(value)
        copies = dict(result.named_modules(remove_duplicate=False))
        for path, original in self.module.named_modules(remove_duplicate=False):
            made = copies.get(path, original)
            if made is original:
                continue
            for members in (original.named_parameters, original.named_buffers):
                for name, tensor in members(recurse=False, remove_duplicate=False):
                    if getattr(made, name, None) is not self.copy(tensor):
                        setattr(made, name, self.copy(tensor))


def _layout(module: nn.Module, kind: Any) -> _Layout | None:
    """What all copies of an ordinary layer are made from. None for one that needs more than its state."""
    special = internals.is_compile_wrapper(kind) or internals.is_parametrized_class(kind)
    if special or vars(module).get(internals.COMPILED_CALL) is not None or hasattr(kind, "__deepcopy__"):
        return None
    if kind in copyreg.dispatch_table or kind.__new__ is not object.__new__:
        return None
    recipe: Any = module.__reduce_ex__(4)
    make, args, *rest = recipe
    state, values, pairs = [*rest, None, None, None][:3]
    if (make, args) != (_NEW, (kind,)) or type(state) is not dict or values or pairs:
        return None
    return state, {key: value for key, value in state.items() if type(value) not in ATOMS}


def _set_state(item: Any, state: Any) -> None:
    if hasattr(type(item), "__setstate__"):
        item.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(item).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(item, name, value)


def _renew_wrapper_id(original: Any, result: Any, attributes: dict[str, Any]) -> None:
    if attributes.get(internals.WRAPPER_ID) == id(original):
        attributes[internals.WRAPPER_ID] = id(result)
