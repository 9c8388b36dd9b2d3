"""LightningModules as people write them. `path` is the one that `execution="auto"` should take."""

import warnings

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.utilities import grad_norm
from torch import distributions, nn, optim
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from tests.support.basics import Net

ZOO = {}


def vectorized(kind):
    ZOO[kind.__name__], kind.why = kind, None
    return kind


def looped(why):
    def register(kind):
        ZOO[kind.__name__], kind.why = kind, why
        return kind

    return register


def accuracy(**options):
    return tm.Accuracy("multiclass", num_classes=3, **options)


vectorized(Net)


@vectorized
class MetricObjects(Net):
    def __init__(self):
        super().__init__()
        self.acc, self.macro, self.mean = accuracy(), accuracy(average="macro"), tm.MeanMetric()
        self.auroc, self.val_acc = tm.AUROC("multiclass", num_classes=3), accuracy()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.acc(logits, batch[1])
        self.auroc.update(logits, batch[1])
        self.mean(loss)
        self.log("acc", self.acc, on_epoch=True)
        self.log("macro", self.macro(logits, batch[1]), on_step=False, on_epoch=True)
        self.log_dict({"auroc": self.auroc, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.val_acc(self(batch[0]), batch[1])
        self.log("val_acc", self.val_acc, sync_dist=True)


@vectorized
class Collections(Net):
    def __init__(self):
        super().__init__()
        members = [accuracy(), tm.Precision("multiclass", num_classes=3, average="macro")]
        self.stepwise = tm.MetricCollection([*members, tm.Recall("multiclass", num_classes=3, average="macro")])
        self.by_epoch, self.as_object = self.stepwise.clone(prefix="epoch_"), self.stepwise.clone(prefix="object_")

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log_dict(self.stepwise(logits, batch[1]))
        self.by_epoch.update(logits, batch[1])
        self.as_object.update(logits, batch[1])
        self.log_dict(self.as_object, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        self.log_dict(self.by_epoch.compute())
        self.by_epoch.reset()


@vectorized
class MetricAsLoss(Net):
    def __init__(self):
        super().__init__()
        self.error = tm.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        return self.error(self(batch[0]).flatten(), F.one_hot(batch[1], 3).float().flatten())


@looped("reads a tensor's value")
class Item(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("item", loss.item())
        return loss


@looped("reads a tensor's value")
class LateItem(MetricObjects):
    """The probe cannot see this one coming, and by then the failed step has changed buffers and metrics."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 7, bias=False), nn.BatchNorm1d(7))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * 0.5 if batch_idx == 3 and loss.item() > 0 else loss


@looped("self.outputs")
class KeepsOutputs(Net):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx > 1:
            self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("kept", torch.stack(self.outputs).mean())
        self.outputs.clear()


@looped("self.steps")
class CountsSteps(Net):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return self.loss(batch) * self.steps


@vectorized
class DictAndNone(Net):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else {"loss": self.loss(batch), "logits": self(batch[0]), "note": "text"}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if outputs:
            self.log("from_outputs", outputs["logits"].mean() + outputs["loss"] + len(outputs["note"]))


@vectorized
class NoBatchIndex(Net):
    def training_step(self, batch):
        batch[0].mul_(2)
        return self.loss(batch)

    def validation_step(self, batch):
        return self.loss(batch)


@vectorized
class BatchNormConv(Net):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 4, 2, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh())
        self.second = nn.Conv2d(4, 2, 1, groups=2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.second(F.max_pool2d(self.first(x.view(-1, 1, 2, 3)), 2)).view(len(x), -1))


@vectorized
class Tied(Net):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.unused = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(2, 2)
        self.two.weight = self.one.weight

    def forward(self, x):
        return super().forward(self.two(self.one(x).tanh()))


@vectorized
class AliasInClosure(Net):
    def __init__(self):
        super().__init__()
        self.penalty = lambda weight=self.head.weight: 1e-6 * weight.square().sum()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.penalty()


@vectorized
class AliasInList(Net):
    def __init__(self):
        super().__init__()
        self.penalised = [self.head.weight]

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 1e-6 * self.penalised[0].square().sum()


@vectorized
class PenalisesTrainable(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 0.1 * sum(each.square().sum() for each in self.parameters() if each.requires_grad)


@vectorized
class RebindsBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(7))

    def forward(self, x):
        hidden = self.body(x)
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * hidden.detach().mean(0)
        return self.head(hidden - self.centre)


@looped("self.hidden")
class CarriesState(Net):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTM(2, 7, batch_first=True), None

    def forward(self, x):
        out, hidden = self.lstm(x.view(-1, 3, 2), self.hidden if self.training else None)
        if self.training:
            self.hidden = tuple(each.detach() for each in hidden)
        return self.head(out[:, -1])


class PlainSGD(Net):
    def configure_optimizers(self):
        return optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


@vectorized
class MaskedTransformer(PlainSGD):
    def __init__(self):
        super().__init__(8)
        self.embed = nn.Embedding(4, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.register_buffer("future", torch.ones(6, 6).triu(1).bool())

    def forward(self, x):
        padding = (x > 1) & (torch.arange(6, device=x.device) > 0)
        tokens = self.embed((x + 2).long().clamp(0, 3))
        return self.head(self.encoder(tokens, mask=self.future, src_key_padding_mask=padding, is_causal=True).mean(1))


@vectorized
class Lambdas(Net):
    def __init__(self):
        super().__init__()
        self.forward_of = lambda x: self.head(self.body(x))

    def forward(self, x):
        return self.forward_of(x)


@vectorized
class BuiltInSetup(Net):
    def setup(self, stage):
        if not hasattr(self, "late"):
            torch.manual_seed(1)
            self.late = nn.Linear(3, 3)

    def forward(self, x):
        return self.late(super().forward(x))


@vectorized
class BuiltInConfigureModel(BuiltInSetup):
    setup = L.LightningModule.setup

    def configure_model(self):
        BuiltInSetup.setup(self, "fit")


@vectorized
class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.body = torch.compile(self.body, backend="eager")


@looped("does not run under vmap")
class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


@vectorized
class DifferentiatesItself(Net):
    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return self.loss(batch) + slope.square().mean()


@vectorized
class GroupsAndSchedulers(Net):
    def configure_optimizers(self):
        groups = [
            {"params": self.body.parameters(), "weight_decay": 0.3},
            {"params": self.head.parameters(), "lr": 0.05},
        ]
        optimizer = optim.Adam(groups, 0.01)
        by_step = {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 2}
        return [optimizer], [by_step, optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)]

    def training_step(self, batch, batch_idx):
        self.log("rate", self.trainer.optimizers[0].param_groups[1]["lr"] + self.lr_schedulers()[0].get_last_lr()[0])
        return self.loss(batch)


@vectorized
class OneCycle(Net):
    def configure_optimizers(self):
        optimizer = optim.AdamW(self.trainer.model.parameters())
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@vectorized
class Plateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


@vectorized
class EditsFromHooks(Net):
    weight = 1.0

    def on_train_epoch_start(self):
        self.weight = 0.5 * self.weight
        self.optimizers().param_groups[0]["lr"] *= 0.7
        self.body.requires_grad_(self.current_epoch != 1)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.head.weight.data = self.head.weight.data.clamp(-0.3, 0.3)

    def on_validation_epoch_end(self):
        self.weight += 1
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.weight * self.head.bias.sum()


@looped("differ in self.scale")
class ScalesByOwnWeights(Net):
    scale = 1.0

    def on_train_epoch_end(self):
        self.scale = float(self.head.weight.detach().norm())

    def forward(self, x):
        return super().forward(x) * self.scale


@looped("Adafactor")
class Adafactor(Net):
    def configure_optimizers(self):
        return optim.Adafactor(self.parameters(), 0.05)


@looped("LBFGS")
class LBFGS(Net):
    def configure_optimizers(self):
        return optim.LBFGS(self.parameters(), 0.1, max_iter=2)


@looped("optimizer_step")
class WarmsUpByHand(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.005 * (self.trainer.global_step + 1)


@vectorized
class EditsGradients(Net):
    def on_after_backward(self):
        self.head.weight.grad[0] = 0
        self.log("gradient", self.head.bias.grad.norm())


@looped("gradient hook")
class MasksGradients(Net):
    def on_train_start(self):
        self.head.weight.register_hook(lambda gradient: gradient.clamp(min=0))


@looped("manual optimization")
class TwoOptimizers(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            loss = self.loss(batch)
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        first, second = optim.Adam(self.body.parameters(), 0.02), optim.SGD(self.head.parameters(), 0.2)
        return [first, second], [optim.lr_scheduler.ExponentialLR(second, 0.9)]


@vectorized
class TransfersBatches(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0] += 1 if self.trainer.training else 0.5
        return batch


@vectorized
class EditsBatchInHook(Net):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0] = batch[0] + self.head.weight.detach().sum()


@vectorized
class PadsLater(Net):
    """The probe's batch has no padding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 6, padding_idx=0)

    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] + self.embed(batch[1] + (batch_idx == 0)), batch[1]))


@vectorized
class Recurrent(PlainSGD):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, proj_size=2)
        self.gru, self.rnn = nn.GRU(4, 3, 2, bias=False), nn.RNN(3, 2, nonlinearity="relu", bidirectional=True)
        self.lstm_cell, self.gru_cell, self.rnn_cell = nn.LSTMCell(4, 3), nn.GRUCell(3, 7), nn.RNNCell(7, 7, False)

    def forward(self, x):
        self.lstm.flatten_parameters()
        out, (_, memory) = self.lstm(x.view(-1, 3, 2))
        out, _ = self.rnn(self.gru(out.transpose(0, 1))[0])
        hidden, _ = self.lstm_cell(out[-1], (memory[0], memory[-1]))
        return self.head(self.rnn_cell(self.gru_cell(hidden)))


