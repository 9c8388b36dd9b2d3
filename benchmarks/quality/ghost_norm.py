"""BatchNorm over parts of a batch, as under DDP, where each rank normalises its own samples."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import batch_norm


class GhostNorm(nn.Module):
    """In training, each of `groups` parts of the batch has its own statistics. The running ones follow their mean."""

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d, groups: int) -> None:
        super().__init__()
        self.norm, self.groups = norm, groups

    def forward(self, x: Tensor) -> Tensor:
        norm, groups = self.norm, self.groups
        if not self.training:
            return norm(x)
        mean, variance, weight, bias = (
            each.repeat(groups) for each in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        )
        side_by_side = x.reshape(len(x) // groups, groups * norm.num_features, -1)
        outputs = batch_norm(side_by_side, mean, variance, weight, bias, True, norm.momentum, norm.eps)
        norm.running_mean.copy_(mean.view(groups, -1).mean(0))
        norm.running_var.copy_(variance.view(groups, -1).mean(0))
        return outputs.view(x.shape)


def normalise_in_groups(net: nn.Module, groups: int) -> None:
    for name, layer in list(net.named_modules()):
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            net.set_submodule(name, GhostNorm(layer, groups))
