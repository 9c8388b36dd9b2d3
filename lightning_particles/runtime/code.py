"""Tells the user's code from that of the frameworks."""

import inspect
from collections.abc import Iterator
from types import FunctionType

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
