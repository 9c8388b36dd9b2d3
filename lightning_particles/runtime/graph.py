"""The graph of Python objects: what an object holds, and a walk over all that it leads to.

`children` joins the four ways in which an object holds another: `items`, `captured`, `attributes` and `slots`. Code
for which seeing more would change a result, or which runs in each step, calls only those of the four that it needs.
"""

import inspect
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np

SCALARS = (bool, int, float, str, type(None))
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_UNASSIGNED = object()
# A holder, a key and the child. The holder is the container, `__dict__` or closure cell that stores the child under
# that key. It is None if there is no such object, and then the key only describes the place.
Edge = tuple[Any, Any, Any]


def children(value: Any, max_items: int | None = None) -> list[Edge]:
    """All that an object holds directly, but only the first `max_items` items of a container.

    A weak proxy stands for its referent. The keys of a dict, the globals of a function and the class of an object are
    not children.
    """
    if type(value) in weakref.ProxyTypes:
        value = referent(value)
    table = attributes(value)
    return [
        *((value, key, item) for key, item in islice(items(value), max_items)),
        *captured(value),
        *((table, name, child) for name, child in table.items()),
        *((None, name, child) for name, child in slots(value)),
    ]


def walk(
    roots: Iterable[Any], expand: Callable[[Any], Iterable[Edge]] = children, max_depth: int | None = None
) -> Iterator[Edge]:
    """Yield an edge to each root, and then each edge that the roots lead to, breadth first. Scalars are left out.

    Args:
        roots: Where to start.
        expand: Gives an object's children, or nothing to stop there. It is called once for each object.
        max_depth: The most steps to take from a root.
    """
    seen: dict[int, Any] = {}  # This keeps the objects alive, so that no id is reused.
    queue: deque[tuple[Edge, int]] = deque(((None, index, root), 0) for index, root in enumerate(roots))
    while queue:
        edge, depth = queue.popleft()
        value = edge[2]
        if type(value) in SCALARS:
            continue
        yield edge
        if depth != max_depth and id(value) not in seen:
            seen[id(value)] = value
            queue.extend((child, depth + 1) for child in expand(value))


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a dict by key, or those of a list, tuple, deque or set by position."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, _COLLECTIONS):
        return enumerate(value)
    return ()


def captured(value: Any) -> list[Edge]:
    """What a function, method, partial, property or generator keeps for the time when it runs."""
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return closure(value) + [(None, "a default argument", each) for each in defaults]
    if isinstance(value, partial):
        return [(None, "functools.partial", each) for each in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, GeneratorType):
        return [(None, name, each) for name, each in inspect.getgeneratorlocals(value).items()]
    if isinstance(value, MethodType):
        return [(None, "__self__", value.__self__), (None, "__func__", value.__func__)]
    if isinstance(value, BuiltinMethodType):
        return [(None, "__self__", value.__self__)]
    if isinstance(value, staticmethod | classmethod):
        return [(None, "__func__", value.__func__)]
    if isinstance(value, property):
        return [(None, "fget", value.fget)]
    return []


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own `__dict__`, or an empty dict if it has none."""
    # Asking the class first keeps a `__getattr__` from answering.
    table = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return table if isinstance(table, dict) else {}


def slots(value: Any) -> list[tuple[str, Any]]:
    """The `__slots__` that are set, by name."""
    found = []
    for name, slot in declared_slots(type(value)):
        with suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def declared_slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    """The `__slots__` of a class and of its bases, by name."""
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [(name, each) for table in tables for name, each in table.items() if isinstance(each, MemberDescriptorType)]


def closure(function: FunctionType) -> list[Edge]:
    """The variables that a function takes from the functions around it, if they are assigned yet."""
    found: list[Edge] = []
    for cell in function.__closure__ or ():
        if (value := cell_contents(cell, _UNASSIGNED)) is not _UNASSIGNED:
            found.append((cell, "cell_contents", value))
    return found


def cell_contents(cell: CellType, default: Any = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return default


def named_globals(function: FunctionType) -> dict[str, Any]:
    """The globals whose names occur in a function, if only as attributes, in the order of its code."""
    known = function.__globals__
    return {name: known[name] for name in ordered_names(function.__code__) if name in known}


def ordered_names(code: CodeType) -> list[str]:
    """The attributes and globals that some code uses, followed by those of the functions within it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += ordered_names(constant)
    return names


def referent(reference: Any) -> Any:
    """What a weak reference or proxy points to, or None if that is gone."""
    if issubclass(type(reference), weakref.ReferenceType):
        return reference()
    try:
        return reference.__repr__.__self__  # A proxy forwards the look-up, and so gives its referent away.
    except (ReferenceError, AttributeError):
        return None


def generator_state(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to read and write the state of a random generator."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return None
