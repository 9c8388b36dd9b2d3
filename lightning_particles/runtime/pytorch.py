"""The private names of PyTorch and torchmetrics that the package uses. `tests/runtime/test_runtime.py` pins each."""

import ctypes
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch import vmap as _vmap
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]

add_batch_dim = _functorch._add_batch_dim
remove_batch_dim = _functorch._remove_batch_dim
is_batched = _functorch.is_batchedtensor
without_function_modes = torch._C.DisableTorchFunction
# Two Python objects trade the tensors that they stand for. Each keeps its identity, class and attributes.
swap_tensors = torch._C._swap_tensor_impl
batch_dim = _functorch.maybe_get_bdim
weight_norm = torch._weight_norm
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
is_all_true = torch._is_all_true
safe_softmax = torch._safe_softmax  # gives zeros where everything is masked
transform_level = _functorch.maybe_current_level


def onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    """`input @ weight.T` in float32, without autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, None, "none", [], "")


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def relabel_seed(seed: int) -> None:
    """Change what the CPU's generator gives as its `initial_seed`, and saves in its state. Its stream goes on."""
    state = torch.default_generator.get_state()
    ctypes.c_uint64.from_address(state.data_ptr()).value = seed
    torch.default_generator.set_state(state)


def state_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def physical(tensor: Tensor) -> Tensor:
    """The very tensor on which the kernels and autograd work. It has its particle axis at `batch_dim(tensor)`."""
    return _functorch.get_unwrapped(tensor) if is_batched(tensor) else tensor


class outside_vmap:
    """Leave the innermost level for a block that works on physical tensors only."""

    def __enter__(self) -> None:
        self._level = _functorch.pop_dynamic_layer_stack()

    def __exit__(self, *error: object) -> None:
        _functorch.push_dynamic_layer_stack(self._level)


@contextmanager
def vmap_level(size: int) -> Iterator[int]:
    """Open the level that `torch.vmap` would, which lets the caller wrap and unwrap tensors at any point."""
    _vmap.lazy_load_decompositions()
    with _vmap.vmap_increment_nesting(size, "different") as level:
        yield level


def profiler_holds_tensors() -> bool:
    """A profiler that records shapes refers to every argument that it sees, which can then no longer be swapped."""
    if not torch.autograd._profiler_enabled():
        return False
    seen = torch.empty(1)
    seen.detach()
    try:
        swap_tensors(seen, torch.empty(1))
    except RuntimeError:
        return True
    return False


def is_traced() -> bool:
    """Whether a dispatch mode sees the kernels that run."""
    return torch._C._len_torch_dispatch_stack() > 0


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    return module._backward_pre_hooks, module._backward_hooks


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_aliases(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and the storage's Python object


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def step_hooks(optimizer: Optimizer) -> tuple[dict[Any, Any], ...]:
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any((*step_code(optimizer), _global_optimizer_pre_hooks, _global_optimizer_post_hooks))


def step_code(optimizer: Optimizer) -> list[Any]:
    """The hooks on its step, and what has been put in place of its methods."""
    own = vars(optimizer)
    replaced = [own[name] for name in ("step", "zero_grad") if name in own]
    # A scheduler wraps `step`, only to note that it ran.
    replaced = [each for each in replaced if getattr(each, "__wrapped__", None) is not type(optimizer).step]
    return [*(hook for table in step_hooks(optimizer) for hook in table.values()), *replaced]


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning about an optimizer whose work another one does."""
    vars(optimizer)["_opt_called"] = True


def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    """`optimizer.step`. A fused Adam goes straight to its kernels, which saves over 5% of a small model's step."""
    if options or not _is_plain_fused_adam(optimizer):
        return optimizer.step(**options) if closure is None else optimizer.step(closure=closure, **options)
    with torch.enable_grad():
        loss = closure() if closure else None
    with torch.no_grad():
        if not _step_fused_adam(optimizer):
            optimizer.step()
    return loss


def _is_plain_fused_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW) and optimizer.param_groups[0]["fused"] and not has_step_hooks(optimizer)


