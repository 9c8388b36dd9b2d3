"""Batched kernels for the calls where vmap's own rules are slow or wrong. Each file here holds one family.

A lowering takes the axis and the call's arguments, and returns NotImplemented to leave the call to vmap. One that
takes any keyword has the axis positional-only, since torch accepts `axis=` for `dim=`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

Kernel = Callable[..., Any]
# Makes a call of the operator, given a function that returns a random tensor of any shape.
Sample = Callable[[Any, Any], Any]
LOWERINGS: dict[Any, Kernel] = {}
SAMPLES: dict[Any, Sample] = {}


def lowers(*operators: Any, sample: Sample) -> Callable[[Kernel], Kernel]:
    """Register a kernel. The contract test compares `sample(operator, random)` through it with a loop."""

    def register(kernel: Kernel) -> Kernel:
        LOWERINGS.update(dict.fromkeys(operators, kernel))
        SAMPLES.update(dict.fromkeys(operators, sample))
        return kernel

    return register


for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
