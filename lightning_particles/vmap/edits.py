"""Edits in place under vmap: refuse those of weights, undo the others, and notice those whose reach is in doubt.

Whether `reshape`, `flatten` or `contiguous` gives an alias or a copy depends on the layout, and ours is not the loop's.
So once one side of such a call has been edited, the other side may no longer be read.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_particles.runtime import pytorch
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.reasons import Refused

RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"})
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = frozenset({"__setitem__", *(f"__i{name}__" for name in _OPERATORS)})
_READ_NO_VALUES = frozenset({"__get__", "size", "dim", "numel", "__len__", "is_floating_point"})


@lru_cache(maxsize=4096)
def edits_first_argument(name: str) -> bool:
    name = name.partition(".")[0]
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


@lru_cache(maxsize=4096)
def keeps_statistics(name: str) -> bool:
    """Whether the call may update the buffers that it is given, though its name does not say so."""
    return any(part in name for part in ("batch_norm", "instance_norm", "moving_avg"))


def storage_of(tensor: Tensor) -> UntypedStorage:
    tensor = pytorch.physical(tensor)
    return (tensor if tensor.layout is torch.strided else tensor.values()).untyped_storage()


class Edits:
    """The in-place edits of one call under vmap.

    Args:
        owned: Gives the module's tensors: the name, the tensor, and whether it is a parameter.

    Attributes:
        stale: For each storage whose values are in doubt, the tensors on it that are not, by id.
    """

    def __init__(self, owned: Callable[[], Iterable[tuple[str, Tensor, bool]]]) -> None:
        self._list_owned = owned
        self.stale: dict[weakref.ref[UntypedStorage], dict[int, weakref.ref[Tensor]]] = {}
        self._families: dict[weakref.ref[UntypedStorage], list[weakref.ref[UntypedStorage]]] = {}
        # Storages that two sides share here, though the loop may have made a copy.
        self._shared: set[weakref.ref[UntypedStorage]] = set()
        self._edited: set[weakref.ref[UntypedStorage]] = set()
        self._separated: list[tuple[weakref.ref[Tensor], Tensor]] = []

    @cached_property
    def _owned(self) -> dict[UntypedStorage, tuple[str, bool]]:
        return {storage_of(tensor): (name, is_weight) for name, tensor, is_weight in self._list_owned()}

    @cached_property
    def _buffer_names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor, is_weight in self._list_owned() if not is_weight}

    @cached_property
    def _backups(self) -> weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]:
        return weakref.WeakKeyDictionary()

    def is_owned(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._owned

    def reached(self, tensor: Tensor) -> bool:
        """Whether the tensor, or an alias of it, has been edited."""
        return weakref.ref(storage_of(tensor)) in self._edited

    def buffer_name(self, tensor: Tensor) -> str:
        """Empty unless the tensor is itself one of the module's buffers."""
        return self._buffer_names.get(id(tensor), "")

    def reshaped(self, name: str, source: Tensor, result: Tensor) -> Tensor:
        """Note a call that gives an alias or a copy, depending on the layout."""
        if not pytorch.is_batched(source):
            return result
        old, new = storage_of(source), storage_of(result)
        # A view is an alias in the loop too, and the module's own tensors have the loop's layout.
        if (old is new and name.startswith("view")) or old in self._owned:
            return result
        family = self._families.setdefault(weakref.ref(old), [weakref.ref(old)])
        if old is new:
            self._shared.add(weakref.ref(old))
            return result.view_as(result) if result is source else result
        family.append(weakref.ref(new))
        self._families[weakref.ref(new)] = family
        return result

    def before(self, target: Tensor) -> None:
        """Call this before the tensor is edited."""
        storage = storage_of(target)
        name, is_weight = self._owned.get(storage, (None, False))
        if is_weight:
            raise Refused(f"edits the parameter {name!r} in place", "do that in on_train_batch_end")
        if name is not None or not pytorch.is_batched(target):
            self._back_up(storage)
        key = weakref.ref(storage)
        self._edited.add(key)
        for member in self._families.get(key, ()):
            if member != key:
                self.stale[member] = {}
            elif key in self._shared:
                self.stale[key] = {id(target): weakref.ref(target)}

    def separated(self, tensor: Tensor, earlier: Tensor) -> None:
        """`tensor` now has a copy for each row, so its earlier aliases no longer follow it."""
        self._separated.append((weakref.ref(tensor), earlier))
        if pytorch.has_aliases(earlier):
            self.stale[weakref.ref(storage_of(earlier))] = {}

    def rejoin(self) -> bool:
        """Undo the separation of tensors that outlive the call, and tell whether there were any."""
        any_alive = False
        for reference, earlier in self._separated:
            tensor = reference()
            if tensor is not None:
                pytorch.swap_tensors(tensor, earlier)
                any_alive = True
        self._separated.clear()
        return any_alive

    def before_statistics(self, arguments: Any) -> None:
        """Call this before an operator that may update the buffers among its arguments."""
        for tensor in tensors_in(arguments):
            storage = storage_of(tensor)
            name, is_weight = self._owned.get(storage, (None, False))
            if name is not None and not is_weight:
                self._back_up(storage)
                self._edited.add(weakref.ref(storage))

    def check_reads(self, arguments: Any, name: str = "") -> None:
        if self.stale and name not in _READ_NO_VALUES and not all(map(self._is_sure, tensors_in(arguments))):
            raise Refused(
                "edits a tensor in place and then reads it through view, reshape, flatten or contiguous",
                "edit it out of place, or before it is reshaped",
            )

    def derived(self, arguments: Any, result: Any) -> None:
        """A result is not in doubt if none of the arguments is."""
        for tensor in tensors_in(result):
            sure = self.stale.get(weakref.ref(storage_of(tensor)))
            if sure is not None and all(map(self._is_sure, tensors_in(arguments))):
                sure[id(tensor)] = weakref.ref(tensor)

    def undo(self) -> None:
        for storage, backup in self._backups.items():
            storage[: len(backup)].copy_(backup)  # it may have grown
        self._backups.clear()

    def _back_up(self, storage: UntypedStorage) -> None:
        if storage not in self._backups:
            self._backups[storage] = storage.clone()

    def _is_sure(self, tensor: Tensor) -> bool:
        sure = self.stale.get(weakref.ref(storage_of(tensor)))
        return sure is None or (id(tensor) in sure and sure[id(tensor)]() is tensor)
