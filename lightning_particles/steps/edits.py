"""Notices that the user's code edits weights by itself, as it does to maintain a constraint."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_particles.runtime.trees import tensors_in

_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "mod"))}
# These give tensors whose length depends on values.
_SELECTING = {"nonzero", "argwhere", "where", "masked_select", "unique", "unique_consecutive", "bincount"}
# These give Python objects that say nothing of a tensor's values, or only text.
_DESCRIBING = {
    *("__get__", "__len__", "__repr__", "__format__", "__hash__", "__reduce_ex__", "size", "dim", "numel", "nelement"),
    *("ndimension", "stride", "element_size", "data_ptr", "untyped_storage", "storage_offset", "type", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "register_hook", "_is_view"),
}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}


class WeightEdits(TorchFunctionMode):
    """Watches the calls, since a clamp that does not bind yet changes no value, and `.data` hides from versions.

    Attributes:
        saw_values: With `notes_values`, whether those of any tensor have reached Python, where they may decide an edit.
    """

    def __init__(self, module: Any, found: Callable[[str], object], notes_values: bool = False) -> None:
        super().__init__()
        self._found, self._strategy = found, module.trainer.strategy
        self._notes_values, self.saw_values = notes_values, False
        self._names = {each.untyped_storage().data_ptr(): name for name, each in module.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._strategy.is_updating:
            return func(*args, **kwargs)
        self._note(edited_by(func, args, kwargs))
        result = func(*args, **kwargs)
        if self._notes_values and not self.saw_values:
            self.saw_values = shows_values(func, args, result) and not _is_in_a_metric()
        return result

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.layout is torch.strided and tensor.numel()
            with suppress(NotImplementedError, RuntimeError):  # it has no storage of its own
                if name := dense and self._names.get(tensor.untyped_storage().data_ptr()):
                    self._found(name)


def shows_values(func: Any, args: Any, result: Any) -> bool:
    """Whether this call of torch lets Python see the values of a tensor. One that is not known does."""
    name = getattr(func, "__name__", "")
    if name == "__getitem__":
        return any(each.dtype == torch.bool for each in tensors_in(args[1]))
    if name in _SELECTING:
        return name != "where" or len(args) == 1
    parts = result if isinstance(result, tuple | list) else [result]
    gives_tensors = result is None or all(isinstance(each, Tensor) for each in parts)
    return not gives_tensors and name not in _DESCRIBING and any(True for _ in tensors_in(args))


def _is_in_a_metric() -> bool:
    """torchmetrics checks its inputs all the time, and gives its caller only tensors."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(name for name in names if not name.startswith((__name__, "torch."))).startswith("torchmetrics.")


def edited_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of torch writes to."""
    name = getattr(func, "__name__", "")
    in_place = name in _OPERATORS or (name[-1:] == "_" and name[-2:] != "__" and name not in _HARMLESS)
    if in_place or func == Tensor.data.__set__:  # type: ignore[attr-defined]
        target = args[0] if args else kwargs.get("tensor")
    else:
        target = kwargs.get("out")
    return [each for each in (target if isinstance(target, list | tuple) else [target]) if isinstance(each, Tensor)]
