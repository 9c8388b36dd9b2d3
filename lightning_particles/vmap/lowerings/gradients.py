"""Derivatives that the step takes itself. Rows do not meet, so the derivative of their sum holds each one's own."""

from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import batch_dim, is_batched, outside_vmap, physical
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.reasons import Refused


def _sample(op: Any, random: Any) -> Tensor:
    x = random(3).detach().clone().requires_grad_()
    return op((x * random(3)).sin().sum(), x, create_graph=True)[0]


@lowers(torch.autograd.grad, sample=_sample)
def _grad(axis: Axis, /, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if options.get("is_grads_batched") or not all(isinstance(each, Tensor) and is_batched(each) for each in inputs):
        raise Refused(
            "differentiates with respect to a tensor that all particles share",
            "make that tensor in the step, as in x = x.clone().requires_grad_()",
        )
    if isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs]
    given = grad_outputs or [None] * len(outputs)
    if any(seed is None and output.numel() != 1 for seed, output in zip(given, outputs, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    ends = [axis.unwrap(each) for each in tensors_in(outputs)]
    seeds = [torch.ones_like(end) if seed is None else axis.unwrap(seed) for end, seed in zip(ends, given, strict=True)]
    with outside_vmap():
        found = torch.autograd.grad(ends, [physical(each) for each in inputs], seeds, **options)
    return tuple(
        gradient if gradient is None else axis.wrap(gradient, batch_dim(each))
        for gradient, each in zip(found, inputs, strict=True)
    )