@vectorized
class Normalised(PlainSGD):
    def __init__(self):
        super().__init__(8)
        first = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 4, 3, padding="same"))
        self.lines = nn.Sequential(first, nn.GroupNorm(2, 4), nn.ReLU(True), nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2))
        self.images = nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2), nn.Flatten())

    def forward(self, x):
        return self.head(self.images(self.lines(x[:, None]).view(-1, 2, 2, 2)))


@vectorized
class Variational(PlainSGD):
    def loss(self, batch):
        hidden = self.body(batch[0])
        posterior = distributions.Normal(hidden, F.softplus(hidden))
        divergence = distributions.kl_divergence(posterior, distributions.Normal(0, 1)).mean()
        # A plain fit draws other numbers, so the sample must not count.
        logits = self.head(hidden + 0 * posterior.rsample())
        return divergence - distributions.Categorical(logits=logits).log_prob(batch[1]).mean()


@vectorized
class Scatters(PlainSGD):
    def forward(self, x):
        hidden = self.body(x)
        cluster = hidden[:, :3].argmax(axis=1)
        spread = cluster[:, None].expand_as(hidden)
        largest = torch.zeros(3, 7).scatter_reduce_(0, spread, hidden, "amax", include_self=False)
        sums, filled = torch.zeros(3, 7), torch.zeros(len(x), 7)
        sums.index_add_(0, cluster, hidden)
        filled[:, :3] = torch.zeros(len(x), 3).scatter_(1, cluster[:, None], 1.0)
        return self.head(hidden + (largest + 0.1 * sums)[cluster] + filled)


