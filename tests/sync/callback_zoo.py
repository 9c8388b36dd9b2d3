"""Callbacks as people write them for a plain model. Each edits it in another way."""

import copy
import functools

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.basics import Net

ZOO = {}


def listed(kind):
    ZOO[kind.__name__] = kind
    return kind


class Model(Net):
    def __init__(self, width=7, gain=1.0):
        super().__init__(width)
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.LeakyReLU())
        self.criterion = F.cross_entropy

    @property
    def backbone(self):
        return self.body

    def training_step(self, batch, batch_idx):
        return self.hparams.gain * getattr(self, "_weight", 1) * self.criterion(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.8)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@listed
class FreezesNorm(L.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        for layer in pl_module.modules():
            if isinstance(layer, nn.BatchNorm1d) and trainer.current_epoch:
                layer.eval()


@listed
class FreezesByName(L.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        for name, parameter in trainer.model.named_parameters():
            parameter.requires_grad = not (name.startswith("body") and trainer.current_epoch == 1)


@listed
class ThawsWhatSetupFroze(L.Callback):
    def setup(self, trainer, pl_module, stage):
        pl_module.body[0].requires_grad_(False)

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            pl_module.body[0].requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": pl_module.body[0].parameters(), "lr": 0.05})


@listed
class KeepsALayer(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.layers = ((pl_module.body[2], "negative_slope"),)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        for layer, name in self.layers:
            setattr(layer, name, batch_idx / 8)


@listed
class Curriculum(L.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        pl_module._weight = 1 + trainer.current_epoch
        pl_module.hparams.update(gain=0.8 * pl_module.hparams.gain)
        amount = 0.1 * trainer.current_epoch
        pl_module.criterion = lambda logits, y: F.cross_entropy(logits, y, label_smoothing=amount)


@listed
class WrapsForward(L.Callback):
    def on_train_start(self, trainer, pl_module):
        forward = pl_module.head.forward
        pl_module.head.forward = functools.wraps(forward)(lambda x: forward(x) / 2)


@listed
class ClipsWeights(L.Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.head.weight.data.clamp_(-0.4, 0.4)


@listed
class LimitsALargeNorm(L.Callback):
    """Only the particle with large weights meets the condition."""

    def on_train_epoch_end(self, trainer, pl_module):
        if (norm := float(pl_module.head.weight.detach().norm())) > 4:
            pl_module.head.weight.data *= 4 / norm


@listed
class ReportsAndLimitsANorm(L.Callback):
    """The leader never meets the condition, and each of its calls looks like an observer's."""

    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.log("norm", norm := pl_module.head.weight.detach().norm().item())
        if norm > 4:
            pl_module.head.weight.data *= 4 / norm


@listed
class EditsInAndOutsideAGuard(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.head.bias.data *= 0.5
        if trainer.is_global_zero and trainer.current_epoch:
            pl_module._weight = 2


@listed
class GuardsAnEditInValidation(L.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        pl_module.head.bias.data *= 0.5

    @rank_zero_only
    def on_validation_end(self, trainer, pl_module):
        pl_module._weight = 2


@listed
class EditsThroughNumPy(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.head.bias.detach().numpy()[0] = 0.5


@listed
class Rewinds(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.start = copy.deepcopy(pl_module.head.state_dict())

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            pl_module.head.load_state_dict(self.start)
            trainer.optimizers[0].state.clear()


@listed
class PrunesForGood(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        prune.l1_unstructured(pl_module.head, "weight", 0.3)
        prune.remove(pl_module.head, "weight")


@listed
class MasksGradients(L.Callback):
    def on_train_start(self, trainer, pl_module):
        weight = pl_module.head.weight
        mask = weight.detach().abs() > weight.detach().abs().median()
        self.handle = weight.register_hook(lambda gradient: gradient * mask)

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            self.handle.remove()


@listed
class ScalesActivations(L.Callback):
    """Its own method is the hook, and what that has seen steers it."""

    scale = 1.0

    def on_fit_start(self, trainer, pl_module):
        self.sizes = []
        pl_module.body.register_forward_hook(self.scaled)

    def scaled(self, layer, inputs, output):
        if layer.training:
            self.sizes.append(float(output.detach().abs().mean()))
        return output * self.scale

    def on_train_epoch_start(self, trainer, pl_module):
        self.scale = 0.5 / self.sizes[-1] if self.sizes else 1.0


@listed
class NormalisesInSetup(L.Callback):
    def setup(self, trainer, pl_module, stage):
        parametrizations.weight_norm(pl_module.head)


@listed
class ClipsAdaptively(L.Callback):
    def __init__(self):
        self.norms = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.norms.append(float(nn.utils.get_total_norm([each.grad for each in pl_module.parameters()])))
        nn.utils.clip_grad_norm_(pl_module.parameters(), min(self.norms))


@listed
class AddsGradientNoise(L.Callback):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def on_after_backward(self, trainer, pl_module):
        pl_module.head.bias.grad += 0.1 * torch.randn(3, generator=self.generator)


@listed
class StepsAgainstTheLastGradient(L.Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.head.bias.data -= 0.1 * pl_module.head.bias.grad


@listed
class LowersTheRateAfterValidation(L.Callback):
    def on_validation_end(self, trainer, pl_module):
        trainer.lr_scheduler_configs[0].scheduler.gamma *= 0.5


@listed
class SwitchesToAdam(L.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            trainer.optimizers = [optimizer := torch.optim.Adam(pl_module.head.parameters(), 0.05)]
            config = trainer.lr_scheduler_configs[0]
            config.scheduler, config.interval = torch.optim.lr_scheduler.StepLR(optimizer, 2), "step"


@listed
class KeepsAnAverage(L.Callback):
    def on_train_start(self, trainer, pl_module):
        if not hasattr(self, "average"):
            self.average = {name: each.clone() for name, each in pl_module.state_dict().items()}

    def on_train_batch_end(self, trainer, pl_module, *_):
        for name, each in pl_module.state_dict().items():
            if each.is_floating_point():
                self.average[name].lerp_(each, 0.3)

    def on_validation_start(self, trainer, pl_module):
        self.backup = copy.deepcopy(pl_module.state_dict())
        pl_module.load_state_dict(self.average)

    def on_validation_end(self, trainer, pl_module):
        pl_module.load_state_dict(self.backup)

    def on_train_end(self, trainer, pl_module):
        pl_module.load_state_dict(self.average)

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, trainer, pl_module, checkpoint):
        self.average = checkpoint["average"]


@listed
def looks_ahead():
    slow = {}

    def pull(trainer, pl_module):
        for name, each in pl_module.named_parameters():
            each.data.copy_(slow.setdefault(name, each.detach().clone()).lerp_(each.data, 0.5))

    return callbacks.LambdaCallback(on_train_epoch_start=pull)


@listed
def backbone_finetuning():
    return callbacks.BackboneFinetuning(1, backbone_initial_ratio_lr=0.3)


@listed
def stochastic_weight_averaging():
    return callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)


if hasattr(callbacks, "WeightAveraging"):

    @listed
    def weight_averaging():
        return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))
