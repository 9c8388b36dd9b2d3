"""Calls that would give another answer under vmap than in the loop, and raise no error there."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.runtime.pytorch import is_batched, outside_vmap, physical
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.reasons import Refused

# Like lowerings, these return NotImplemented for a call that may go ahead.
REFUSALS: dict[Any, Callable[..., Any]] = {}
_TENSOR: Any = Tensor


def _refuse(does: str, remedy: str, *operators: Any, always: bool = False) -> None:
    def refuse(axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
        if always or any(is_batched(each) for each in tensors_in((args, kwargs))):
            raise Refused(does, remedy)
        return NotImplemented

    REFUSALS.update(dict.fromkeys(operators, refuse))


_refuse(
    "assigns or retains .grad", "edit it in place", _TENSOR.grad.__set__, _TENSOR.grad.__delete__, Tensor.retain_grad
)
_refuse("calls backward", "return the loss", Tensor.backward, torch.autograd.backward, always=True)
_refuse(
    "registers a gradient hook",
    "edit the gradient in on_after_backward",
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
    always=True,
)
_refuse("assigns to .data", "use copy_ for a buffer, and a hook for a parameter", _TENSOR.data.__set__, always=True)
_refuse(
    "depends on a tensor's layout in memory",
    "use reshape or contiguous without a test",
    *(Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset, Tensor.dim_order, Tensor.is_set_to),
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_scatter, Tensor.as_strided_scatter),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.resize_, Tensor.resize_as_, Tensor.set_),
)
_refuse("prints or formats a tensor", "log it", Tensor.__repr__, Tensor.__format__)


def _data_ptr(refuse: Callable[..., Any], axis: Axis, tensor: Tensor) -> Any:
    """`flatten_parameters` leaves weights alone that seem to share their memory. Rows of a stack must stay there."""
    flattens = nn.RNNBase.flatten_parameters.__code__
    if any(frame.f_code is flattens for frame, _ in traceback.walk_stack(sys._getframe())):
        return 0
    return refuse(axis, tensor)


def _grad_fn(axis: Axis, tensor: Tensor) -> Any:
    if is_batched(tensor) and physical(tensor).grad_fn is not None:
        raise Refused("uses .grad_fn", "test requires_grad")
    return NotImplemented


def _grad(axis: Axis, tensor: Tensor) -> Any:
    if not is_batched(tensor):
        return NotImplemented
    if not (axis.after_backward and isinstance(tensor, nn.Parameter)):
        raise Refused("uses .grad", "do that in on_after_backward")
    gradient = physical(tensor).grad
    return None if gradient is None else axis.wrap(gradient)


def _set_requires_grad(axis: Axis, tensor: Tensor, requires_grad: bool = True) -> Any:
    if physical(tensor).requires_grad == requires_grad:
        return tensor
    if isinstance(tensor, nn.Parameter) or axis.edits.is_owned(tensor) or not requires_grad:
        raise Refused("sets requires_grad", "freeze and unfreeze in a hook such as on_train_epoch_start")
    # The step is about to differentiate by this tensor, and each row needs a derivative of its own.
    axis.separate(tensor)
    with outside_vmap():
        physical(tensor).requires_grad_()
    return tensor


REFUSALS[Tensor.data_ptr] = partial(_data_ptr, REFUSALS[Tensor.data_ptr])
REFUSALS[_TENSOR.grad.__get__] = _grad
REFUSALS[_TENSOR.grad_fn.__get__] = _grad_fn
REFUSALS[Tensor.requires_grad_] = REFUSALS[_TENSOR.requires_grad.__set__] = _set_requires_grad
