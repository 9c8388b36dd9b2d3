"""Finds the tensors whose values a traced step turns into numbers, which its graph would otherwise keep for good."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_particles.runtime import graph, pytorch
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.trace.tracer import Tracer, unprofiled
from lightning_particles.vmap.reasons import Refused

_READS = frozenset({"tolist", "item", "__float__", "__int__", "__index__", "__bool__", "__complex__"})


class ValueReads(TorchFunctionMode):
    """A call that runs kernels, but gives none of them one of its tensors, may have read that tensor's values.

    That is how `x[list(y)]` builds its index, and `y.new([*y])` its result.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs, name = self._tracer, kwargs or {}, getattr(func, "__name__", "")
        if name in _READS:
            tracer.expect(args[0])
        since = tracer.last_node()
        result = func(*args, **kwargs)
        if tracer.objection is None and tracer.last_node() is not since:
            with unprofiled(), pytorch.without_function_modes():
                if given := _readable([*_without_templates(name, args), *kwargs.values()]):
                    try:
                        unused = tracer.unused(given, [pytorch.physical(each) for each in tensors_in(result)], since)
                    except Refused as refusal:
                        tracer.refuse(refusal.does, refusal.remedy)
                    else:
                        for tensor in unused:
                            tracer.expect(tensor)
        return result


def _readable(arguments: list[Any]) -> list[Tensor]:
    """Those that can stand for a number, or for a list of whole numbers. Reading a batched one raises."""
    found = graph.walk(arguments, lambda value: [(value, key, item) for key, item in graph.items(value)])
    tensors = [each for _, _, each in found if isinstance(each, Tensor) and not pytorch.is_batched(each)]
    return [each for each in tensors if each.numel() == 1 or not (each.is_floating_point() or each.is_complex())]


def _without_templates(name: str, args: Any) -> Any:
    """Leave out an argument that only lends its shape, dtype or device."""
    if name == "new" or name.startswith("new_") or name.endswith("_like"):
        return args[1:]
    return args[:1] if name == "to" or name.endswith("_as") else args