def _step_fused_adam(optimizer: Optimizer) -> bool:
    """Run the kernels. Returns False, with nothing done, if the step needs more than that."""
    calls = []
    for group in optimizer.param_groups:
        weights = [each for each in group["params"] if each.grad is not None]
        if not weights:
            continue
        if not group["fused"] or group["amsgrad"] or type(group["lr"]) is not float:
            return False
        states: list[Any] = [optimizer.state.get(each) for each in weights]
        kinds = {(each.dtype, each.device, each.grad.layout) for each in weights}
        if len(kinds) > 1 or not all(states):
            return False
        calls.append((group, weights, states))
    for group, weights, states in calls:
        means, squares, steps = ([each[key] for each in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = map(float, group["betas"])
        torch._foreach_add_(steps, 1)
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(weights, [each.grad for each in weights], means, squares, [], steps, **options)
    mark_stepped(optimizer)
    return True


def unscale(gradients: Sequence[Tensor], scale: float) -> bool:
    """Divide them in place with the kernel of `GradScaler`, and return whether all are finite."""
    dense = [each._values() if each.is_sparse else each for each in gradients]
    if any(each.dtype == torch.float16 for each in dense):
        raise ValueError("precision='16-mixed' cannot unscale float16 gradients; keep trained weights in float32.")
    found = torch.zeros((), dtype=torch.float32, device=dense[0].device)
    inverse = torch.full_like(found, 1 / scale if scale > 2.0**-127 else torch.inf)
    for dtype in {each.dtype for each in dense}:
        torch._amp_foreach_non_finite_check_and_unscale_(
            [each for each in dense if each.dtype == dtype], found, inverse
        )
    return not found and scale > 2.0**-127


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


# torchmetrics

FORWARD_CACHE = "_forward_cache"
NAN_FILTER = "_cast_and_nan_check_input"


def own_keywords(metric: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that a collection passes on to this member."""
    return metric._filter_kwargs(**keywords)


def add_each(tensors: list[Tensor], stack: Tensor) -> Sequence[Tensor]:
    """Add a row of the stack to each tensor, out of place. On a GPU this is one kernel."""
    return torch._foreach_add(tensors, stack.unbind())


def metric_defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def states_are_sums(metric: Metric) -> bool:
    return all(reduction is dim_zero_sum for reduction in metric._reductions.values())


def metric_reductions(metric: Metric) -> dict[str, str]:
    """How each state is put together over ranks."""
    kinds: dict[Any, str] = {dim_zero_sum: "sum", dim_zero_max: "max", dim_zero_min: "min", dim_zero_cat: "cat"}
    kinds[None] = "none"
    return {name: kinds.get(reduction, "other") for name, reduction in metric._reductions.items()}


def metric_settings(metric: Metric) -> dict[str, Any]:
    """The numbers and strings that it holds beside its states."""
    plain = {name: each for name, each in vars(metric).items() if isinstance(each, int | float | str)}
    return {name: each for name, each in plain.items() if name not in ("_update_count", "training")}


def has_computed(metric: Metric) -> bool:
    """Whether `compute` was called after the last update."""
    return metric._computed is not None


def count_updates(metric: Metric, updates: int) -> None:
    """Record updates that were added to the metric's states from outside."""
    metric._update_count += updates
    metric._computed = None


@torch.inference_mode(False)
@torch.no_grad()
def copy_lazily(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. Where they can, the two share their memory until either is written."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    if is_alike and _can_be_shared(target) and _can_be_shared(source) and not _has_views(target):
        target.data = source._lazy_clone()
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(source)


def _can_be_shared(tensor: Tensor) -> bool:
    """A device may have recorded an address, and NumPy or another process may hold one."""
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return (
        tensor.is_contiguous() and storage.nbytes() == tensor.nbytes and storage.resizable() and not storage.is_shared()
    )


def _has_views(tensor: Tensor) -> bool:
    """They would go on showing its old memory. The tensor and the storage's Python object count as users too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def without_warning(message: str, function: Callable[[], Any]) -> Any:
    """Also where the warning is from C++ code that would print it. Inside `Tensor.apply_` those become Python's."""
    results: list[Any] = []

    def call(value: float) -> float:
        results.append(function())
        return value

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message)
        torch.zeros(1, device="cpu").apply_(call)
    return results[0]
