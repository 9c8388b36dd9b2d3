"""The Python state of a module: whatever it keeps beside parameters, buffers and the states of metrics."""

import functools
import numbers
import random
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, MutableSequence
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import filterfalse
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm
from torchmetrics import Metric, MetricCollection

from lightning_particles.particles.internals import is_compile_wrapper
from lightning_particles.particles.species import ROOT_IDS, TABLE
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import items, layer_hooks
from lightning_particles.replica.packing import ABSENT, SERVICES, Packed, pack
from lightning_particles.replica.parts import Parts
from lightning_particles.runtime import graph, hook_tables, lightning, pytorch
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.runtime.namespaces import CALLBACKS
from lightning_particles.runtime.pytorch import forward_hooks
from lightning_particles.runtime.trees import map_tensors, tensors_in

_SKIPPED = (lightning.FRAMEWORK_ATTRIBUTES - {"training"}) | {"log", TABLE, ROOT_IDS}
# These have a __dict__, but their state is elsewhere.
_OPAQUE = (*SERVICES, Tensor, Enum, type, random.Random, functools.partial, nn.Module, Mapping, list, tuple)
_CODE = (FunctionType, MethodType, functools.partial)
_VALUES = (Enum, bytes, frozenset, range, slice, numbers.Number, PurePath, torch.dtype)
_METRICS = (Metric, MetricCollection)
DEPTH = 4
# Copies of attributes are on the CPU. On an accelerator, a path with this ending says which of their tensors were not.
PLACES = " (on device)"
_HOLDS_TENSORS = (Tensor, list, tuple, dict)
_CPU = torch.device("cpu")
_CHILDREN = "_modules"


def plain(value: Any) -> Any:
    """A CPU copy that `torch.load(weights_only=True)` accepts. Raises TypeError if there is none."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is Tensor and not pytorch.is_batched(value):
        return value.detach().to("cpu", copy=True)
    if kind in (list, tuple, set):
        return kind(plain(item) for item in value)
    if kind is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"{kind.__name__} is not plain data")


def same(a: Any, b: Any, depth: int = DEPTH) -> bool:
    """Whether two attribute values are equal, as far as that can be told."""
    if a is b:
        return True
    if isinstance(a, nn.Parameter) and isinstance(b, nn.Parameter) and a.shape == b.shape:
        return True  # Each copy refers to its own parameter, as a recurrent layer does.
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        b = b.to(a.device)
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, (*SCALARS, set, np.generic)) and isinstance(b, (*SCALARS, set, np.generic)):
        return bool(a == b or (a != a and b != b))
    if type(a) is not type(b):
        return False
    if isinstance(a, Packed):
        return a.kind == b.kind and (a.kind is not None or a.data == b.data)
    if isinstance(a, type | BuiltinFunctionType):  # a method of an object has that object's own
        return a.__qualname__ == b.__qualname__
    if isinstance(a, _CODE):
        return layer_hooks.kind_of_code(a) == layer_hooks.kind_of_code(b)
    if not depth:
        return True
    try:
        if isinstance(a, Mapping):
            return a.keys() == b.keys() and all(same(a[key], b[key], depth - 1) for key in a)
        if isinstance(a, list | tuple | MutableSequence):
            return len(a) == len(b) and all(same(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    except Exception:  # a config may refuse to give an entry that is still open
        return repr(a) == repr(b)
    if is_record(a):
        return same(vars(a), vars(b), depth - 1)
    if isinstance(a, _VALUES):
        return bool(a == b)
    if access := graph.generator_state(a):
        return same(access[0](), graph.generator_state(b)[0](), DEPTH)  # type: ignore[index]
    return same(dict(graph.slots(a)), dict(graph.slots(b)), depth - 1)


def holders(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The dicts that hold the module's attributes, by dotted prefix: its layers', `hparams`, and helper objects'."""
    return {prefix: holder for prefix, (holder, _) in _contents(module).items()}


