"""Keeps a diverged particle's NaN from the kernels that check their input.

A CPU raises there, but CUDA asserts on the device, after which every call of the process fails. So such a kernel gets
a finite stand-in, and leaves a mark: a zero, or NaN if anything was replaced. Whoever ran the code adds the marks to
its results, and the particle then counts as dead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime import patches
from lightning_particles.runtime.trees import map_tensors

# For each kernel, the arguments that it checks, which come first.
CHECKED = {
    "binary_cross_entropy": ("input", "target"),
    **dict.fromkeys(("multinomial", "bernoulli", "poisson"), ("input",)),
}
_marks: list[Tensor] = []


def call_finite(function: Callable[..., Tensor], marks: list[Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Finite input gives the function's own bits."""
    names = CHECKED[function.__name__]
    if function.__name__ == "bernoulli" and (len(args) > 1 or "p" in kwargs):  # the tensor gives only the shape
        return function(*args, **kwargs)
    own: list[Tensor] = []

    def finite(tensor: Tensor) -> Tensor:
        own.append((tensor.detach() * 0).sum())
        return tensor.nan_to_num(0.5, 0.5, 0.5)

    args = (*map(finite, args[: len(names)]), *args[len(names) :])
    result = function(*args, **{key: finite(each) if key in names else each for key, each in kwargs.items()})
    marks += own
    return marked(result, own)


def marked(tree: Any, marks: list[Tensor]) -> Any:
    """The same, or with NaN for all real numbers if any mark is."""
    for mark in marks:
        tree = map_tensors(lambda each, mark=mark: each + mark.to(each) if each.is_floating_point() else each, tree)  # type: ignore[misc]
    return tree


def take_marks() -> list[Tensor]:
    """Those that calls inside `finite_input` have left."""
    taken = _marks.copy()
    _marks.clear()
    return taken


def _stand_in(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return call_finite(function, _marks, *args, **kwargs)

    return stand_in


_STAND_INS = [(owner, name, _stand_in(getattr(owner, name))) for owner, name in patches.CHECKING_KERNELS]


@contextmanager
def finite_input() -> Iterator[None]:
    """For one particle's code. Under vmap, a lowering does the same."""
    with patches.checking_kernels_replaced(_STAND_INS):
        yield
