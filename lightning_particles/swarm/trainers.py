"""The Trainers that the package makes itself, after a fit."""

import importlib
import logging
from collections.abc import Mapping
from typing import Any

from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.runtime.namespaces import NEW, namespace_of


def trainer_like(model: LightningModule, training: Mapping[str, Any], **options: Any) -> Trainer:
    """On one device, of the model's namespace, with the precision of the fit. It writes no file."""
    usual = {"devices": 1, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    package = importlib.import_module(namespace_of(model) or NEW)
    # It runs in this process alone, whatever launcher started that.
    plugins = [importlib.import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()]
    accelerator = "cpu" if training.get("device") == "cpu" else "auto"
    return package.Trainer(
        accelerator=accelerator, plugins=plugins, precision=training.get("precision"), **usual | options
    )


def quiet_trainer(model: LightningModule, training: Mapping[str, Any], **options: Any) -> Trainer:
    """It prints nothing either."""
    earlier = logging.root.manager.disable
    logging.disable(max(earlier, logging.INFO))
    try:
        return trainer_like(model, training, enable_progress_bar=False, **options)
    finally:
        logging.disable(earlier)
