"""The networks that are timed."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from benchmarks.quality.language import AdaptedEncoder

CLASSES = 10


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def regularised_mlp(*widths: int) -> nn.Sequential:
    blocks = ((nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU(), nn.Dropout(0.1)) for a, b in pairwise(widths[:-1]))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(*widths[-2:]))


def conv_net() -> nn.Sequential:
    features = nn.Conv2d(1, 10, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(10, 20, 3), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(20 * 10 * 10, CLASSES))


def conv1d_net() -> nn.Sequential:
    """Each convolution halves the 40 points."""
    convolutions = nn.Conv1d(1, 16, 5, 2, 2), nn.Conv1d(16, 16, 3, 2, 1), nn.Conv1d(16, 16, 3, 2, 1)
    features = (layer for each in convolutions for layer in (each, nn.ReLU()))
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 5, CLASSES))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.GRU | nn.LSTM]) -> None:
        super().__init__()
        self.layer, self.head = kind(8, 32, batch_first=True), nn.Linear(32, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x)[0][:, -1])


class _Unrolled(nn.Module):
    def __init__(self, net: Recurrent) -> None:
        super().__init__()
        self.layer, self.head, self.is_lstm = nn.Module(), net.head, isinstance(net.layer, nn.LSTM)
        for name, parameter in net.layer.named_parameters():
            self.layer.register_parameter(name, parameter)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        hidden = cell = x.new_zeros(len(x), self.head.in_features)
        for given in F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0).unbind(1):
            fed_back = F.linear(hidden, layer.weight_hh_l0, layer.bias_hh_l0)
            if self.is_lstm:
                admit, keep, new, show = (given + fed_back).chunk(4, 1)
                cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
                hidden = show.sigmoid() * cell.tanh()
            else:
                (reset, keep, new), (reset_h, keep_h, new_h) = given.chunk(3, 1), fed_back.chunk(3, 1)
                new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
                hidden = new + (keep + keep_h).sigmoid() * (hidden - new)
        return self.head(hidden)


class Encoder(nn.Module):
    """Positions that are all zero are padding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, CLASSES)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(self.embed(x), src_key_padding_mask=(x == 0).all(-1))[:, 0])


class Adapted(AdaptedEncoder):
    """Takes the digits of its inputs for tokens."""

    def __init__(self) -> None:
        super().__init__(CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((1000 * x.abs()).long())


class Autoencoder(nn.Module):
    """Returns its loss, the negative evidence lower bound."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(16, 32, 8), mlp(4, 32, 16)

    def draw(self, posterior: Normal) -> Tensor:
        return posterior.rsample()

    def forward(self, x: Tensor) -> Tensor:
        mean, spread = self.encoder(x).chunk(2, -1)
        posterior = Normal(mean, F.softplus(spread) + 1e-4)
        prior = Normal(torch.zeros_like(mean), torch.ones_like(mean))
        likelihood = Normal(self.decoder(self.draw(posterior)), 1.0).log_prob(x)
        return (kl_divergence(posterior, prior).sum(-1) - likelihood.sum(-1)).mean()


class _Reparametrised(Autoencoder):
    def draw(self, posterior: Normal) -> Tensor:
        return posterior.loc + posterior.scale * torch.randn_like(posterior.loc)


def for_vmap(net: nn.Module) -> nn.Module:
    """A network with the same names and arithmetic, in which what `torch.vmap` refuses is written by hand."""
    if isinstance(net, Recurrent):
        return _Unrolled(net)
    return _Reparametrised() if isinstance(net, Autoencoder) else net
