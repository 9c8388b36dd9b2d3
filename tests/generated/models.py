"""A base model, and mixins that each give it a body, a loss, an optimizer or a scheduler."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler


def registry():
    """A dict of parts by name, and the decorator that fills it."""
    parts = {}

    def register(part):
        parts[part.__name__] = part
        return part

    return parts, register


RATE = 0.05
BODIES, body = registry()
LOSSES, loss = registry()
OPTIMIZERS, optimizer = registry()
SCHEDULERS, scheduler = registry()


class Base(L.LightningModule):
    """Class attributes say what a part rules out.

    Attributes:
        is_row_wise: A step on two batches together is the mean of the steps on each.
        follows_logs: It reads a logged value, which in a swarm is that of the leader or the mean.
    """

    is_row_wise = True
    follows_logs = False

    def __init__(self, lr=RATE, decay=0.01, width=4, activation="tanh", value=0.5):
        super().__init__()
        self.save_hyperparameters("lr", "decay", "width", "activation", "value")
        self.body = self.make_body(width)
        self.act = {"tanh": nn.Tanh, "gelu": nn.GELU, "softsign": nn.Softsign}[activation]()
        self.head = nn.Linear(width, 3)
        self.gain = 1.0
        self.prepare(value)

    def make_body(self, width):
        return nn.Linear(6, width)

    def prepare(self, value):
        """Mixins add their attributes here."""

    def forward(self, x):
        return self.gain * self.head(self.act(self.body(x)))

    def criterion(self, logits, y):
        return F.cross_entropy(logits, y)

    def unpack(self, batch):
        if isinstance(batch, dict):
            return batch["x"], batch["y"]
        return (batch.x, batch.y) if hasattr(batch, "x") else batch

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        loss = self.criterion(self(x), y)
        self.log("train_loss", loss, on_epoch=True, on_step=False, batch_size=len(y))
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        self.log("val_loss", F.cross_entropy(self(x), y), batch_size=len(y))

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, weight_decay=self.hparams.decay)

    def make_scheduler(self, optimizer):
        return None

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        scheduler = self.make_scheduler(optimizer)
        return optimizer if scheduler is None else {"optimizer": optimizer, "lr_scheduler": scheduler}


@body
class BatchNormBody:
    is_row_wise = False

    def make_body(self, width):
        return nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width))


@body
class ConvBody:
    def make_body(self, width):
        return nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, width, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())


@body
class LayerNormBody:
    def make_body(self, width):
        return nn.Sequential(nn.Linear(6, width), nn.LayerNorm(width))


@body
class WeightNormBody:
    def make_body(self, width):
        return nn.utils.parametrizations.weight_norm(nn.Linear(6, width))


@body
class TiedBody:
    def make_body(self, width):
        first, second = nn.Linear(6, 6), nn.Linear(6, 6)
        second.weight = first.weight
        return nn.Sequential(first, nn.Tanh(), second, nn.Linear(6, width))


@body
class PartlyFrozenBody:
    def make_body(self, width):
        layer = nn.Linear(6, width)
        layer.register_buffer("unused", torch.zeros(2), persistent=False)
        nn.init.constant_(layer.bias, 0.1).requires_grad_(False)
        return layer


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.cell = kind(2, width, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 3, 2))[0][:, -1]


@body
class GruBody:
    def make_body(self, width):
        return Recurrent(nn.GRU, width)


@body
class LstmBody:
    def make_body(self, width):
        return Recurrent(nn.LSTM, width)


class Tokens(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table = nn.Embedding(5, width, padding_idx=0)

    def forward(self, x):
        tokens = self.table((x + 2).clamp(0, 4).long())
        return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True).mean(1)


@body
class AttentionBody:
    def make_body(self, width):
        return Tokens(width)


@loss
class ListIndex:
    def criterion(self, logits, y):
        return -logits.log_softmax(1)[range(len(y)), list(y)].mean()


@loss
class NumpyTargets:
    def criterion(self, logits, y):
        return F.cross_entropy(logits, torch.from_numpy(y.numpy().copy()))


@loss
class NewFromList:
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y.new([int(each) for each in y]))


@loss
class MaskedRows:
    is_row_wise = False

    def criterion(self, logits, y):
        return F.cross_entropy(logits[y != 0], y[y != 0], reduction="sum") / len(y)


@loss
class BranchOnLoss:
    is_row_wise = False

    def criterion(self, logits, y):
        value = F.cross_entropy(logits, y)
        return 0.5 * value if value > 1.1 else value


@loss
class RampByStep:
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y) * min(1.0, (self.global_step + 1) / 7)


@loss
class LaterTerm:
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y) + (0.1 * logits.square().mean() if self.current_epoch >= 2 else 0)


@loss
class RunningScale:
    is_row_wise = False

    def prepare(self, value):
        super().prepare(value)
        self.register_buffer("running", torch.ones(()))

    def criterion(self, logits, y):
        value = F.cross_entropy(logits, y)
        self.running = 0.8 * self.running + 0.2 * value.detach()
        return value / self.running


@loss
class CountedSteps:
    def prepare(self, value):
        super().prepare(value)
        self.calls = 0

    def criterion(self, logits, y):
        self.calls += 1
        return F.cross_entropy(logits, y) * (1 + self.calls % 3) / 2


@loss
class ScaledByRate:
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y) * (1 + self.trainer.optimizers[0].param_groups[0]["lr"])


@loss
class WeighedByMetric:
    is_row_wise = False

    def prepare(self, value):
        super().prepare(value)
        self.mean_loss, self.weight = torchmetrics.MeanMetric(), 1.0

    def criterion(self, logits, y):
        self.mean_loss.update((value := F.cross_entropy(logits, y)).detach())
        return value * self.weight

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.weight = 1 / float(self.mean_loss.compute())
        self.mean_loss.reset()


@loss
class SteeredByValidation:
    """The validation steps collect numbers, and the closing hook decides by them."""

    def prepare(self, value):
        super().prepare(value)
        self.seen, self.weight = [], 1.0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.seen.append(self(batch[0])[:, 0].mean().item())

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if sum(self.seen) > 0:
            self.weight = 0.5
        self.seen.clear()

    def criterion(self, logits, y):
        return F.cross_entropy(logits, y) * self.weight


@loss
class SteeredInValidationStep:
    weight = 1.0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if self(batch[0])[:, 0].mean() > 0:
            self.weight = 0.5

    def criterion(self, logits, y):
        return F.cross_entropy(logits, y) * self.weight


@loss
class ManualStep:
    is_row_wise = False

    def prepare(self, value):
        super().prepare(value)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@optimizer
class Momentum:
    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, 0.8, weight_decay=self.hparams.decay, nesterov=True)


@optimizer
class AdamW:
    """The large eps keeps Adam from turning the rounding of a zero gradient into steps."""

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr / 2, eps=1e-2, weight_decay=self.hparams.decay)


@optimizer
class TwoGroups:
    def make_optimizer(self):
        groups = [{"params": self.head.parameters()}, {"params": self.body.parameters(), "lr": self.hparams.lr / 4}]
        return torch.optim.Adam(groups, self.hparams.lr, eps=1e-2, weight_decay=self.hparams.decay)


class Shrinking(torch.optim.SGD):
    """It has a setting outside its groups."""

    shrink = 1.0

    def step(self, closure=None):
        loss = super().step(closure)
        self.param_groups[0]["params"][0].data.mul_(self.shrink)
        return loss


@optimizer
class OwnOptimizer:
    def make_optimizer(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        return Shrinking(trained, self.hparams.lr, weight_decay=self.hparams.decay)


@optimizer
class RMSprop:
    def make_optimizer(self):
        return torch.optim.RMSprop(self.parameters(), self.hparams.lr / 8, eps=1e-1, weight_decay=self.hparams.decay)


@optimizer
class DecayFromRate:
    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, weight_decay=self.hparams.decay / self.hparams.lr)


@scheduler
class EpochSteps:
    def make_scheduler(self, optimizer):
        return lr_scheduler.StepLR(optimizer, 1, 0.7)


@scheduler
class CosineWithFloor:
    def make_scheduler(self, optimizer):
        return {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 10, eta_min=0.01), "interval": "step"}


@scheduler
class WarmUp:
    def make_scheduler(self, optimizer):
        return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5)), "interval": "step"}


@scheduler
class OneCycle:
    def make_scheduler(self, optimizer):
        cycle = lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=40, cycle_momentum=False)
        return {"scheduler": cycle, "interval": "step"}


@scheduler
class FixedPeak:
    def make_scheduler(self, optimizer):
        cycle = lr_scheduler.CyclicLR(optimizer, self.hparams.lr / 4, 0.1, step_size_up=4, cycle_momentum=False)
        return {"scheduler": cycle, "interval": "step"}


@scheduler
class Chained:
    def make_scheduler(self, optimizer):
        stages = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        return {"scheduler": lr_scheduler.SequentialLR(optimizer, stages, [4]), "interval": "step"}


@scheduler
class Plateau:
    follows_logs = True

    def make_scheduler(self, optimizer):
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"scheduler": plateau, "monitor": "val_loss"}
