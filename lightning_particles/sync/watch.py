"""Finds out what some code does to modules, by watching it run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.replica import attributes, layer_hooks
from lightning_particles.replica.optimizer_copies import identity_of, structure_of
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.parts import storage_of
from lightning_particles.replica.state import same_deep
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.lightning import TRAINER
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.steps.edits import edited_by, shows_values
from lightning_particles.vmap.snapshot import PartialSnapshot

_GRADIENT = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]

# Stands for the optimizers and schedulers among the places that were edited.
OPTIMIZERS = "optimizers"


class Before:
    """One module as it is now, apart from the values of its weights and buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.snapshot = module, PartialSnapshot(module)
        self.tensors = dict(named_tensors(module))
        self._shapes = {name: each.shape for name, each in self.tensors.items()}
        self._flags, self._counts = self._read_flags(), self._read_counts()
        self._hooks = self._count_hooks()
        optimization = self._optimization()
        self._objects, self._schedule = identity_of(optimization), self._read_schedule(optimization)

    def edits(self, places: set[str], metrics: bool) -> Use:
        """What was edited is added to `places`. Without `metrics`, updating or resetting one is no edit."""
        use, optimization = Use.NOTHING, self._optimization()
        first, has_other_flags = self.snapshot.changed(), self._read_flags() != self._flags
        if first is not None or has_other_flags:
            use |= Use.EDITS_ATTRIBUTES
            places.update(self.snapshot.rebound(), [first] if first else [], ["flags"] if has_other_flags else [])
            code = (each for each in attributes.values(self.module).values() if callable(each))
            if self._count_hooks() > self._hooks or any(layer_hooks.kind_of_code(each) is None for each in code):
                use |= Use.ADDS_HOOKS
        if metrics and self._read_counts() != self._counts:
            use |= Use.EDITS_ATTRIBUTES
        if replaced := [name for name, each in named_tensors(self.module) if each is not self.tensors.get(name)]:
            use |= Use.EDITS_TENSORS
            places.update(replaced)
        are_kept = [*map(id, identity_of(optimization))] == [*map(id, self._objects)]
        if not are_kept or not same_deep(self._read_schedule(optimization), self._schedule):
            use |= Use.EDITS_OPTIMIZERS
            places.add(OPTIMIZERS)
        return use

    def reshaped(self) -> str | None:
        """The name of a weight or buffer that was added, removed or given another shape."""
        shapes = {name: each.shape for name, each in named_tensors(self.module)}
        return min((name for name in shapes | self._shapes if shapes.get(name) != self._shapes.get(name)), default=None)

    def _optimization(self) -> Optimization:
        return getattr(vars(self.module).get(TRAINER), "optimization", Optimization())

    @staticmethod
    def _read_schedule(optimization: Optimization) -> list[Any]:
        return [optimization.schedule_state(), repr(structure_of(optimization))]

    def _read_flags(self) -> list[Any]:
        """What the snapshot leaves out."""
        hooks = [[*table] for each in self._hook_tables() for table in each.values() if isinstance(table, dict)]
        return [hooks, [each.requires_grad for each in self.module.parameters()]]

    def _read_counts(self) -> list[int]:
        return [each.update_count for each in self.module.modules() if isinstance(each, Metric)]

    def _hook_tables(self) -> list[dict[Any, Any]]:
        return list(layer_hooks.hooks_of(self.module).values())

    def _count_hooks(self) -> int:
        return sum(len(table) for each in self._hook_tables() for table in each.values() if isinstance(table, dict))


class Watch(TorchFunctionMode):
    """It watches the calls of torch, since a clamp that does not bind yet changes no value. It waits for `begin`.

    Args:
        on_gradient: Is called before the first use of a weight's gradient.

    Attributes:
        places: What was edited, by name.
    """

    def __init__(self, on_gradient: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.use = Use.NOTHING
        self.places: set[str] = set()
        self.before: list[Before] = []
        self._on_gradient = on_gradient
        self._is_on = False
        self._owners: dict[int, tuple[nn.Module, str]] = {}
        self._exported: dict[tuple[nn.Module, str], Tensor] = {}

    def begin(self, modules: Sequence[nn.Module]) -> None:
        with self.paused():
            self.before = [Before(module) for module in modules]
            tensors = ((each.module, *item) for each in self.before for item in each.tensors.items())
            self._owners = {storage_of(tensor): (module, name) for module, name, tensor in tensors}
            self._owners.pop(0, None)
        self._is_on = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self._is_on = self._is_on, False
        try:
            yield
        finally:
            self._is_on = was_on

    def findings(self, metrics: bool = True) -> Use:
        self._is_on, use = False, self.use
        for each in self.before:
            use |= each.edits(self.places, metrics)
        for (module, name), before in self._exported.items():
            if checksums(module, [name]) != before:
                use |= Use.EDITS_TENSORS
                self.places.add(name)
        return use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_on or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        self._note(func, args, kwargs)
        result = func(*args, **kwargs)
        if Use.SEES_VALUES not in self.use and shows_values(func, args, result):
            self.use |= Use.SEES_VALUES
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "")
        if Use.COMPUTES not in self.use and name != "__get__" and any(map(self._is_owned, tensors_in((args, kwargs)))):
            self.use |= Use.COMPUTES
        if name in ("numpy", "__array__"):  # NumPy would edit it unseen
            if owner := self._owners.get(storage_of(args[0])):
                self._exported.setdefault(owner, checksums(owner[0], [owner[1]]))
        elif name in ("__get__", "__set__") and func in _GRADIENT:
            if self._on_gradient and self._is_owned(args[0]):
                on_gradient, self._on_gradient = self._on_gradient, None
                on_gradient()
        else:
            for tensor in filter(self._is_owned, edited_by(func, args, kwargs)):
                self.use |= Use.EDITS_TENSORS
                self.places.add(self._owners[storage_of(tensor)][1])

    def _is_owned(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._owners