@vectorized
class CachesMask(PlainSGD):
    """It also asks, as Hugging Face's encoders do, whether its padding mask can be dropped."""

    causal, length = None, 0

    def forward(self, x):
        if self.length != len(x):
            self.causal, self.length = x.new_ones(len(x), len(x), dtype=torch.bool).tril(), len(x)
        hidden = self.body(x)
        padding = hidden[:, 0] >= hidden[:, 0].median()
        mask = self.causal if padding.all() else self.causal & padding | torch.eye(len(x), dtype=torch.bool)
        return self.head(F.scaled_dot_product_attention(*[hidden[None]] * 3, mask)[0])


@vectorized
class PhysicsInformed(PlainSGD):
    def training_step(self, batch, batch_idx):
        points = torch.linspace(0, 1, 4, requires_grad=True)
        values = self(points[:, None] * batch[0][:4])[:, 0]
        (slope,) = torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), points, create_graph=True)
        return self.loss(batch) + 0.1 * (curvature + values).square().mean()


@vectorized
class WatchesGradients(Net):
    def on_before_backward(self, loss):
        self.log("scaled", loss)

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))


@vectorized
class OlderWeightNorm(PlainSGD):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            nn.utils.weight_norm(self.head)

    def on_train_epoch_end(self):
        self.log("norm", self.head.weight.norm())


@vectorized
class Packs(PlainSGD):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 2, 2, batch_first=True, bidirectional=True), nn.Linear(14, 3)

    def forward(self, x):
        lengths = (x[:, :2] > 0).sum(1).cpu() + 1
        outputs, (last, _) = self.rnn(rnn.pack_padded_sequence(x.view(-1, 3, 2), lengths, True, enforce_sorted=False))
        return self.head(torch.cat([rnn.pad_packed_sequence(outputs, True, total_length=3)[0].flatten(1), last[-2]], 1))
