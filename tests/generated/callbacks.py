"""Lightning's own callbacks, and others that keep something from one call to the next."""

import copy

import lightning as L
import torch
from lightning.pytorch import callbacks

from tests.generated.models import registry

CALLBACKS, callback = registry()


@callback
class Finetuning(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.body)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.body, optimizer, initial_denom_lr=2)


@callback
class MovingAverage(callbacks.WeightAveraging):
    def __init__(self):
        super().__init__(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


@callback
class StochasticAverage(callbacks.StochasticWeightAveraging):
    def __init__(self):
        super().__init__(swa_lrs=0.02, swa_epoch_start=2, annealing_epochs=1, device="cpu")


@callback
class Pruning(callbacks.ModelPruning):
    def __init__(self):
        super().__init__("l1_unstructured", parameter_names=["weight"], amount=0.2, use_lottery_ticket_hypothesis=False)


@callback
class Accumulation(callbacks.GradientAccumulationScheduler):
    def __init__(self):
        super().__init__({0: 2, 2: 1})


@callback
class Stopping(callbacks.EarlyStopping):
    follows_logs = True

    def __init__(self):
        super().__init__("val_loss", min_delta=10, patience=1)


class Noting(L.Callback):
    noted = None

    def state_dict(self):
        return {"noted": self.noted}

    def load_state_dict(self, state):
        self.noted = state["noted"]


@callback
class WarmUpFromNotedRate(Noting):
    def on_train_start(self, trainer, pl_module):
        self.noted = self.noted or trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        trainer.optimizers[0].param_groups[0]["lr"] = self.noted * min(1.0, (trainer.global_step + 1) / 6)


@callback
class KeepsNotedNorm(Noting):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 0:
            self.noted = pl_module.head.weight.detach().norm()
        else:
            pl_module.head.weight.data.mul_(self.noted / pl_module.head.weight.data.norm())


@callback
class SumsNorms(Noting):
    def on_train_batch_end(self, trainer, pl_module, *args):
        self.noted = (self.noted or 0.0) + pl_module.head.weight.detach().norm().item()
        pl_module.log("norms", self.noted)

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            pl_module.gain = 10 / self.noted


@callback
class Lookahead(Noting):
    def on_train_batch_end(self, trainer, pl_module, *args):
        if self.noted is None:
            self.noted = copy.deepcopy(pl_module.head.state_dict())
        elif trainer.global_step % 3 == 0:
            self.noted = {name: each.lerp(self.noted[name], 0.5) for name, each in pl_module.head.state_dict().items()}
            pl_module.head.load_state_dict(self.noted)


@callback
class OwnScheduler(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizers[0], 4, eta_min=0.01)

    def on_train_epoch_end(self, trainer, pl_module):
        self.scheduler.step()


@callback
class KeepsAGroup(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.group = trainer.optimizers[0].param_groups[0]

    def on_train_epoch_end(self, trainer, pl_module):
        self.group["lr"] *= 0.7


@callback
class KeepsALayer(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        self.layer, self.weights = pl_module.head, [pl_module.head.weight]

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step >= 6:
            self.weights[0].data.mul_(0.95)
            self.layer.bias.data.zero_()
