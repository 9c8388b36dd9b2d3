"""The private names of PyTorch behind tracing and compiling a step. `tests/trace/test_compiled.py` pins each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx


def missing_compiler(device: torch.device) -> str | None:
    """What Inductor needs for this device and does not find."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "a C++ compiler (install g++ or clang++, or name one in the environment variable CXX)"
    return "Triton (pip install triton)" if device.type == "cuda" and not has_triton() else None


def settings() -> str:
    """The process-wide settings that decide which kernels a call runs."""
    choices = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled(), torch._C._get_deterministic_algorithms()
    return f"{torch.get_default_dtype()} {choices}"


def is_operator(function: Any) -> bool:
    """Whether a built-in function only runs kernels."""
    tables = "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"
    return function.__module__ in tables or function.__qualname__.startswith("_VariableFunctionsClass.")


def traced(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    """The operators that the function would run. The inputs stay as they are."""
    return make_fx(function, tracing_mode="fake")(*inputs)


def keep_address(tensor: Tensor) -> Tensor:
    """Let a CUDA graph work on the tensor itself, where it would otherwise take a copy in each call."""
    if tensor.is_cuda:
        torch._dynamo.mark_static_address(tensor)
    return tensor


def storage_id(tensor: Tensor) -> tuple[int, Any]:
    """A number for the tensor's memory, and a weak handle that keeps other memory from getting the same."""
    handle = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    return handle.cdata, handle


def draws(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention's kernels are marked as random also where they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = {each.name: each.default_value for each in operator._schema.arguments}
    return (given | dict(zip(given, args, strict=False)) | kwargs).get("dropout_p") != 0


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


TENSOR_BASE = torch._C.TensorBase
# The modules of torch whose Python functions depend on their arguments alone.
PURE_MODULES = (
    *("torch.nn.", "torch.distributions.", "torch.amp.", "torchmetrics.", "torch.functional", "torch.overrides"),
    *("torch._tensor", "torch._VF", "torch._jit_internal", "torch._dynamo.eval_frame", "torch.utils._contextlib"),
    *("torch.autograd.grad_mode", "torch.autograd.function", "typing", "abc"),
    *("torch.optim.lr_scheduler", "torch._library.", "torch._compile"),
)
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
