"""What the user's functions can reach, told from their code. It errs toward yes, which only costs time."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from lightning_particles.runtime.graph import ordered_names

FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_particles.", "torch.", "builtins")


def own_methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The methods and properties that no framework defines."""
    for base in kind.__mro__:
        if base.__module__.startswith(FRAMEWORKS):
            continue
        for name, member in vars(base).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if isinstance(function, FunctionType):
                yield name, inspect.unwrap(function)


def names_in(code: CodeType) -> set[str]:
    """The attributes and globals that it uses."""
    return set(ordered_names(code))


@lru_cache(maxsize=64)
def names_outside_loaders(kind: type) -> frozenset[str]:
    """The names that a class's own methods use, apart from those that build it or its loaders."""
    names: set[str] = set()
    for name, method in own_methods(kind):
        if not name.endswith(("dataloader", "setup", "prepare_data", "__init__")):
            names |= names_in(method.__code__)
    return frozenset(names)


def uses_argument(function: Callable[..., Any], position: int, harmless: Collection[str]) -> bool:
    """Whether a function does more with an argument than look up a harmless attribute. A method's `self` counts."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    if position >= code.co_argcount:
        position = code.co_argcount + code.co_kwonlyargcount  # The argument arrives in `*args`.
    name = code.co_varnames[position]
    for load, then in pairwise(dis.get_instructions(code)):
        loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        looks_up = then.opname in ("LOAD_ATTR", "LOAD_METHOD") and then.argval in harmless
        if load.opcode in (*dis.haslocal, *dis.hasfree) and name in loaded and not (looks_up and loaded[-1] == name):
            return True
    return False
