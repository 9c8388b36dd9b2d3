"""A `SwarmModule` inside your own Optuna objective. It needs the extras `demo` and `sweep`.

Optuna chooses among more architectures than one swarm holds, and the swarm's own settings. Each trial's swarm finds
its learning rate by itself. For trials on several ranks, use `lightning-particles sweep`.
"""

from __future__ import annotations

import argparse
import logging

import lightning as L
import optuna

from lightning_particles import PSO, LogUniform, SwarmModule
from lightning_particles.demos import Classifier, DigitsDataModule


class Prune(L.Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_validation_end(self, trainer: L.Trainer, swarm: SwarmModule) -> None:
        if trainer.sanity_checking:
            return
        self.trial.report(swarm.best_fitness, trainer.current_epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial: optuna.Trial, epochs: int) -> float:
    L.seed_everything(0, verbose=False)
    swarm = SwarmModule(
        Classifier(width=trial.suggest_int("width", 16, 128, log=True), depth=trial.suggest_int("depth", 1, 3)),
        particles=8,
        rule=PSO(social=trial.suggest_float("social", 0.1, 1.0)),
        every_n_steps=32,
        search={"lr": LogUniform(1e-3, 1e-1)},
    )
    trainer = L.Trainer(
        devices=1,
        max_epochs=epochs,
        callbacks=[Prune(trial)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(swarm, datamodule=DigitsDataModule())
    trial.set_user_attr("lr", swarm.best_hyperparameters["lr"])
    return swarm.best_fitness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two trials of one epoch")
    trials, epochs = (2, 1) if parser.parse_args().quick else (12, 10)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

    study = optuna.create_study(
        direction="minimize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
    )
    study.optimize(lambda trial: objective(trial, epochs), n_trials=trials)
    best = study.best_trial
    print(f"Best validation loss {best.value:.4f}, with {best.params} and lr={best.user_attrs['lr']:.2g}")


if __name__ == "__main__":
    main()
