"""A GPT with batches so small that its weights, and not its activations, fill the memory."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

_WORDS, _CONTEXT, _BATCH, _HEADS = 4096, 16, 2, 4


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        wide = 4 * width
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x: Tensor) -> Tensor:
        heads = [each.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for each in self.project(x).chunk(3, -1)]
        x = x + self.merge(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).reshape_as(x))
        return x + self.feed(x)


class GPT(L.LightningModule):
    """A width of 384 and six layers give 12.2 million weights."""

    def __init__(self, width: int, layers: int = 6, lr: float = 3e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.words = nn.Parameter(0.02 * torch.randn(_WORDS, width))
        self.positions = nn.Parameter(torch.zeros(_CONTEXT, width))
        self.body = nn.Sequential(*(_Layer(width) for _ in range(layers)), nn.LayerNorm(width))

    def loss(self, text: Tensor) -> Tensor:
        hidden = self.body(F.embedding(text[:, :-1], self.words) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.words).transpose(1, 2), text[:, 1:])

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(batch[0])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"], fused=True)


def texts(batches: int, shuffle: bool) -> DataLoader:
    """Each counts upward from some word."""
    first = torch.randint(256, (batches * _BATCH, 1), generator=torch.Generator().manual_seed(batches))
    return DataLoader(TensorDataset(first + torch.arange(_CONTEXT + 1)), _BATCH, shuffle=shuffle)