def _contents(module: nn.Module) -> dict[str, tuple[dict[str, Any], list[tuple[str, Any]]]]:
    """Each of the `holders`, with its `own_items`."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for name, layer in layers(module):
        _add_holders(found, seen, f"{name}." if name else "", vars(layer), DEPTH)
    for name, part in module.named_modules():
        if isinstance(part, Metric):
            found[f"{name}."] = vars(part), metric_settings(part)
    return found


def metric_settings(metric: Metric) -> list[tuple[str, Any]]:
    """Its public numbers and flags, such as a threshold. `metrics.py` has its states."""
    skipped = {"training", *pytorch.metric_defaults(metric)}
    own = vars(metric).items()
    return [(key, each) for key, each in own if type(each) in SCALARS and key[0] != "_" and key not in skipped]


def _add_holders(found: dict[str, Any], seen: set[int], prefix: str, holder: dict[str, Any], depth: int) -> None:
    """As a closure, this would leave a reference cycle behind for each particle."""
    own = own_items(holder)
    found[prefix] = holder, own
    if not depth:
        return
    for key, value in own:
        if type(value) not in SCALARS and id(value) not in seen:
            seen.add(id(value))
            if key == lightning.HPARAMS and isinstance(value, dict):
                _add_holders(found, seen, f"{prefix}hparams.", value, 0)
            elif is_record(value):
                _add_holders(found, seen, f"{prefix}{key}.", vars(value), depth - 1)


def values(module: nn.Module) -> dict[str, Any]:
    """Every attribute by dotted path. These are the live objects."""
    tables = _contents(module)
    inner = {id(holder) for holder, _ in tables.values()}
    return {
        prefix + key: value
        for prefix, (_, own) in tables.items()
        for key, value in own
        if type(value) in SCALARS or (id(value) not in inner and id(getattr(value, "__dict__", None)) not in inner)
    }


def changes(module: nn.Module, baseline: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the attributes that differ from the baseline; of all of them, for an empty baseline.

    What is not plain data comes `Packed`.
    """
    parts, with_helpers = Parts(module), Parts(module, helpers)
    changed: dict[str, Any] = {}
    live = entries(module)
    accelerated = getattr(module, "device", _CPU).type != "cpu"
    for path, value in live.items():
        old = baseline.get(path, ABSENT)
        if (old is value and type(value) in SCALARS) or isinstance(value, CALLBACKS):
            continue
        places = []
        if accelerated and type(value) in _HOLDS_TENSORS:
            places = [not tensor.is_cpu for tensor in tensors_in(value)]
        if type(old) is not Packed and same(value, old) and places == baseline.get(path + PLACES, []):
            continue
        if places:
            changed[path + PLACES] = places
        kind, known = _kind(value), with_helpers if isinstance(value, _CODE) else parts
        if kind is not None:
            if not same(Packed(None, kind), old):
                changed[path] = Packed(_packed(value, known), kind)
            continue
        try:
            changed[path] = plain(value)
        except TypeError:
            packed = Packed(_packed(value, known))
            if not same(packed, old):
                changed[path] = packed
    hooks = _changed_hooks(module, baseline, with_helpers)
    changed |= {path: each for path, each in hooks.items() if each}
    gone = baseline.keys() - live.keys() - hooks.keys()
    return changed | {path: ABSENT for path in gone if baseline[path] is not ABSENT and not path.endswith(PLACES)}


@contextmanager
def unchanged(module: LightningModule) -> Iterator[None]:
    """Undo what the block does to the module's attributes."""
    before = changes(module, {})
    own = {id(value) for value in entries(module).values()}
    yield
    assign(module, {path: before.get(path, ABSENT) for path in changes(module, before)}, module.device, own)


def entries(module: nn.Module) -> dict[str, Any]:
    """The `values`, and the layers and helper objects that hold them."""
    found = {path: part for path, part in module.named_modules(remove_duplicate=False) if path}
    tables = _contents(module).items()
    return found | {
        prefix + key: value for prefix, (_, own) in tables for key, value in own if key != lightning.HPARAMS
    }


def only_plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in attributes.items() if not isinstance(value, Packed)}


