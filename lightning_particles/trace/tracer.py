"""Trace the kernels that a piece of code runs, below vmap and autograd, as a graph."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from lightning_particles.runtime import pytorch, tracing
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.trace.noise import Noise
from lightning_particles.vmap.reasons import Refused

aten = torch.ops.aten
_BLANKS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_SAME_MEMORY = (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_, aten.detach_)
# Their schemas hide that they update the statistics.
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


class Tracer(pytorch.TorchDispatchMode):
    """Builds a graph while the code runs as usual. It knows tensors by memory and layout, which vmap leaves alone.

    If it is `checked`, the graph has one more output: whether the code would have gone the same way.

    Args:
        named: The tensors that each replay is given anew. Any other that the code did not make is kept, and so is read
            as it then is.

    Attributes:
        objection: Why a replay would not do what the code does.
        sources: For each input of the graph, its name or the tensor that is kept.
    """

    def __init__(self, named: Mapping[Any, Tensor], noise: Noise) -> None:
        super().__init__()
        self.objection: Refused | None = None
        self.sources: list[Any] = []
        self._graph = Graph()
        self._noise = noise
        self._start = self._graph.call_function(tuple)
        self._handles: dict[int, Any] = {}
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._made: set[int] = set()
        self._inputs_on: dict[int, list[int]] = {}
        self._blanks: dict[int, tuple[Node, Tensor]] = {}
        self._raw: set[tuple[Any, ...]] = set()
        self._edited: set[int] = set()
        self._copies: list[tuple[Node, int, int]] = []
        self._effects: set[Node] = set()
        self._names = {self._key(tensor): name for name, tensor in named.items()}
        self._checks: list[Node] = []
        self._constants: list[Tensor] = []
        self.is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or self.objection:
            return func(*args, **kwargs)
        with unprofiled(), pytorch.without_function_modes():
            if func in (aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor):
                with self:
                    return _normal(*args)
            first = args[0].detach() if func.overloadpacket in _SAME_MEMORY else None
            result = func(*args, **kwargs)
            try:
                if first is not None:
                    view = getattr(aten, func.overloadpacket.__name__.removesuffix("_"))
                    self._bind(result, self._call(view, first, *args[1:], **kwargs))
                else:
                    self._trace(func, args, kwargs, result)
            except Refused as refusal:
                self.refuse(refusal.does, refusal.remedy)
        return result

    @property
    def written(self) -> list[int]:
        """The places of the inputs that the code edits."""
        return sorted(place for memory in self._edited for place in self._inputs_on.get(memory, ()))

    @property
    def checked(self) -> bool:
        """Whether the code read a tensor's value in Python, so that a replay may turn out not to hold."""
        return bool(self._checks)

    def last_node(self) -> Node:
        return next(iter(reversed(self._graph.nodes)))

    def unused(self, given: Sequence[Tensor], results: Sequence[Tensor], since: Node) -> list[Tensor]:
        """Those of the given tensors from which the kernels after that node lead to no result, edit or check."""
        needed = {self._nodes.get(self._key(each)) for each in results} | {*self._checks}
        for node in reversed(self._graph.nodes):
            if node is since:
                break
            if node in needed or node in self._effects:
                needed.update(node.all_input_nodes)
        needed.discard(None)
        return [each for each in given if self._nodes.get(self._key(each)) not in needed]

    def check_sources(self, known: Sequence[Tensor]) -> None:
        """Each tensor that is kept must be on the memory of a known one, and need no gradient."""
        known = [*known, *self._constants, *self._noise.buffers]
        memories = {
            tracing.storage_id(each)[0] for each in known if each.layout is torch.strided and not each.requires_grad
        }
        for each in self.sources:
            if isinstance(each, Tensor) and tracing.storage_id(each)[0] not in memories:
                self.refuse(
                    f"uses a tensor of shape {list(each.shape)} whose origin is unknown", "make it part of the model"
                )

    def reads(self, tensor: Tensor) -> bool:
        return self._key(tensor) in self._nodes

    def refuse(self, does: str, remedy: str = "") -> None:
        self.objection = self.objection or Refused(does, remedy)

    def expect(self, tensor: Tensor) -> None:
        """Python has read this tensor, so a replay holds only if it has the same values."""
        if self.is_paused or self.objection or pytorch.is_batched(tensor):
            return
        try:
            with self.paused(), pytorch.without_function_modes():
                self._expect(tensor)
        except Refused as refusal:
            self.refuse(refusal.does, refusal.remedy)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self.is_paused
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def graph(self, outputs: Sequence[Tensor]) -> GraphModule:
        """Finish the graph, with these tensors as its outputs."""
        nodes = [self._node(each) for each in outputs]
        kept = {self._key(each)[0] for each in outputs}
        if checks := [self._call(aten.to.device, each, self._noise.device, torch.bool) for each in self._checks]:
            nodes.append(self._call(aten.all.default, self._call(aten.stack.default, checks)))
        self._graph.output(nodes)
        # Most copies, such as those of the batch, guard against edits that never came.
        for node, source, copy in self._copies:
            if copy not in kept and self._edited.isdisjoint((source, copy)):
                node.replace_all_uses_with(node.all_input_nodes[0])
        self._graph.erase_node(self._start)
        self._graph.eliminate_dead_code(lambda node: node in self._effects or node.is_impure())
        return GraphModule(torch.nn.Module(), self._graph)

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        packet = func.overloadpacket
        if func.namespace == "profiler":
            return
        if packet is aten.set_ or (packet is aten.copy_ and self._key(args[0]) in self._raw):
            # How whole storages are copied, as for a rollback. Whatever else reads such a copy is refused.
            self._raw.add(self._key(result))
            if packet is aten.copy_:
                self._made.add(self._key(result)[0])
        elif packet is aten.lift_fresh:
            self._bind(result, self._call(aten.clone.default, self._constant(result)))
        elif func is tracing.READ_SCALAR or packet is aten.is_nonzero:
            self._expect(args[0])
        elif packet is aten.equal:
            if args[0].shape == args[1].shape:
                same = self._call(aten.all.default, self._call(aten.eq.Tensor, *args))
                self._check(same if result else self._call(aten.logical_not.default, same))
        elif tracing.draws(func, args, kwargs):
            self._draw(func, args, kwargs, result)
        elif torch.Tag.data_dependent_output in func.tags:
            raise Refused(f"reads tensors' values with {packet.__name__}", "choose with torch.where")
        elif _has_no_fixed_shape(func, args) or packet in (aten.resize_, aten.resize_as_):
            raise Refused(f"calls {packet.__name__}, whose result has no fixed shape", "use a mask or torch.where")
        else:
            self._kernel(func, args, kwargs, result)

    def _kernel(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        written = tracing.written_arguments(func, args, kwargs)
        if func.overloadpacket in _BATCH_NORMS and args[5] and args[3] is not None:
            if func is aten.native_batch_norm.default:
                func = aten._native_batch_norm_legit.default
            written = args[3:5]
        if written:
            node = self._call(func, *args, **kwargs)
            self._effects.add(node)
        else:
            node = self._computed(func, args, kwargs, result)
        for tensor in tensors_in(written):
            memory = self._key(tensor)[0]
            self._blanks.pop(memory, None)
            self._edited.add(memory)
        if isinstance(result, Tensor):
            self._bind(result, node, func.is_view)
            copies_blank = func is aten.clone.default and self._key(args[0])[0] in self._blanks.keys() - self._edited
            if func.overloadpacket in _BLANKS or copies_blank:
                self._blanks[self._key(result)[0]] = node, torch.empty_like(result, device="meta")
        elif isinstance(result, list | tuple):
            for place, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._bind(each, self._graph.call_function(operator.getitem, (node, place)))

    def _computed(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Node:
        """The node for a kernel that edits nothing."""
        node = self._joined_draws(func, args, result) or self._call(func, *args, **kwargs)
        if func is aten.clone.default and result.stride() == args[0].stride():
            self._copies.append((node, self._key(args[0])[0], self._key(result)[0]))
        if result is None:  # a check, which raises
            self._effects.add(node)
        return node

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        """The numbers are drawn before a replay, and reach the graph as an input."""
        in_place = bool(tracing.written_arguments(func, args, kwargs))
        blank = self._blanks.get(self._key(result)[0]) if in_place else None
        if blank is not None and blank[1].dtype == result.dtype:
            node, layout = blank
            if "noise" not in node.meta:
                node.meta["noise"] = self._noise.buffer_like(layout, result.device)
                noise = self._node(node.meta["noise"])
                node.target = aten.clone.default
                node.args = (noise,)
                node.kwargs = {}
            target = node.meta["noise"].as_strided(result.shape, result.stride(), result.storage_offset())
            self._noise.add(func, args, kwargs, target.copy_(result))
            self._edited.add(self._key(result)[0])
            return
        table, row = self._noise.row_for(result)
        self._noise.add(func, args, kwargs, table[row].copy_(result))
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

    def _constant(self, tensor: Tensor) -> Tensor:
        self._constants.append(tensor.detach().clone())
        return self._constants[-1]

    def _expect(self, tensor: Tensor) -> None:
        self._check(self._call(aten.eq.Tensor, tensor, self._constant(tensor)))

    def _check(self, holds: Node) -> None:
        self._checks.append(self._call(aten.all.default, holds))

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(func, *pytorch.tree_map_only(Tensor, self._node, (args, kwargs)))

    def _bind(self, tensor: Tensor, node: Node, is_view: bool = False) -> None:
        key = self._key(tensor)
        if key[0] not in self._inputs_on:
            self._made.add(key[0])
        if not (is_view and key in self._nodes):  # Most views lead back to a known tensor.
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


class unprofiled:
    """Keep a block that runs no code of the step from the profiler, which would take most of its time."""

    def __init__(self) -> None:
        self._profiler = sys.getprofile()

    def __enter__(self) -> None:
        sys.setprofile(None)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(self._profiler)


def _has_no_fixed_shape(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _normal(mean: Any, std: Any = 1.0) -> Tensor:
    """As the kernel does it, but with a draw that depends on no tensor."""
    given = torch.broadcast_tensors(*tensors_in((mean, std)))[0]
    return given.new_empty(given.shape).normal_() * std + mean
