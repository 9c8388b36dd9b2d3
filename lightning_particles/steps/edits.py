"""Notices that the user's code edits weights by itself, as it does to maintain a constraint."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "mod"))}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}


class WeightEdits(TorchFunctionMode):
    """Watches the calls, since a clamp that does not bind yet changes no value, and `.data` hides from versions."""

    def __init__(self, module: Any, found: Callable[[str], object]) -> None:
        super().__init__()
        self._found, self._strategy = found, module.trainer.strategy
        self._names = {each.untyped_storage().data_ptr(): name for name, each in module.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and not self._strategy.is_updating:
            self._note(edited_by(func, args, kwargs))
        return func(*args, **kwargs)

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.layout is torch.strided and tensor.numel()
            with suppress(NotImplementedError, RuntimeError):  # it has no storage of its own
                if name := dense and self._names.get(tensor.untyped_storage().data_ptr()):
                    self._found(name)


def edited_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of torch writes to."""
    name = getattr(func, "__name__", "")
    in_place = name in _OPERATORS or (name[-1:] == "_" and name[-2:] != "__" and name not in _HARMLESS)
    if in_place or func == Tensor.data.__set__:  # type: ignore[attr-defined]
        target = args[0] if args else kwargs.get("tensor")
    else:
        target = kwargs.get("out")
    return [each for each in (target if isinstance(target, list | tuple) else [target]) if isinstance(each, Tensor)]
