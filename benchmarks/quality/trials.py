"""Optuna over plain Lightning fits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import optuna
from lightning.pytorch import Callback, LightningModule, Trainer

import lightning_particles as lp

RATE_AND_DECAY = {"lr": lp.LogUniform(1e-4, 1e-1), "weight_decay": lp.LogUniform(1e-4, 1.0)}
SGD_RATE_AND_DECAY = {"lr": lp.LogUniform(1e-3, 1.0), "weight_decay": lp.LogUniform(1e-6, 1e-2)}
# What a study found is tried again from another start, which its choice cannot have favoured.
OTHER_START = 500


def suggest(trial: optuna.Trial, space: Mapping[str, Any]) -> dict[str, Any]:
    """Draw from the space that the swarm is given."""
    return {
        name: trial.suggest_categorical(name, each)
        if isinstance(each, list)
        else trial.suggest_float(name, each.low, each.high, log=isinstance(each, lp.LogUniform))
        for name, each in space.items()
    }


class Prune(Callback):
    """Stops the fit where the study's pruner says so."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.pruned = trial, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.pruned:
            self.trial.report(float(trainer.callback_metrics["val_loss"]), trainer.global_step)
            self.pruned = trainer.should_stop = self.trial.should_prune()
