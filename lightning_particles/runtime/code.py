"""What the user's functions can reach, told from their code. It errs toward yes, which only costs time."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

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


def has_inequality(code: CodeType) -> bool:
    if any(each.opname == "COMPARE_OP" and each.argval[0] in "<>" for each in dis.get_instructions(code)):
        return True
    return any(has_inequality(each) for each in code.co_consts if isinstance(each, CodeType))


@lru_cache(maxsize=64)
def names_outside_loaders(kind: type) -> frozenset[str]:
    """The names that a class's own methods use, apart from those that build it or its loaders."""
    names: set[str] = set()
    for name, method in own_methods(kind):
        if not name.endswith(("dataloader", "setup", "prepare_data", "__init__")):
            names.update(ordered_names(method.__code__))
    return frozenset(names)
