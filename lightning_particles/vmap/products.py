"""Large matrix products on processors where PyTorch's default library, MKL, runs at half the speed of oneDNN."""

from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import onednn_linear, outside_vmap

# The multiplications in one product, below which a call of oneDNN costs more than it saves.
_FEWEST = 5_000_000
_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older versions do not tell
_MKL_IS_SLOW = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "") and _CPU["avx512_f"]


def suits_onednn(left: Tensor, right: Tensor, height: int) -> bool:
    """For products in which `height` rows of the left factor meet one matrix of the right."""
    return (
        _MKL_IS_SLOW
        and height * right.shape[-2] * right.shape[-1] >= _FEWEST
        and left.shape[-1] == right.shape[-2]
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.layout == right.layout == torch.strided
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices or two stacks of them."""
    with outside_vmap():
        return _product(left, right)


# As an operator of its own, it stays whole in a compiled step.
@torch.library.custom_op("lightning_particles::product", mutates_args=())
def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() == 2:
        return _multiply(left, right)
    result = _empty_product(left, right)
    for row, own_left, own_right in zip(result, left, right, strict=True):
        row.copy_(_multiply(own_left, own_right))
    return result


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN has fast kernels only for a second factor that lies by rows or by columns."""
    return onednn_linear(left, right.mT if right.mT.is_contiguous() else right.contiguous().mT)


def _empty_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    """As in `torch.mm`, a factor is kept only for the other's gradient. A frozen layer then frees its input."""
    left, right = inputs
    ctx.save_for_backward(left if right.requires_grad else None, right if left.requires_grad else None)
    ctx.is_transposed = right.stride(-1) != 1


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    for_left = None if right is None else _product(gradient, right.mT)
    if left is None:
        return for_left, None
    # A gradient in its tensor's own layout needs no copy.
    return for_left, _product(gradient.mT, left).mT if ctx.is_transposed else _product(left.mT, gradient)


_product.register_fake(_empty_product)
_product.register_autograd(_gradients, setup_context=_save_factors)
