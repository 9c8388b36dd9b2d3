"""Under vmap, send the calls of a torchmetrics object to each particle's own."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_particles.replica.slots import Slot
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis, NotVectorizable
from lightning_particles.vmap.metric_kernels import stand_ins

# The number of updates that are waiting, and their sum for each state, with a particle axis.
Sums = tuple[int, dict[str, Tensor]]
# Takes the axis, the metric's path, the method's name, and the call's positional and keyword arguments.
CallEach = Callable[[Axis, str, str, Any, Any], Any]


def metric_at(module: nn.Module, path: str) -> Any:
    """A module's metric, with the state that a collection keeps for it in another member."""
    parent = module.get_submodule(path.rpartition(".")[0])
    if isinstance(parent, MetricCollection):
        parent.items(copy_state=False)
    return module.get_submodule(path)


class MetricRouter:
    """Stands in for the metrics of the module that runs under vmap.

    A metric whose states are sums is itself run under vmap, and the sums wait here until someone reads them. Any other
    is called once for each particle.

    Args:
        batched: The module that runs under vmap.
        twins: Gives each particle's own metric at a dotted path.
    """

    def __init__(self, batched: nn.Module, twins: Callable[[str], Sequence[Any]]) -> None:
        self.twins = twins
        self._metrics = {
            path: part for path, part in batched.named_modules() if isinstance(part, Metric | MetricCollection)
        }
        self._scratch: dict[str, Metric | None] = {}
        self._pending: dict[str, Sums] = {}
        self._pending_before: dict[str, Sums] = {}
        self._undo: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._passing = False
        self._interceptor: CallEach | None = None

    @property
    def pending(self) -> Mapping[str, Sums]:
        """The sums that `flush` will add, by the metric's path."""
        return self._pending

    def defaults(self) -> list[Tensor]:
        """The tensors from which the metrics' states start."""
        metrics = [each for each in self._metrics.values() if isinstance(each, Metric)]
        return tensors_in([pytorch.metric_defaults(each) for each in metrics])

    @contextmanager
    def intercepted(self, interceptor: CallEach) -> Iterator[None]:
        """In the block, a call that must run for each particle goes to `interceptor` in place of `call_each`."""
        self._interceptor = interceptor
        try:
            yield
        finally:
            self._interceptor = None

    def begin(self, axis: Axis) -> list[tuple[Slot, Any]]:
        """Start a step, and return what to place on the batched module for it."""
        assignments: list[tuple[Slot, Any]] = []
        for path, metric in self._metrics.items():
            # A collection's other methods only call its members'.
            methods = ("update",) if isinstance(metric, MetricCollection) else ("forward", "update", "compute", "reset")
            for method in methods:
                route = partial(self._route, axis, path, method, getattr(metric, method))
                assignments.append(((vars(metric), method), route))
            if isinstance(metric, Metric):
                assignments.append(((vars(metric), pytorch.FORWARD_CACHE), None))
        return assignments

    def end(self) -> None:
        """Make the step final."""
        self._pending_before = dict(self._pending)
        self._undo = []

    def roll_back(self) -> None:
        """Undo everything since the last `end`."""
        self._pending = self._pending_before
        for table, saved in reversed(self._undo):
            table.update(saved)

    def add(self, path: str, updates: int, states: dict[str, Tensor]) -> None:
        """Let these updates of a metric wait with the earlier ones."""
        if path in self._pending:
            earlier, sums = self._pending[path]
            updates += earlier
            states = {name: sums[name] + state for name, state in states.items()}
        self._pending[path] = updates, states

    def flush(self) -> None:
        """Add the waiting sums to the particles' metrics."""
        for path, (updates, states) in self._pending.items():
            twins = self.twins(path)
            for name, stack in states.items():
                totals = pytorch.add_each([getattr(twin, name) for twin in twins], stack)
                for twin, total in zip(twins, totals, strict=True):
                    setattr(twin, name, total)
            for twin in twins:
                pytorch.count_updates(twin, updates)
        self._pending = {}

    def _route(self, axis: Axis, path: str, method: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._passing:
            return real(*args, **kwargs)
        metric = self._metrics[path]
        result = NotImplemented
        # A metric makes dozens of small calls, and rerouting each would double its cost.
        with pytorch.without_function_modes():
            axis.edits.check_reads((args, kwargs))
            axis.check_unpacked((args, kwargs))
            args = tuple(
                each.contiguous() if isinstance(each, Tensor) and not each.is_sparse else each for each in args
            )
            if isinstance(metric, MetricCollection):
                result = self._members_summed(axis, path, args, kwargs)
            elif method in ("forward", "update"):
                result = self._summed(axis, path, method, args, kwargs)
            if result is NotImplemented:
                call_each = self._interceptor or self.call_each
                result = call_each(axis, path, method, args, kwargs)
        if method == "forward":
            vars(metric)[pytorch.FORWARD_CACHE] = result
        return result

    def _members_summed(self, axis: Axis, path: str, args: Any, kwargs: Any) -> Any:
        """Sum all members of a collection or none, since members that run for each particle may share their states."""
        earlier = dict(self._pending)
        for name, member in self._metrics[path].named_children():
            own = f"{path}.{name}"
            result = NotImplemented
            if own in self._metrics:
                result = self._summed(axis, own, "update", args, pytorch.own_keywords(member, kwargs))
            if result is NotImplemented:
                self._pending = earlier
                return NotImplemented
        return None

    def _summed(self, axis: Axis, path: str, method: str, args: Any, kwargs: Any) -> Any:
        if path not in self._scratch:
            self._scratch[path] = _summing_copy(self._metrics[path])
        scratch = self._scratch[path]
        if scratch is None:
            return NotImplemented
        table = vars(scratch)
        defaults = pytorch.metric_defaults(scratch)
        before = dict(table)
        try:
            for name, default in defaults.items():
                table[name] = axis.wrap(default.new_zeros(axis.size, *default.shape))
            with stand_ins(axis, scratch):
                type(scratch).update(scratch, *args, **kwargs)
            if any(before.get(key) is not value for key, value in table.items() if key not in defaults):
                raise NotVectorizable("the metric keeps more than its states")
            states = {name: axis.unwrap(table[name]).detach() for name in defaults}
            result = None
            if method == "forward":
                with stand_ins(axis, scratch):
                    result = type(scratch).compute(scratch)
        except Exception:
            # Only the scratch copy was touched. A real fault shows again in the particles' own metrics.
            self._scratch[path] = None
            return NotImplemented
        finally:
            table.update(before)
        self.add(path, 1, states)
        return apply_to_collection(result, Tensor, lambda value: value.squeeze() if value.numel() == 1 else value)

    def call_each(self, axis: Axis, path: str, method: str, args: Any, kwargs: Any, flush: bool = True) -> Any:
        """Call each particle's own metric with its row of the arguments. Without `flush`, the sums keep waiting."""
        edited = [*self._pending, path] if flush else [path]
        for each in dict.fromkeys(edited):
            self._undo += [saved for twin in self.twins(each) for saved in _saved_states(twin)]
        if flush:
            self.flush()
        leaves, structure = pytorch.tree_flatten((args, kwargs))
        columns = [axis.unwrap(leaf).unbind() if isinstance(leaf, Tensor) else [leaf] * axis.size for leaf in leaves]
        results = []
        self._passing = True
        try:
            for row, twin in enumerate(self.twins(path)):
                own_args, own_kwargs = pytorch.tree_unflatten([column[row] for column in columns], structure)
                results.append(pytorch.tree_flatten(getattr(twin, method)(*own_args, **own_kwargs)))
        finally:
            self._passing = False
        joined = [
            axis.wrap(torch.stack(column)) if isinstance(column[0], Tensor) else column[0]
            for column in zip(*(leaves for leaves, _ in results), strict=True)
        ]
        return pytorch.tree_unflatten(joined, results[0][1])


def _summing_copy(metric: Any) -> Metric | None:
    """A scratch copy to run under vmap, or None unless the metric's states are sums that start at zero."""
    if not isinstance(metric, Metric) or metric.full_state_update is not False or list(metric.children()):
        return None
    defaults = pytorch.metric_defaults(metric).values()
    if not (defaults and pytorch.states_are_sums(metric)):
        return None
    if not all(isinstance(default, Tensor) and not default.any() for default in defaults):
        return None
    scratch = copy.copy(metric)
    vars(scratch).pop("forward", None)
    if "validate_args" in vars(scratch):
        vars(scratch)["validate_args"] = False  # the checks read values; the trial ran them on the first batch
    return scratch


def _saved_states(metric: nn.Module) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    saved = []
    for part in metric.modules():
        table = {key: value for key, value in vars(part).items() if not callable(value)}
        table.pop(pytorch.FORWARD_CACHE, None)
        if isinstance(part, Metric):
            for name in pytorch.metric_defaults(part):
                table[name] = table[name].clone() if isinstance(table[name], Tensor) else list(table[name])
        saved.append((vars(part), table))
    return saved
