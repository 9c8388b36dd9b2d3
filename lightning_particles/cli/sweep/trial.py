"""One trial, as `python -m lightning_particles.cli.sweep.trial FOLDER`. Under `particle_ddp` every rank runs this."""

from __future__ import annotations

import difflib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams
from typing_extensions import override

from lightning_particles.cli.errors import UsageError, short_errors
from lightning_particles.cli.sweep.channel import BEST_FITNESS, CHECKPOINT, CONFIG, POLL_SECONDS, Channel
from lightning_particles.cli.training import SwarmCLI

_TAG = "sweep/metric"


def run_trial(folder: Path) -> None:
    channel = Channel(folder)
    task = channel.read("task")
    cli = _TrialCLI(folder, _Reporter(channel, task["metric"], task["point"]))
    trainer, swarm, metric = cli.trainer, cli.model, task["metric"]
    trainer.fit(swarm, datamodule=cli.datamodule)
    end = channel.read("end")
    result = None
    if not end["pruned"]:
        logged: dict[str, Any] = dict(trainer.callback_metrics)
        if metric != BEST_FITNESS and end["validates"]:
            # A fit validates its current leader, but the best is what the checkpoint gives.
            for each in trainer.validate(swarm, datamodule=cli.datamodule, verbose=False):
                logged |= each
        result = _value(metric, swarm, logged)
    if trainer.is_global_zero:
        if result is not None:
            cli.board.log_metrics({_TAG: result}, step=end["step"])
            cli.board.finalize("success")
        channel.send("result", {"value": result})


class _TrialCLI(SwarmCLI):
    def __init__(self, folder: Path, reporter: _Reporter) -> None:
        self.board = TensorBoardLogger(folder.parent, name="", version=folder.name, default_hp_metric=False)
        self._folder = folder
        self._reporter = reporter
        super().__init__("fit", ["--config", str(folder / CONFIG)])

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.save_config_callback = None
        loggers = _as_list(self.config_init.trainer.logger)
        others = [each for each in loggers if not isinstance(each, TensorBoardLogger | bool | None)]
        given = _as_list(self.config_init.trainer.callbacks or [])
        # The output goes to a file, and the worker shows the progress.
        callbacks = [each for each in given if not isinstance(each, ProgressBar)]
        return super().instantiate_trainer(
            logger=[self.board, *others],
            callbacks=[self._reporter, *callbacks],
            default_root_dir=self._folder,
            enable_progress_bar=False,
        )


class _Reporter(Callback):
    """Reports after each validation, or each epoch if there is none, and stops all ranks if the worker says so."""

    lists_the_run = True  # so a search within the trial adds no rows to the HParams table

    def __init__(self, channel: Channel, metric: str, point: dict[str, Any]) -> None:
        self._channel = channel
        self._metric = metric
        self._point = point
        self._reports = 0
        self._pruned = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """TensorBoard keeps a run's first entry for the HParams tab, and the others come later than this hook."""
        if stage == "fit" and trainer.is_global_zero:
            for summary in hparams(self._point, {_TAG: 0}):
                _board(trainer).experiment.file_writer.add_summary(summary)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._report(trainer, pl_module)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """This runs inside the ranks, which under spawn are gone once `fit` returns."""
        if not self._pruned:
            trainer.save_checkpoint(Path(_board(trainer).log_dir) / CHECKPOINT)
        if trainer.is_global_zero:
            end = {"pruned": self._pruned, "validates": trainer.enable_validation, "step": trainer.global_step}
            self._channel.send("end", end)
        trainer.strategy.barrier()

    def _report(self, trainer: Trainer, swarm: LightningModule) -> None:
        if self._pruned:
            return
        value = _value(self._metric, swarm, trainer.callback_metrics)
        stop = None
        if trainer.is_global_zero:
            _board(trainer).log_metrics({_TAG: value}, step=trainer.global_step)
            self._channel.send(f"report-{self._reports}", {"value": value, "step": trainer.global_step})
            while (stop := self._channel.read(f"stop-{self._reports}")) is None:
                time.sleep(POLL_SECONDS)
        self._reports += 1
        if trainer.strategy.broadcast(stop):
            self._pruned = trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _board(trainer: Trainer) -> TensorBoardLogger:
    assert isinstance(trainer.logger, TensorBoardLogger)
    return trainer.logger


def _value(metric: str, swarm: Any, logged: dict[str, Any]) -> float:
    if metric == BEST_FITNESS:
        return swarm.best_fitness
    if metric not in logged:
        near = difflib.get_close_matches(metric, logged) or list(logged)
        raise UsageError(f"sweep.metric={metric!r} is not logged; use {' or '.join(map(repr, near))}.")
    return float(logged[metric])


def _end_with_worker() -> None:
    """The worker holds the other end of standard input, which therefore closes even if it is killed outright."""
    while os.read(0, 1):
        pass
    if os.name == "posix" and os.getsid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)  # the worker made this group for the trial's ranks and loaders
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_worker, daemon=True).start()
    with short_errors():
        run_trial(Path(sys.argv[1]))
