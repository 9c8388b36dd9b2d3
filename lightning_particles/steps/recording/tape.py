"""Write down the kernels that a piece of code runs, below vmap and autograd, as a graph."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from lightning_particles.replica.slots import placed
from lightning_particles.runtime import pytorch, tracing
from lightning_particles.steps.recording.noise import Noise
from lightning_particles.vmap.edits import tensors_in
from lightning_particles.vmap.reasons import Refused

aten = torch.ops.aten
_BLANKS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_SAME_MEMORY = (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_, aten.detach_)
_READS = frozenset({"tolist", "item", "__float__", "__int__", "__index__", "__bool__", "__complex__"})
_READS_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


class Tape(pytorch.TorchDispatchMode):
    """The code runs as it would without this. A tensor is known by its memory and layout, which vmap leaves alone.

    Args:
        named: The tensors that each replay is given anew. Any other that the code did not make is kept, and so is read
            as it then is.

    Attributes:
        objection: Why a replay would not do what the code does.
        sources: For each input of the graph, its name or the tensor that is kept.
        written: The places of the inputs that the code edits.
    """

    def __init__(self, named: Mapping[Any, Tensor], noise: Noise) -> None:
        super().__init__()
        self.objection: Refused | None = None
        self.sources: list[Any] = []
        self.written: set[int] = set()
        self._graph, self._noise = Graph(), noise
        self._start = self._graph.call_function(tuple)
        self._handles: dict[int, Any] = {}
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._made: set[int] = set()
        self._inputs_on: dict[int, list[int]] = {}
        self._blanks: dict[int, tuple[Node, Tensor]] = {}
        self._raw: set[tuple[Any, ...]] = set()
        self._checks: list[Node] = []
        self._names = {self._key(tensor): name for name, tensor in named.items()}
        self._paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or self.objection:
            return func(*args, **kwargs)
        with pytorch.without_function_modes():
            if func in (aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor):
                with self:
                    return _normal(*args)
            first = args[0].detach() if func.overloadpacket in _SAME_MEMORY else None
            result = func(*args, **kwargs)
            try:
                if first is not None:
                    func, args = getattr(aten, func.overloadpacket.__name__[:-1]), (first, *args[1:])
                    self._bind(result, self._call(func, *args, **kwargs))
                else:
                    self._write_down(func, args, kwargs, result)
            except Refused as refusal:
                self.refuse(refusal.does, refusal.remedy)
        return result

    @property
    def checked(self) -> bool:
        return bool(self._checks)

    def refuse(self, does: str, remedy: str = "") -> None:
        self.objection = self.objection or Refused(does, remedy)

    def expect(self, tensor: Tensor) -> None:
        """Python has read this tensor, so a replay holds only if it has the same values."""
        if self._paused or self.objection or pytorch.is_batched(tensor):
            return
        try:
            with self.paused(), pytorch.without_function_modes():
                self._check(self._call(aten.eq.Tensor, tensor, tensor.detach().clone()))
        except Refused as refusal:
            self.refuse(refusal.does, refusal.remedy)

    def paused(self) -> AbstractContextManager[None]:
        return placed([((vars(self), "_paused"), True)])

    def graph(self, outputs: Sequence[Tensor]) -> GraphModule:
        """It returns these tensors, and a list of truth values that all hold if the replay does."""
        self._graph.output(([self._node(each) for each in outputs], self._checks))
        self._graph.erase_node(self._start)
        self._graph.eliminate_dead_code()
        return GraphModule(torch.nn.Module(), self._graph)

    def _write_down(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        packet = func.overloadpacket
        if func.namespace == "profiler":
            return
        if packet is aten.set_ or (packet is aten.copy_ and self._key(args[0]) in self._raw):
            # How whole storages are copied, as for a rollback. Whatever else reads such a copy is refused.
            self._raw.add(self._key(result))
            if packet is aten.copy_:
                self._made.add(self._key(result)[0])
        elif packet is aten.lift_fresh:
            self._bind(result, self._call(aten.clone.default, result.detach().clone()))
        elif func is tracing.READ_SCALAR or packet is aten.is_nonzero:
            self._check(self._call(aten.eq.Tensor, args[0], args[0].detach().clone()))
        elif packet is aten.equal:
            if args[0].shape == args[1].shape:
                same = self._call(aten.all.default, self._call(aten.eq.Tensor, *args))
                self._check(same if result else self._call(aten.logical_not.default, same))
        elif packet is aten.bincount and (len(args) < 2 or args[1] is None) and "weights" not in kwargs:
            self._bind(result, self._counts(args[0], len(result), args[2] if len(args) > 2 else 0))
        elif torch.Tag.nondeterministic_seeded in func.tags:
            self._draw(func, args, kwargs, result)
        elif torch.Tag.data_dependent_output in func.tags:
            raise Refused(f"reads tensors' values with {packet.__name__}", "choose with torch.where")
        elif _has_no_fixed_shape(func, args) or packet in (aten.resize_, aten.resize_as_):
            raise Refused(f"calls {packet.__name__}, whose result has no fixed shape", "use a mask or torch.where")
        else:
            self._kernel(func, args, kwargs, result)

    def _kernel(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        written = tracing.written_arguments(func, args, kwargs)
        if torch.Tag.pointwise in func.tags and not written and _is_permuted(result) and "memory_format" not in kwargs:
            node = self._in_memory_order(func, args, kwargs, result)
        elif func is aten.max_pool2d_with_indices_backward.default and result.is_cpu:
            node = self._call(torch.ops.lightning_particles.max_pool2d_backward.default, *args)
        else:
            node = self._joined_draws(func, args, result) or self._call(func, *args, **kwargs)
        if func is aten.native_batch_norm.default and args[5] and args[3] is not None:
            # Its schema hides that it updates the statistics.
            node.target, written = aten._native_batch_norm_legit.default, args[3:5]
        for tensor in tensors_in(written):
            self._blanks.pop(memory := self._key(tensor)[0], None)
            self.written.update(self._inputs_on.get(memory, ()))
        if isinstance(result, Tensor):
            self._bind(result, node)
            if func.overloadpacket in _BLANKS:
                self._blanks[self._key(result)[0]] = node, torch.empty_like(result, device="meta")
        for place, each in enumerate(result) if isinstance(result, list | tuple) else ():
            if isinstance(each, Tensor):
                self._bind(each, self._graph.call_function(operator.getitem, (node, place)))

    def _in_memory_order(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Node:
        """Inductor would make the result contiguous as vmap sees it, and so transpose it there and back."""
        order = sorted(range(result.dim()), key=lambda dim: -result.stride()[dim])

        def ordered(tensor: Tensor) -> Node:
            node = self._node(tensor)
            for _ in range(result.dim() - tensor.dim() if tensor.dim() else 0):
                node = self._call(aten.unsqueeze.default, node, 0)
            return self._call(aten.permute.default, node, order) if tensor.dim() else node

        args, kwargs = pytorch.tree_map_only(Tensor, ordered, (args, kwargs))
        dense = self._call(aten.contiguous.default, self._call(func, *args, **kwargs))
        return self._call(aten.permute.default, dense, [order.index(dim) for dim in range(result.dim())])

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        """The numbers are drawn before a replay, and reach the graph as an input."""
        in_place = bool(tracing.written_arguments(func, args, kwargs))
        if in_place and (blank := self._blanks.get(self._key(result)[0])) and blank[1].dtype == result.dtype:
            node, layout = blank
            if "noise" not in node.meta:
                node.meta["noise"] = torch.zeros_like(layout, device=result.device)
                node.target, node.args, node.kwargs = aten.clone.default, (self._node(node.meta["noise"]),), {}
            target = node.meta["noise"].as_strided(result.shape, result.stride(), result.storage_offset())
            self._noise.add(func, args, kwargs, target)
            return
        table, row = self._noise.row_for(result)
        self._noise.add(func, args, kwargs, table[row])
        node = self._call(aten.clone.default, self._call(aten.select.int, table, 0, row))
        if in_place:
            self._kernel(aten.copy_.default, (result, node), {}, result)
        else:
            node.meta["row"] = self._node(table), row, len(table)
            self._bind(result, node)

    def _joined_draws(self, func: Any, args: Any, result: Any) -> Node | None:
        """Joining all rows' draws gives the table that they came from."""
        if func.overloadpacket not in (aten.cat, aten.stack) or (len(args) > 1 and args[1]):
            return None
        rows = [self._node(each).meta.get("row") for each in args[0]]
        if not (rows[0] and rows == [(rows[0][0], row, len(rows)) for row in range(len(rows))]):
            return None
        if not result.is_contiguous() or any(self._node(each).users for each in args[0]):
            return None
        joined = self._call(aten.clone.default, rows[0][0], memory_format=torch.contiguous_format)
        return self._call(aten.view.default, joined, list(result.shape))

    def _counts(self, values: Tensor, length: int, least: int) -> Node:
        """`bincount`, for as long as its result keeps its length."""
        places = self._call(aten.clamp.default, self._call(aten.to.dtype, values, torch.int64), 0, length - 1)
        self._check(self._call(aten.eq.Tensor, places, values))
        if length > least:
            self._check(self._call(aten.any.default, self._call(aten.eq.Scalar, values, length - 1)))
        zeros = self._call(aten.new_zeros.default, places, [length])
        return self._call(aten.scatter_add.default, zeros, 0, places, self._call(aten.ones_like.default, places))

    def _check(self, holds: Node) -> None:
        self._checks.append(self._call(aten.all.default, holds))

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(func, *pytorch.tree_map_only(Tensor, self._node, (args, kwargs)))

    def _bind(self, tensor: Tensor, node: Node) -> None:
        key = self._key(tensor)
        if key[0] not in self._inputs_on:
            self._made.add(key[0])
        self._nodes[key] = node

    def _node(self, tensor: Tensor) -> Node:
        key = self._key(tensor)
        if key not in self._nodes:
            if key[0] in self._made or key in self._raw:
                raise Refused("reaches a tensor through its storage, as deepcopy does", "use clone")
            with self._graph.inserting_before(self._start):
                self._nodes[key] = self._graph.placeholder(f"input_{len(self.sources)}")
            self._inputs_on.setdefault(key[0], []).append(len(self.sources))
            self.sources.append(self._names[key] if key in self._names else tensor.detach())
        return self._nodes[key]

    def _key(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor.layout is not torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Refused("uses a sparse tensor or a subclass of Tensor")
        memory, handle = tracing.storage_id(tensor)
        self._handles.setdefault(memory, handle)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        return memory, *layout, tensor.is_conj(), tensor.is_neg()


class ValueReads(TorchFunctionMode):
    """Tells the tape of values that Python reads without running a kernel."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        for tensor in tensors_in(args[0] if name in _READS else lists if name in _READS_LISTS else ()):
            self._tape.expect(tensor)
        return func(*args, **kwargs)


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


def _is_permuted(result: Any) -> bool:
    return isinstance(result, Tensor) and not result.is_contiguous()


def _has_no_fixed_shape(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _normal(mean: Any, std: Any = 1.0) -> Tensor:
    """As the kernel does it, but with a draw that depends on no tensor."""
    given = torch.broadcast_tensors(*tensors_in((mean, std)))[0]
    return given.new_empty(given.shape).normal_() * std + mean
