"""Transformers: one that predicts characters, and a pretrained one with LoRA."""

from __future__ import annotations

import copy
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.quality.text import CHARACTERS, PRETRAINED


class Block(nn.Module):
    """Causal attention and a feed-forward layer, each after a LayerNorm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class CharacterModel(nn.Module):
    def __init__(self, context: int, width: int, layers: int, heads: int = 2) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(CHARACTERS, width), nn.Parameter(torch.empty(context, width))
        for table in (self.embedding.weight, self.positions):
            nn.init.normal_(table, std=0.2)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.positions))


class LoRA(nn.Module):
    """A frozen linear layer plus a product of low rank, which starts at zero (Hu et al., 2021)."""

    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


class AdaptedEncoder(nn.Module):
    """The pretrained model's first layer, with LoRA on its queries and values, and a new head on the tokens' mean."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(_first_layer())
        attention = self.encoder.encoder.layer[0].attention.self
        attention.query, attention.value = LoRA(attention.query), LoRA(attention.value)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state.mean(1))


@cache
def _first_layer() -> nn.Module:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    with torch.random.fork_rng(devices=[]):
        model = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=1, add_pooling_layer=False, **no_dropout)
    return model.requires_grad_(False).train()
