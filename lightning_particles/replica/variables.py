"""The variables that all copies of a callback or a model share with the rest of the program."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import is_
from types import CellType, FunctionType, ModuleType
from typing import Any

from lightning_particles.replica import attributes
from lightning_particles.replica.packing import ABSENT
from lightning_particles.runtime import graph
from lightning_particles.runtime.code import FRAMEWORKS, own_methods

# Something whose variables can be bound anew: a dict of them, a class or a cell.
Scope = dict[str, Any] | type | CellType
# A scope, a name in it, and its value then and now.
Rebinding = tuple[Scope, str, Any, Any]
# A dict with more items is data, and no config.
_MOST_SETTINGS = 256


class Variables:
    """Those that the methods of a class can change, and the functions that an instance `holds`.

    Attributes:
        own: The cells of the functions that it holds. Each copy of the instance has its own.
        scopes: The cells, globals and classes that all its copies share.
        helpers: Its functions, and those of the same files that they call.
    """

    def __init__(self, kind: type, holds: Sequence[FunctionType] = (), instance: Any = None) -> None:
        self.own: list[Scope] = [cell for each in holds for cell in each.__closure__ or ()]
        self._places: list[tuple[Scope, str]] = []
        namespaces: list[Any] = list(kind.__mro__)
        functions = [*holds, *(each for _, each in own_methods(kind))]
        for function in functions:  # it grows by the helpers that they call
            if function.__module__ is None or function.__module__.startswith(FRAMEWORKS):
                continue
            cells = [] if function in holds else graph.closure(function)
            named = [(function.__globals__, *item) for item in graph.named_globals(function).items()]
            for scope, key, value in (*cells, *named):
                if isinstance(value, FunctionType):
                    if value.__globals__ is function.__globals__ and value not in functions:
                        functions.append(value)
                elif isinstance(value, type | ModuleType):
                    namespaces += [value] if _is_the_users(value) else []
                elif value is not instance:
                    self._places.append((scope, key))
        self.helpers = functions
        classes = [each for each in namespaces if isinstance(each, type) and not each.__module__.startswith(FRAMEWORKS)]
        self._places += [(each, key) for each in classes if each in kind.__mro__ for key in vars(each) if key[0] != "_"]
        modules = [vars(each) for each in namespaces if isinstance(each, ModuleType)]
        scopes = [*(scope for scope, _ in self._places), *classes, *modules]
        self.scopes: list[Scope] = list({id(scope): scope for scope in scopes}.values())

    def edges(self) -> list[graph.Edge]:
        return [(scope, key, variables_in(scope).get(key)) for scope, key in self._places]


def _is_the_users(namespace: type | ModuleType) -> bool:
    """Whether it comes neither with Python nor from an installed package."""
    name = namespace.__name__ if isinstance(namespace, ModuleType) else namespace.__module__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = name.partition(".")[0] in sys.stdlib_module_names or name.startswith(FRAMEWORKS)
    return not is_library and "site-packages" not in file and "dist-packages" not in file


@lru_cache(maxsize=16)
def scopes_of_model(kind: type) -> list[Scope]:
    """With the dicts and helper objects in its variables, which may be configs."""

    def table(value: Any) -> dict[str, Any] | None:
        own = value if isinstance(value, dict) else vars(value) if attributes.is_record(value) else None
        return own if own is not None and len(own) <= _MOST_SETTINGS else None

    variables = Variables(kind)
    roots = (value for _, _, value in variables.edges())
    found = graph.walk(roots, lambda value: [(None, *item) for item in (table(value) or {}).items()], max_depth=2)
    tables = {id(own): own for _, _, value in found if (own := table(value)) is not None}
    return [*variables.scopes, *tables.values()]


class Bindings:
    """What the variables of some scopes are bound to now."""

    def __init__(self, scopes: Iterable[Scope]) -> None:
        self._before = [(scope, dict(variables_in(scope))) for scope in scopes]

    def changes(self) -> list[Rebinding]:
        found: list[Rebinding] = []
        for scope, before in self._before:
            now = variables_in(scope)
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                pairs = ((key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in {**before, **now})
                found += [(scope, key, old, new) for key, old, new in pairs if old is not new]
        return found


def variables_in(scope: Scope) -> Mapping[str, Any]:
    if isinstance(scope, CellType):
        contents = graph.cell_contents(scope, ABSENT)
        return {} if contents is ABSENT else {"cell_contents": contents}
    return vars(scope) if isinstance(scope, type) else scope


def put(holder: Any, key: Any, value: Any) -> None:
    """Set the end of an edge, or a variable of a scope. ABSENT deletes it."""
    if isinstance(holder, dict | list):
        holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)
    else:
        delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
