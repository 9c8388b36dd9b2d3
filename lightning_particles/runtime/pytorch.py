"""The private names of PyTorch and torchmetrics that the package uses. `tests/test_runtime.py` pins each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch import vmap as _vmap
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]

add_batch_dim = _functorch._add_batch_dim
remove_batch_dim = _functorch._remove_batch_dim
is_batched = _functorch.is_batchedtensor
without_function_modes = torch._C.DisableTorchFunction


@contextmanager
def vmap_level(size: int) -> Iterator[int]:
    """Open the level that `torch.vmap` would, which lets the caller wrap and unwrap tensors at any point."""
    _vmap.lazy_load_decompositions()
    with _vmap.vmap_increment_nesting(size, "different") as level:
        yield level


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning about an optimizer whose work another one does."""
    vars(optimizer)["_opt_called"] = True


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


# torchmetrics

FORWARD_CACHE = "_forward_cache"


def metric_defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def states_are_sums(metric: Metric) -> bool:
    return all(reduction is dim_zero_sum for reduction in metric._reductions.values())


def count_updates(metric: Metric, updates: int) -> None:
    """Record updates that were added to the metric's states from outside."""
    metric._update_count += updates
    metric._computed = None
