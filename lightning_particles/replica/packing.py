"""Objects that are not plain data, as bytes that another copy of the module, on any rank, can make its own."""

import io
import logging
import pickle
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from lightning_particles.runtime.namespaces import DATA_MODULES, LOGGERS, TRAINERS

# What a module refers to but does not own.
SERVICES = (Dataset, DataLoader, *DATA_MODULES, *TRAINERS, *LOGGERS, logging.Logger, Optimizer, LRScheduler, ModuleType)
# Pickle cannot name a class that was defined in a function.
_LOCAL_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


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


def pack(value: Any, names: Mapping[int, Any], services: bool = False) -> bytes | None:
    """The objects whose ids are in `names` go by those names. Any other of the SERVICES fails, unless allowed."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if id(item) in names:
                return "part", names[id(item)]
            if isinstance(item, Tensor):
                # PyTorch's own pickle holds an address, so equal tensors would not give equal bytes.
                raw = item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
                return "tensor", raw, item.dtype, tuple(item.shape), item.is_cpu
            if isinstance(item, type) and "<locals>" in item.__qualname__:
                _LOCAL_CLASSES[item.__qualname__] = item
                return "class", item.__qualname__
            if isinstance(item, SERVICES) and not services:
                raise TypeError("a service belongs to no copy")
            return None

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except Exception:  # a class's own __reduce__ may raise anything
        return None
    return file.getvalue()


def unpack(data: bytes, part: Callable[[Any], Any], device: torch.device) -> Any:
    """`part` gives the receiver's object for a name. Tensors that were on an accelerator go to `device`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if reference[0] == "part":
                return part(reference[1])
            if reference[0] == "class":
                return _LOCAL_CLASSES.get(reference[1]) or _subclass(object, reference[1])
            _, raw, dtype, shape, on_cpu = reference
            flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
            return flat.view(shape).to("cpu" if on_cpu else device)

    return Unpickler(io.BytesIO(data)).load()


def _subclass(base: type, name: str) -> type | None:
    children: list[type] = type.__subclasses__(base)
    for child in reversed(children):
        found = child if child.__qualname__ == name else _subclass(child, name)
        if found is not None:
            return found
    return None
