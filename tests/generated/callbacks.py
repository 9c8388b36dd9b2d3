"""Lightning's own callbacks."""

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

    def on_fit_start(self, trainer, pl_module):
        super().on_fit_start(trainer, pl_module)
        self._swa_lrs = 0.02 * pl_module.shares_of_rate.get("StochasticAverage", 1.0)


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
