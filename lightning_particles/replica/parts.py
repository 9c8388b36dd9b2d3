"""Names for the parts of one copy of a module, by which a packed value finds those of another copy."""

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.packing import pack, unpack
from lightning_particles.runtime import hook_tables, lightning
from lightning_particles.runtime.namespaces import CALLBACKS, TRAINERS

# A module outside a fit has no Trainer, and gets the one that the packed value knew.
_TRAINERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Parts:
    """A layer, tensor or helper goes by its path. Every other name is a tuple that begins with its kind.

    Args:
        helpers: Gives further objects of the module, by path.
    """

    def __init__(self, module: nn.Module, helpers: Callable[[nn.Module], Mapping[Any, Any]] = lambda _: {}) -> None:
        self._module, self._helpers = module, helpers
        self._proxy = vars(module).get(lightning.TRAINER)
        self._callbacks: dict[str, Any] = dict(getattr(self._proxy, "own_callbacks", {}))
        self._packing_callback = False

    @cached_property
    def by_name(self) -> dict[Any, Any]:
        layers = dict(self._module.named_modules())
        return {**self._helpers(self._module), **layers, **dict(named_tensors(self._module))}

    @cached_property
    def names(self) -> dict[int, Any]:
        names = {id(part): name for name, part in self.by_name.items()}
        for path, layer in self._module.named_modules():
            tables = hook_tables.forward_tables(layer) | hook_tables.gradient_tables(layer)
            names |= {id(table): ("hooks", path, place) for place, table in tables.items() if isinstance(table, dict)}
        return names

    @cached_property
    def _by_storage(self) -> dict[int, list[tuple[str, Tensor]]]:
        found: dict[int, list[tuple[str, Tensor]]] = {}
        for name, tensor in named_tensors(self._module):
            found.setdefault(storage_of(tensor), []).append((name, tensor))
        return found

    def name_of(self, item: Any) -> Any:
        """None for an object that is no part."""
        if id(item) in self.names:
            return self.names[id(item)]
        if item is self._proxy or isinstance(item, TRAINERS):
            real = getattr(item, "real", item)
            _TRAINERS[0] = real
            return ("trainer",)
        if isinstance(item, CALLBACKS):
            return self._callback_name(item)
        if type(item) is Tensor and storage_of(item):
            for name, tensor in self._by_storage.get(storage_of(item), ()):
                offset = item.storage_offset() - tensor.storage_offset()
                if 0 <= offset < tensor.numel() and item.dtype == tensor.dtype:
                    return "view", name, tuple(item.shape), item.stride(), offset
        return None

    def named(self, name: Any) -> Any:
        if name in self.by_name or isinstance(name, str):
            return self.by_name[name]
        kind, *rest = name
        if kind == "trainer":
            return self._proxy or _TRAINERS.get(0)
        if kind == "hooks":
            return hook_tables.table_at(self.by_name[rest[0]], rest[1])
        if kind == "view":
            tensor = self.by_name[rest[0]].data
            return tensor.as_strided(rest[1], rest[2], tensor.storage_offset() + rest[3])
        if kind == "callback":
            return self._own_callback(*rest)
        raise KeyError(name)

    def unpack(self, data: bytes, device: torch.device) -> Any:
        return unpack(data, self.named, device)

    def _callback_name(self, callback: Any) -> Any:
        """A hook may be a callback's method. A module that has no copy of the callback gets its state as it is now."""
        key = next((key for key, each in self._callbacks.items() if each is callback), None)
        if key is None:
            return None
        if self._packing_callback:
            return "callback", key
        self._packing_callback = True
        state = {name: pack(value, self.name_of) for name, value in vars(callback).items()}
        self._packing_callback = False
        return "callback", key, type(callback), tuple((name, data) for name, data in state.items() if data)

    def _own_callback(self, key: str, kind: Any = None, state: Any = ()) -> Any:
        if key not in self._callbacks:
            self._callbacks[key] = callback = object.__new__(kind)
            read = partial(self.unpack, device=getattr(self._module, "device", torch.device("cpu")))
            vars(callback).update({name: read(data) for name, data in state})
        return self._callbacks[key]


def storage_of(tensor: Tensor) -> int:
    """The address of its memory, or 0 if it has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):
        return 0
