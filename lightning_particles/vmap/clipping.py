"""Gradient clipping that does not couple the rows."""

import torch
from torch import Tensor


@torch.no_grad()
def clip_each(gradients: list[Tensor], limit: float, algorithm: str | None) -> None:
    """Clip stacked gradients particle by particle, as `clip_grad_norm_` and `clip_grad_value_` clip one model's."""
    if algorithm == "value":
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
    elif gradients:
        norms = torch.stack([torch.linalg.vector_norm(each.reshape(len(each), -1), dim=1) for each in gradients])
        factors = (limit / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp_(max=1.0)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.dim() - 1)))
