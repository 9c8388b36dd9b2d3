"""What a callback or loader holds, what its code shares with the rest of the program, and undoing edits of that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_particles.replica.shared_objects import Edits, SharedObjects
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.replica.variables import Bindings, Scope, put
from lightning_particles.runtime import graph
from lightning_particles.runtime.code import own_methods
from lightning_particles.runtime.namespaces import LOGGERS, TRAINERS

_ENDS = (nn.Module, Tensor, type, ModuleType, TrainerProxy, *TRAINERS, *LOGGERS)
_DEPTH = 8


def reach(roots: Iterable[Any], width: int, with_code: bool = True) -> Iterator[graph.Edge]:
    """All that the roots lead to, short of the inside of a module, by `width` items of each container.

    `with_code` includes the variables around their methods, and the layers that those name as globals.
    """

    def children(value: Any) -> list[graph.Edge]:
        if isinstance(value, _ENDS):
            return []
        if isinstance(value, MethodType) and getattr(value, "__name__", "") in ("log", "log_dict"):
            return []  # Lightning gives these methods of the module to every callback.
        found = graph.children(value, width)
        if with_code:
            found += [(None, name, each) for name, each in own_methods(type(value)) if name != "__init__"]
        if with_code and isinstance(value, FunctionType):
            named = graph.named_globals(value).items()
            found += [(value.__globals__, *item) for item in named if isinstance(item[1], nn.Module | nn.Parameter)]
        return found

    return graph.walk(roots, children, _DEPTH)


def repoint(edges: Iterable[graph.Edge], twin_of: Callable[[Any], Any]) -> tuple[list[Callable[[], None]], list[Any]]:
    """Replace each object that has a twin. Return the undo, and the keys at which a layer could not be replaced."""
    undo: list[Callable[[], None]] = []
    stuck = []
    for holder, key, value in list(edges):
        part = value.__self__ if isinstance(value, MethodType) else value
        if (twin := twin_of(part)) is None or twin is part:
            continue
        if isinstance(holder, dict | list | CellType):
            put(holder, key, twin if part is value else MethodType(value.__func__, twin))
            undo.append(partial(put, holder, key, value))
        elif isinstance(part, nn.Module | nn.Parameter) and key != "__self__":
            stuck.append(key)
    return undo, stuck


@dataclass
class Changes:
    deep: Edits = field(default_factory=dict)
    bound: list[tuple[Scope, str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.deep or self.bound)

    def new_values(self) -> list[Any]:
        return [*self.deep.values(), *(value for _, _, value in self.bound)]


class Recorded:
    """Some objects with all that they hold, and some scopes, as they are now. The model's tensors are left out.

    Attributes:
        stuck: The place of an edit that could not be undone, because the object is too large to keep a copy of.
    """

    def __init__(self, roots: Mapping[Any, Any], scopes: Iterable[Scope], model: nn.Module) -> None:
        self._objects = SharedObjects(roots, model)
        self._bindings = Bindings(scopes)
        self.stuck: Any = None

    def undo(self) -> Changes:
        """Put everything back, and return what it had become."""
        changes = Changes()
        changes.deep, self.stuck = self._objects.undo()
        for scope, key, old, new in self._bindings.changes():
            changes.bound.append((scope, key, new))
            put(scope, key, old)
        return changes

    def apply(self, changes: Changes) -> None:
        self._objects.apply(changes.deep)
        for scope, key, value in changes.bound:
            put(scope, key, value)
