"""Run a function once, with one module standing for all rows. Steps and scoring both come through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_particles.replica import attributes, items
from lightning_particles.replica.slots import Slot, placed, tensor_slots
from lightning_particles.runtime import graph, pytorch
from lightning_particles.vmap import diverged, escapes, masks
from lightning_particles.vmap.axis import Axis, particle_axis
from lightning_particles.vmap.draws import KeyedDraws, RowKeys
from lightning_particles.vmap.edits import Edits
from lightning_particles.vmap.metrics import MetricRouter
from lightning_particles.vmap.mode import Rerouting
from lightning_particles.vmap.reasons import NotVectorizable, Refused


class _Searched(NamedTuple):
    """A searched value: the attribute that holds it, the keys that lead to it inside, and each row's number."""

    slot: Slot
    keys: list[str]
    column: Tensor
    first: float


def check_unscripted(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise NotVectorizable(f"{name!r} is a TorchScript module, whose calls cannot be watched")


class BatchedModule:
    """A module that stands for `size` rows during a call.

    Args:
        twins: Gives each row's own metric at a dotted path.

    Attributes:
        kept_rows: Whether the last call left a tensor on the module that was not the same for all rows.
        calls: The functions of torch that the last call used.
    """

    def __init__(
        self, module: nn.Module, size: int, twins: Callable[[str], Sequence[Any]], device: torch.device
    ) -> None:
        check_unscripted(module)
        self._module = module
        self._size = size
        self._device = device
        self._slots = tensor_slots(module) | {path: [slot] for path, slot in attributes.derived(module).items()}
        self._tensors: dict[str, Tensor] = {name: table[key] for name, ((table, key), *_) in self._slots.items()}
        self._searched: dict[str, _Searched] = {}
        self._edits: Edits | None = None
        self._axis: Axis | None = None
        self.metrics = MetricRouter(module, twins)
        self._agreed: dict[str, tuple[int, bool]] = {}
        self.keys = RowKeys(size, device)
        self.kept_rows = self.for_compiler = False
        self.calls: set[Any] = set()

    def set_values(self, values: Mapping[str, list[float]]) -> None:
        """Give each row its own value of the attributes at these paths."""
        self._searched = {}
        if not values:
            return
        holders = attributes.holders(self._module)
        for path, numbers in values.items():
            attribute, keys = items.split(path)
            prefix, dot, name = attribute.rpartition(".")
            column = torch.tensor(numbers, dtype=torch.get_default_dtype(), device=self._device)
            self._searched[path] = _Searched((holders[prefix + dot], name), keys, column, numbers[0])

    def inputs(self) -> dict[Any, Tensor]:
        """The tensors of its own that a call reads, by names under which a trace finds them again."""
        inputs: dict[Any, Tensor] = {("keys",): self.keys.tensor, ("masks",): masks.table_on(self._device)}
        for place, searched in enumerate(self._searched.values()):
            inputs["searched", place] = searched.column
        return inputs

    def searched_slots(self) -> list[Slot]:
        return [each.slot for each in self._searched.values()]

    def beside_searched(self) -> dict[str, Any]:
        """The other items of the containers that hold searched values, by path."""
        others = {}
        for path, searched in self._searched.items():
            table, key = searched.slot
            for inner, value, is_leaf in items.walk(items.split(path)[0], table[key]):
                if is_leaf and inner not in self._searched:
                    others[inner] = value
        return others

    def forget_agreement(self) -> None:
        """Buffers were edited outside a call."""
        self._agreed.clear()

    def call(
        self,
        function: Callable[[Any], Any],
        rows: Any,
        tensors: Mapping[str, Tensor],
        key_of: Callable[[int], int],
        for_all: Mapping[str, Tensor] | None = None,
    ) -> tuple[Any, dict[str, Tensor | None]]:
        """Return `function(rows)` and the tensors that it rebound on the module. If it fails, its edits are undone.

        All tensors that go in and come out have a leading particle axis, but those that are `for_all` rows.
        `key_of(row)` keys a row's random draws.
        """
        if pytorch.profiler_holds_tensors():
            raise Refused("runs under a profiler that records shapes", "pass record_shapes=False")
        draws = KeyedDraws(key_of, self.keys)
        self._edits = Edits(self._owned)
        with particle_axis(self._size, draws, self._edits) as axis:
            self._axis, self.calls = axis, axis.calls
            axis.agreed, axis.for_compiler = self._agreed, self.for_compiler
            try:
                # This restores the grad mode, should the function change it.
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    outcome = self._run(axis, function, rows, tensors, for_all or {})
                draws.check_none_escaped()
                if escapes.left_module(axis.made, self._module):
                    raise Refused("keeps a tensor outside the module, in a global or a closure", "log it or return it")
            except BaseException:
                self._edits.undo()
                raise
            finally:
                self.kept_rows = self._edits.rejoin()
                for tensor in escapes.survivors(axis.made):
                    rows = escapes.rows_of(tensor)
                    self.kept_rows |= rows.requires_grad or not torch.equal(rows[1:], rows[:-1])
                    escapes.make_plain(tensor)
        return outcome

    @contextmanager
    def backward(self) -> Iterator[Axis]:
        """For a backward pass in the middle of a call. The block works on stacks, and `.grad` can be read after it."""
        assert self._axis is not None
        with pytorch.without_function_modes():
            yield self._axis
        self._axis.after_backward = True

    def roll_back(self) -> None:
        """Undo what the calls since the last `end` did to tensors and metrics."""
        self.metrics.roll_back()
        if self._edits:
            self._edits.undo()

    def end(self) -> None:
        self.metrics.end()
        self._edits = None

    def _run(
        self,
        axis: Axis,
        function: Callable[[Any], Any],
        rows: Any,
        tensors: Mapping[str, Tensor],
        for_all: Mapping[str, Tensor],
    ) -> tuple[Any, dict[str, Tensor | None]]:
        slots = [(name, slot) for name in (*tensors, *for_all) for slot in self._slots.get(name, ())]
        # Placing a tensor where it is already puts it back there, should the function rebind it.
        same = [(slot, self._tensors[name]) for name, slot in slots]
        columns = [axis.wrap(each.column.clone()) for each in self._searched.values()]
        searched = self._searched_assignments(columns)
        with self._batched(axis, tensors, for_all), placed([*same, *searched, *self.metrics.begin(axis)]):
            argument = None if rows is None else axis.wrap_all(rows)
            mode = Rerouting(axis)
            try:
                with mode:
                    result = function(argument)
            finally:
                if mode.failure:
                    raise mode.failure
            for ((table, key), value), column in zip(searched, columns, strict=True):
                if table.get(key) is not value or axis.edits.reached(column):
                    raise Refused(f"changes the searched {key!r}")
            rebound = {
                name: table.get(key) for name, (table, key) in slots if table.get(key) is not self._tensors[name]
            }
            for name in [each for each in self._agreed if each in rebound or axis.edits.reached(self._tensors[each])]:
                del self._agreed[name]
            axis.edits.check_reads((result, rebound))
            axis.check_unpacked((result, rebound))
            axis.packed.clear()
            result, axis.marks = diverged.marked(result, axis.marks), []
            return axis.unwrap_all(result), axis.unwrap_all(rebound) if rebound else {}

    def _searched_assignments(self, columns: list[Tensor]) -> list[tuple[Slot, Any]]:
        """For each searched value, its attribute with the columns in place. Several may share one container."""
        filled: dict[tuple[int, str], Any] = {}
        for searched, column in zip(self._searched.values(), columns, strict=True):
            table, key = searched.slot
            container = filled.get((id(table), key), table[key])
            filled[id(table), key] = _with_column(container, searched, column)
        return [((table, key), filled[id(table), key]) for table, key in self.searched_slots()]

    @contextmanager
    def _batched(self, axis: Axis, tensors: Mapping[str, Tensor], for_all: Mapping[str, Tensor]) -> Iterator[None]:
        """The module's own tensor objects stand for all rows, so types, attributes and references to them hold."""
        swapped = []
        try:
            for name, tensor in {**tensors, **for_all}.items():
                if (own := self._tensors.get(name)) is not None:
                    other = tensor if name in for_all else pytorch.add_batch_dim(tensor, 0, axis.number)
                    pytorch.swap_tensors(own, other)
                    swapped.append((own, other))
            yield
        finally:
            for own, other in swapped:
                pytorch.swap_tensors(own, other)

    def _owned(self) -> Iterator[tuple[str, Tensor, bool]]:
        return ((name, tensor, isinstance(tensor, nn.Parameter)) for name, tensor in self._tensors.items())


def _with_column(container: Any, searched: _Searched, column: Tensor) -> Any:
    """A config that accepts only numbers is given one, and the column then takes that number's place."""
    try:
        return items.with_item(container, searched.keys, column)
    except (TypeError, ValueError):
        number = searched.first + 0.0  # a new object, to be found again
        container = items.with_item(container, searched.keys, number)
        parts = [part for _, _, part in graph.walk([container], max_depth=2 * len(searched.keys))]
        places = [
            (part, key)
            for part in parts
            if isinstance(part, dict | list)
            for key, item in graph.items(part)
            if item is number
        ]
        if not places:
            raise
        for part, key in places:
            (dict if isinstance(part, dict) else list).__setitem__(part, key, column)  # type: ignore[index]
        return container
