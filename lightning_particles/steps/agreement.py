"""Whether two ways of taking a step agree, up to rounding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.trees import members

# Ties in ReLU and max-pooling fall differently after rounding, which moves gradients far more than it moves values.
_GRADIENT_SLACK = 30


def tolerance(precision: str, device: torch.device) -> float:
    """The relative error that rounding explains."""
    if "16" in precision:
        return 2e-2
    return 2e-4 if device.type == "cpu" else 5e-4  # a GPU sums in an order that depends on the shapes


def differ(a: Tensor, b: Tensor) -> bool:
    """Whether two runs of the same kernels gave other values. A GPU may add up in another order each time."""
    if not a.is_floating_point():
        return not torch.equal(a, b)
    return not _norm(a - b) <= 8 * torch.finfo(torch.float32).eps * _norm(a) or bool((a.isnan() != b.isnan()).any())


def numbers_in(name: str, tree: Any) -> dict[str, Tensor]:
    """The tensors and numbers of a tree, by path."""
    if isinstance(tree, Tensor | int | float):
        return {name: torch.as_tensor(tree).detach()}
    parts = (members(tree) or {}).items()
    return {path: each for key, part in parts for path, each in numbers_in(f"{name}[{key!r}]", part).items()}


def first_difference(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], relative: float) -> str | None:
    """The name of a value on which they disagree. Its first words say how much rounding can move it."""
    if lacking := expected.keys() ^ found.keys():
        return min(lacking)
    gradients = [_norm(value) for name, value in expected.items() if name.startswith("the gradient")]
    for name, value in expected.items():
        a, b = value.cpu(), found[name].cpu()
        allowed = relative * _norm(a) + 1e-6
        if name.startswith("the gradient"):
            # Some gradients are zero but for rounding, such as a bias's before BatchNorm.
            allowed = min(0.25, _GRADIENT_SLACK * relative) * _norm(a) + relative * max(gradients)
        elif name.startswith("the logged") and b.dim():
            allowed += 0.02 * _norm(a)  # one prediction may flip
        if b.dim() and a.numel() != b.numel():
            return name
        b = b.reshape(a.shape) if b.dim() else b
        if (a.isfinite() != b.isfinite()).any() or not _norm(_finite(a) - _finite(b)) <= allowed:
            return name
    return None


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)).nan_to_num(0.0, 0.0, 0.0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_finite(tensor.cpu())))
