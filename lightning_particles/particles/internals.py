"""The private names of PyTorch that copying a module has to know. tests/particles/test_copying.py exercises each."""

from collections.abc import Callable
from typing import Any

import torch

# Set by Module.compile(), and left out by Module.__getstate__.
COMPILED_CALL = "_compiled_call_impl"
# A compiled function holds its own id under this name; dynamo does not unwrap one whose id differs.
WRAPPER_ID = "_torchdynamo_wrapper_id"


def is_compile_wrapper(kind: type) -> bool:
    """Whether this is the class that ``torch.compile(module)`` returns. By name: importing dynamo takes a second."""
    for base in kind.__mro__:  # noqa: SIM110  (this runs for each layer of each particle, and a generator is slower)
        if base.__name__ == "OptimizedModule" and is_compiler_state(base):
            return True
    return False


def is_compiler_state(kind: type) -> bool:
    """Whether this class belongs to the compiler, whose contexts and caches all copies share."""
    return str(kind.__module__).startswith(("torch._dynamo", "torch._inductor")) or (
        kind.__module__ == "torch" and kind.__name__.startswith("_TorchCompile")
    )


def is_parametrized_class(kind: type) -> bool:
    """Whether ``register_parametrization`` made this class, for one module."""
    return getattr(vars(kind).get("__getstate__"), "__module__", None) == "torch.nn.utils.parametrize"


def gradient_hooks(tensor: torch.Tensor) -> dict[str, list[Callable[..., Any]]]:
    """The hooks of a tensor, under the name of the method that registers them."""
    if not tensor._backward_hooks and not tensor._post_accumulate_grad_hooks:
        return {}
    hooks = {
        "register_hook": tensor._backward_hooks,
        "register_post_accumulate_grad_hook": tensor._post_accumulate_grad_hooks,
    }
    return {method: list(found.values()) for method, found in hooks.items() if found}
