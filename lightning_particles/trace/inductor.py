"""A tracer whose graph avoids what Inductor cannot compile, or compiles badly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lightning_particles.runtime import pytorch
from lightning_particles.trace.tracer import Tracer, aten


class InductorTracer(Tracer):
    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func.overloadpacket is aten.bincount and (len(args) < 2 or args[1] is None) and "weights" not in kwargs:
            self._bind(result, self._counts(args[0], len(result), args[2] if len(args) > 2 else 0))
        else:
            super()._trace(func, args, kwargs, result)

    def _computed(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Node:
        permuted = isinstance(result, Tensor) and not result.is_contiguous()
        if torch.Tag.pointwise in func.tags and permuted and "memory_format" not in kwargs:
            return self._in_memory_order(func, args, kwargs, result)
        if func is aten.max_pool2d_with_indices_backward.default and result.is_cpu:
            return self._call(torch.ops.lightning_particles.max_pool2d_backward.default, *args)
        return super()._computed(func, args, kwargs, result)

    def _in_memory_order(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Node:
        """Inductor would make the result contiguous as vmap sees it, and so transpose it there and back."""
        order = sorted(range(result.dim()), key=lambda dim: -result.stride()[dim])

        def ordered(tensor: Tensor) -> Node:
            node = self._node(tensor)
            if tensor.dim() == 0:
                return node
            for _ in range(result.dim() - tensor.dim()):
                node = self._call(aten.unsqueeze.default, node, 0)
            return self._call(aten.permute.default, node, order)

        args, kwargs = pytorch.tree_map_only(Tensor, ordered, (args, kwargs))
        dense = self._call(aten.contiguous.default, self._call(func, *args, **kwargs))
        return self._call(aten.permute.default, dense, [order.index(dim) for dim in range(result.dim())])

    def _counts(self, values: Tensor, length: int, least: int) -> Node:
        """`bincount`, for as long as its result keeps its length."""
        places = self._call(aten.clamp.default, self._call(aten.to.dtype, values, torch.int64), 0, length - 1)
        self._check(self._call(aten.eq.Tensor, places, values))
        if length > least:
            self._check(self._call(aten.any.default, self._call(aten.eq.Scalar, values, length - 1)))
        zeros = self._call(aten.new_zeros.default, places, [length])
        return self._call(aten.scatter_add.default, zeros, 0, places, self._call(aten.ones_like.default, places))


def _max_pool2d_backward(
    gradient: Tensor,
    input: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    return aten.max_pool2d_with_indices_backward(gradient, input, size, stride, padding, dilation, ceil_mode, indices)


# Under another name Inductor leaves this kernel alone. Its own is several times slower on a CPU.
_opaque = torch.library.custom_op("lightning_particles::max_pool2d_backward", _max_pool2d_backward, mutates_args=())
_opaque.register_fake(_max_pool2d_backward)
