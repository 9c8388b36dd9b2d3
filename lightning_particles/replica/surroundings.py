"""What a callback or loader holds, what its code shares with the rest of the program, and undoing edits of that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.shared_objects import Edits, SharedObjects
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime import graph
from lightning_particles.runtime.code import FRAMEWORKS, own_methods
from lightning_particles.runtime.namespaces import LOGGERS, TRAINERS

# Something whose variables can be bound anew: a dict of them, a class or a cell.
Scope = dict[str, Any] | type | CellType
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


def put(holder: Any, key: Any, value: Any) -> None:
    """Set the end of an edge, or a variable of a scope. ABSENT deletes it."""
    if isinstance(holder, dict | list):
        holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)
    else:
        delattr(holder, key) if value is ABSENT else setattr(holder, key, value)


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


class Variables:
    """The variables that a callback's code can change, apart from its attributes.

    Attributes:
        own: The cells of functions among its attributes. Each copy of the callback has its own.
        scopes: The cells, globals and classes that all its copies share.
        helpers: Its functions, and those of the same files that they call.
    """

    def __init__(self, callback: Any) -> None:
        kinds = [each for each in type(callback).__mro__ if not each.__module__.startswith(FRAMEWORKS)]
        held = [each for each in vars(callback).values() if isinstance(each, FunctionType)]
        self.own: list[Scope] = [cell for each in held for cell in each.__closure__ or ()]
        self._places: list[tuple[Scope, str]] = [(kind, key) for kind in kinds for key in vars(kind) if key[0] != "_"]
        functions = [*held, *(each for _, each in own_methods(type(callback)))]
        for function in functions:  # it grows by the helpers that they call
            if function.__module__ is None or function.__module__.startswith(FRAMEWORKS):
                continue
            cells = [] if function in held else graph.closure(function)
            named = [(function.__globals__, *item) for item in graph.named_globals(function).items()]
            for scope, key, value in (*cells, *named):
                is_helper = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
                if is_helper and value not in functions:
                    functions.append(value)
                elif value is not callback and not isinstance(value, FunctionType | type | ModuleType):
                    self._places.append((scope, key))
        self.helpers = functions
        self.scopes = list({id(scope): scope for scope, _ in self._places}.values())

    def edges(self) -> list[graph.Edge]:
        return [(scope, key, _variables(scope).get(key)) for scope, key in self._places]


@dataclass
class Changes:
    deep: Edits = field(default_factory=dict)
    bound: list[tuple[Scope, str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.deep or self.bound)

    def new_values(self) -> list[Any]:
        return [*self.deep.values(), *(value for _, _, value in self.bound)]


class Recorded:
    """Some objects with all that they hold, and some scopes, as they are now.

    Attributes:
        stuck: The place of an edit that could not be undone, because the object is too large to keep a copy of.
    """

    def __init__(self, roots: Mapping[Any, Any], scopes: Iterable[Scope]) -> None:
        self._objects = SharedObjects(roots)
        self._scopes = [(scope, dict(_variables(scope))) for scope in scopes]
        self.stuck: Any = None

    def undo(self) -> Changes:
        """Put everything back, and return what it had become."""
        changes = Changes()
        changes.deep, self.stuck = self._objects.undo()
        for scope, before in self._scopes:
            now = _variables(scope)
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                keys = [key for key in {**before, **now} if now.get(key, ABSENT) is not before.get(key, ABSENT)]
                changes.bound += [(scope, key, now.get(key, ABSENT)) for key in keys]
                for key in keys:
                    put(scope, key, before.get(key, ABSENT))
        return changes

    def apply(self, changes: Changes) -> None:
        self._objects.apply(changes.deep)
        for scope, key, value in changes.bound:
            put(scope, key, value)


def _variables(scope: Scope) -> Mapping[str, Any]:
    if isinstance(scope, CellType):
        contents = graph.cell_contents(scope, ABSENT)
        return {} if contents is ABSENT else {"cell_contents": contents}
    return vars(scope) if isinstance(scope, type) else scope
