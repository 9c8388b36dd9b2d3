"""Sees every torch call of the user's code under vmap, and reroutes, watches or refuses it."""

import sys
import weakref
from functools import lru_cache
from types import FrameType
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_particles.runtime.pytorch import is_batched
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.draws import may_draw
from lightning_particles.vmap.edits import RESHAPES, edits_first_argument, keeps_statistics
from lightning_particles.vmap.lowerings import LOWERINGS
from lightning_particles.vmap.reasons import Refused, as_refusal
from lightning_particles.vmap.refusals import REFUSALS


@lru_cache(maxsize=4096)
def _is_special(name: str) -> bool:
    return name in RESHAPES or may_draw(name) or edits_first_argument(name) or keeps_statistics(name)


@lru_cache(maxsize=4096)
def _is_ordinary(func: Any) -> bool:
    return not (func in REFUSALS or func in LOWERINGS or _is_special(getattr(func, "__name__", "")))


class Rerouting(TorchFunctionMode):
    """Being active also turns off attention's fused inference path.

    Attributes:
        failure: The first call that failed. It counts even if the user's code caught the error.
    """

    def __init__(self, axis: Axis) -> None:
        super().__init__()
        self._axis = axis
        self.failure: Refused | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        axis = self._axis
        axis.calls.add(func)
        try:
            if axis.packed and not _knows_packing(sys._getframe(1), func, args, kwargs):
                axis.check_unpacked((args, kwargs))
            if not kwargs and not axis.edits.stale and _is_ordinary(func):
                result = func(*args)
            else:
                result = self._rerouted(func, args, kwargs or {})
        except Exception as error:
            self.failure = self.failure or as_refusal(error)
            raise
        if type(result) is Tensor:
            axis.made.append(weakref.ref(result))
        elif isinstance(result, tuple | list):
            axis.made += [weakref.ref(each) for each in result if type(each) is Tensor]
        return result

    def _rerouted(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        axis = self._axis
        name = getattr(func, "__name__", "")
        if refusal := REFUSALS.get(func):
            result = refusal(axis, *args, **kwargs)
            if result is not NotImplemented:
                return result
        elif kwargs.get("requires_grad"):  # a new tensor by which the step will differentiate
            new = self._watched(func, name, args, kwargs | {"requires_grad": False})
            return REFUSALS[Tensor.requires_grad_](axis, new)
        if axis.edits.stale or _is_special(name) or (kwargs and _edited_by_option(args, kwargs)):
            return self._watched(func, name, args, kwargs)
        return self._run(func, name, args, kwargs)

    def _watched(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        edits = self._axis.edits
        arguments = args, kwargs
        edits.check_reads(arguments, name)
        first = args[0] if args else next(iter(kwargs.values()), None)
        edited = first if edits_first_argument(name) else _edited_by_option(args, kwargs)
        for target in tensors_in(edited):
            if not is_batched(target) and (may_draw(name) or any(map(is_batched, tensors_in(arguments)))):
                self._axis.separate(target)
            edits.before(target)
        if keeps_statistics(name) and not (func is F.batch_norm and not kwargs["training"]):
            edits.before_statistics(arguments)
        result = self._run(func, name, args, kwargs)
        if name in RESHAPES and isinstance(first, Tensor):
            result = edits.reshaped(name, first, result)
        if edits.stale:
            edits.derived(arguments, result)
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        axis = self._axis
        if kernel := LOWERINGS.get(func):
            result = kernel(axis, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if may_draw(name):
            with axis.draws:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _knows_packing(caller: FrameType, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a call of torch's recurrent code, other than one that copies a packed sequence."""
    if caller.f_globals.get("__name__") not in ("torch.nn.modules.rnn", "torch.nn.utils.rnn"):
        return False
    return func is not Tensor.to or func(*args, **kwargs or {}) is args[0]


def _edited_by_option(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if kwargs.get("max_norm") is not None:  # an embedding rescales its weight
        return [args[1]]
    return [args[0]] if kwargs.get("inplace") else []
