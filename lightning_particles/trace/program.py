"""One compiled function for a whole step: the traced forward and backward passes, clipping and the update."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from lightning_particles.runtime import tracing
from lightning_particles.trace import adam
from lightning_particles.vmap.clipping import clip_each

Program = Callable[..., Sequence[Tensor]]
# Fits of the same model in one process share their programs.
_PROGRAMS: OrderedDict[str, Program] = OrderedDict()
_KEPT_PROGRAMS = 32


@dataclass(frozen=True)
class Update:
    """The update of one parameter.

    Attributes:
        gradient: A place among the graph's outputs.
        weights: A place among the program's inputs, as are `settings` and the values of `state`.
        group: The row of the settings that belongs to the parameter's group.
    """

    gradient: int
    weights: int
    state: Mapping[str, int]
    settings: int
    group: int
    form: adam.Form


@dataclass(frozen=True)
class Plan:
    """What to do around a traced graph, whose inputs are the first `traced` of the program's.

    Attributes:
        written: The inputs that the graph edits.
        copies: Pairs of an input and the output that it is set to.
        clipped: The outputs that are clipped together, by `clipping`.
    """

    traced: int
    written: Sequence[int]
    copies: Sequence[tuple[int, int]] = ()
    clipped: Sequence[int] = ()
    clipping: tuple[Any, Any] = (None, None)
    updates: Sequence[Update] = ()

    def edited(self) -> list[int]:
        places = {*self.written, *(place for place, _ in self.copies)}
        for each in self.updates:
            places |= {each.weights, *(place for key, place in each.state.items() if key not in adam.SEARCHED)}
        return sorted(places)


def signature(graph: GraphModule, plan: Plan, inputs: Sequence[Tensor]) -> str:
    return repr((graph.code, plan, [(each.shape, each.stride(), each.dtype, each.device) for each in inputs]))


def uncompiled(graph: GraphModule, plan: Plan, checked: bool) -> Program:
    """It returns the graph's outputs. If it is `checked` and the last of those is false, it has edited nothing."""

    def whole(*given: Tensor) -> list[Tensor]:
        earlier = {}
        if checked:
            earlier = {place: given[place].clone() for place in plan.edited()}
        results = graph(*given[: plan.traced])
        # No output may be an input, which a later step edits. The compiler drops the copies that are not needed.
        outputs = [each.clone() for each in results]
        for target, source in plan.copies:
            given[target].copy_(outputs[source])
        if plan.clipped:
            clip_each([outputs[place] for place in plan.clipped], *plan.clipping)
        for each in plan.updates:
            state = {key: given[place] for key, place in each.state.items()}
            adam.update(given[each.weights], outputs[each.gradient], state, given[each.settings][each.group], each.form)
        for place, value in earlier.items():
            given[place].copy_(torch.where(outputs[-1], given[place], value))
        return outputs

    return whole


def program(graph: GraphModule, plan: Plan, inputs: Sequence[Tensor], checked: bool) -> Program:
    key = signature(graph, plan, inputs)
    if key not in _PROGRAMS:
        whole = uncompiled(graph, plan, checked)
        _PROGRAMS[key] = compiled(tracing.traced(whole, inputs), any(each.is_cuda for each in inputs))
        if len(_PROGRAMS) > _KEPT_PROGRAMS:
            _PROGRAMS.popitem(last=False)
    _PROGRAMS.move_to_end(key)
    return _PROGRAMS[key]


def compiled(graph: GraphModule, cuda: bool) -> Program:
    # The guards of the trace already fix every shape.
    options: dict[str, Any] = {"triton.cudagraphs": cuda, "size_asserts": False}
    return torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)


def failure(error: Exception) -> str:
    return f"compiling or running it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