def without_modes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the train/eval flags, which belong to the stage and not to the weights."""
    return {path: value for path, value in attributes.items() if path.rpartition(".")[2] != "training"}


def assign(module: nn.Module, attributes: Mapping[str, Any], device: torch.device, own: Collection[int] = ()) -> None:
    """Set copies of attributes. A tensor goes where it was or, if that is not known, where the one that it replaces is.

    Containers are filled in place, for the sake of whatever else holds them, unless a path leads to one item. So are
    the arrays and tensors whose ids are in `own`; any other may be a view of the user's data.
    """
    if not attributes:
        return
    tables = holders(module)
    uses = Counter(id(value) for holder in tables.values() for value in holder.values())
    for path, value in sorted(attributes.items(), key=lambda item: _order_of_assignment(*item)):
        if layer_hooks.is_hooks(path):
            _assign_hooks(module, path, value, device)
            continue
        base, keys = items.split(path)
        prefix, dot, key = base.rpartition(".")
        holder = tables.get(prefix + dot)
        if holder is None or path.endswith(PLACES):
            continue
        if keys and key in holder:
            if value is not ABSENT:
                holder[key] = items.with_item(holder[key], keys, value)
            continue
        key += path[len(base) :]
        old = holder.get(_CHILDREN, {}).get(key, holder.get(key, ABSENT))
        if not isinstance(value, Packed):
            places = attributes.get(path + PLACES)
            if isinstance(places, list):
                new = _placed(plain(value), places, device)
            elif same(old, value):
                continue
            else:
                new = _placed(plain(value), [], old.device if isinstance(old, Tensor) else device)
        elif value is ABSENT:
            new = ABSENT
        elif value.data is None or (value.kind is not None and value.kind == _kind(old)):
            continue
        else:
            new = Parts(module, helpers).unpack(value.data, device)
        aliased = uses[id(old)] > 1 and any(
            other is old and not same(attributes.get(name, ABSENT), value) for name, other in entries(module).items()
        )
        if aliased or not _filled(old, new, id(old) in own):
            _replace(holder, key, new)
            if _kind(new) is not None:
                tables = holders(module)


def _replace(holder: dict[str, Any], key: str, new: Any) -> None:
    """Set or delete an attribute. A module keeps its layers in a table of their own."""
    children = holder.get(_CHILDREN, {})
    if new is ABSENT:
        children.pop(key, None)
        holder.pop(key, None)
    elif isinstance(new, nn.Module) and _CHILDREN in holder:
        holder.pop(key, None)
        children[key] = new
    else:
        children.pop(key, None)
        holder[key] = new


def _placed(value: Any, places: list[bool], device: torch.device) -> Any:
    """Move the tensors to the device, except those for which `places` says False."""
    flags = iter(places)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags, True) else tensor, value)


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(items)


def _filled(old: Any, new: Any, arrays_too: bool) -> bool:
    """Write the new content into the old object if that is possible, and tell whether it was."""
    if type(old) is not type(new):
        return False
    if isinstance(old, list | deque | dict | set) and getattr(old, "maxlen", 0) == getattr(new, "maxlen", 0):
        refill(old, new)
        return True
    if (
        arrays_too
        and isinstance(old, Tensor | np.ndarray)
        and (old.shape, old.dtype, getattr(old, "is_cpu", True)) == (new.shape, new.dtype, getattr(new, "is_cpu", True))
    ):
        with suppress(RuntimeError, ValueError):  # expanded or read-only
            old[...] = new
            return True
    return False


def _kind(value: Any) -> object:
    """The `Packed.kind` of a function, a layer or a helper object. None for any other value."""
    if isinstance(value, FunctionType):
        return layer_hooks.kind_of_code(value)
    return type(value).__qualname__ if isinstance(value, nn.Module) or is_record(value) else None


def helpers(module: nn.Module) -> dict[str, Any]:
    """The containers, arrays and helper objects of a module, which its hooks and callbacks may hold too."""
    mutable = (Tensor, np.ndarray, list, dict, set, deque)
    found = entries(module) | {"hparams": vars(module).get(lightning.HPARAMS)}
    return {path: each for path, each in found.items() if isinstance(each, mutable) or is_record(each)}


def _packed(value: Any, parts: Parts) -> bytes | None:
    if not isinstance(value, nn.Module):
        return pack(value, parts.name_of)
    if any(True for _ in named_tensors(value)):  # A layer with tensors is tied to the storage.
        return None
    inside = {id(each) for each in value.modules()}
    outside = {key: name for key, name in parts.names.items() if key not in inside and isinstance(name, str)}
    return pack(value, outside)


def _changed_hooks(module: nn.Module, baseline: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """All paths that have hooks. One whose hooks are the baseline's has None."""
    found: dict[str, Any] = {}
    for path, tables in layer_hooks.hooks_of(module).items():
        kind, old = layer_hooks.kind_of_hooks(tables), baseline.get(path, ABSENT)
        if kind is None or not same(Packed(None, kind), old):
            copies = {place: dict(each) if isinstance(each, dict) else each for place, each in tables.items()}
            found[path] = Packed(pack(copies, parts.name_of), kind)
        if path not in found or same(found[path], old):
            found[path] = None
    return found


def _assign_hooks(module: nn.Module, path: str, value: Packed, device: torch.device) -> None:
    layer, old = layer_hooks.tables_at(module, path)
    if layer is not None and value is ABSENT:
        hook_tables.set_tables(layer, old, {})
    elif layer is not None and value.data and (value.kind is None or value.kind != layer_hooks.kind_of_hooks(old)):
        hook_tables.set_tables(layer, old, Parts(module, helpers).unpack(value.data, device))


def _order_of_assignment(path: str, value: Any) -> tuple[int, int]:
    """Holders come first, since other paths may lie within them. Functions come last, since they may hold anything."""
    if not isinstance(value, Packed):
        return 2 if items.split(path)[1] else 1, len(path)  # an item follows its container, which may be packed
    is_holder = isinstance(value.kind, str) and not layer_hooks.is_hooks(path)
    return 0 if is_holder else 3 if isinstance(value.kind, tuple) or layer_hooks.is_hooks(path) else 2, len(path)


def derived(module: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """The attributes that the older `weight_norm` computes anew before each forward pass, each with its holder."""
    return {
        f"{name}.{hook.name}".lstrip("."): (vars(layer), hook.name)
        for name, layer in module.named_modules()
        for hook in forward_hooks(layer)[0].values()
        if isinstance(hook, WeightNorm)
    }


def layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in module.named_modules():
        # A scripted layer keeps its state in C++.
        if not isinstance(part, (*_METRICS, torch.jit.ScriptModule)) and not is_compile_wrapper(type(part)):
            yield name, part


def own_items(holder: dict[str, Any]) -> list[tuple[str, Any]]:
    skipped = _SKIPPED if _CHILDREN in holder else ()
    return [(key, holder[key]) for key in filterfalse(skipped.__contains__, holder) if isinstance(key, str)]


def is_record(value: Any) -> bool:
    """Whether this is an ordinary helper object, whose fields are part of the model's state."""
    if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__"):
        return False
    return not hasattr(value, "__code__") and not hasattr(value, "__wrapped__")
