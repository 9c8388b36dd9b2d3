"""How a fit starts and ends, and the user's training hooks on every particle."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit import resume
from lightning_particles.fit.fit import Position, Run, world_of
from lightning_particles.fit.report import report
from lightning_particles.population.roles import rest_untrained
from lightning_particles.replica.seat import overrides
from lightning_particles.replica.state import on_cpu
from lightning_particles.runtime import lightning
from lightning_particles.runtime.heap import return_freed_memory
from lightning_particles.runtime.lightning import Callback, LightningModule, TorchCheckpointIO, Trainer
from lightning_particles.steps.stepper import console
from lightning_particles.swarm import refusals as support
from lightning_particles.swarm.checkpoint import SafeCheckpointIO
from lightning_particles.swarm.facades import facades
from lightning_particles.swarm.saving import Persistence


class Lifecycle(Persistence):
    _seed: int | None
    _late_configs: dict[str, Mapping[str, Any]]
    _last_step = 0
    _closing_epoch = False

    def configure_callbacks(self) -> list[Callback]:
        own = next(iter(self._lineages.values())).face.configure_callbacks()
        return [*([own] if isinstance(own, Callback) else own), _BeforeCheckpoints()]

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        support.check_strategy(trainer)
        self._park()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()
        self._set_up, self._evaluated = True, None
        self._seat_faces()
        self._on_all_faces("setup", stage)
        if self._seed is None:
            self._seed = global_seed()
        self._seed = world_of(trainer).share_object(
            int(torch.randint(2**62, ())) if self._seed is None else self._seed, 0
        )
        if stage == "fit":
            self._run = Run(self, list(self._lineages.values()), self._settings, self._seed)

    def train_dataloader(self) -> Any:
        return self._fit.feed()

    def configure_optimizers(self) -> Any:
        run = self._fit
        support.check_fit(
            self.trainer, [lineage.face for lineage in self._lineages.values()], self._settings, run.has_data
        )
        for lineage in self._lineages.values():
            lineage.follow_structure()
            lineage.forget_shown()
        self._late_configs = self._configure({} if run.resumed else self._late_configs, final=True)
        self._show_best()
        run.build()
        return facades([each.colony for each in run.species], self.automatic_optimization)

    def on_fit_start(self) -> None:
        run = self._fit
        self._seed = run.seed
        run.call("on_fit_start")
        self._on_all_faces("on_fit_start")
        for each in run.species:
            each.note_frozen()
            if self._settings.gradient:
                rest_untrained(each.lineage.table, each.trained_names())
        if run.resumed or resume.can_continue(run, self._parked):
            assert self._parked is not None
            resume.restore(run, self._parked)
        else:
            if self._has_best() and self.trainer.is_global_zero:
                console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
            run.scatter()
        for each in run.species:
            each.settle()
        run.reseed("start")

    def on_train_start(self) -> None:
        run, earlier = self._fit, self._parked
        run.call("on_train_start")
        run.fix_fitness()
        self._last_step, self._parked, self._resume_point = self.trainer.global_step, None, None
        if run.resumed and earlier:
            resume.settle_trainer(self.trainer, earlier)
            run.note_resume()
        if not (run.resumed and earlier and earlier["fitness_digest"] == run.fitness_digest):
            resume.rescore(run)
            run.assess(scheduled=True)
            report(self.trainer, run.species, self.best_fitness)
            for each in run.species:
                if each.rule and each.view:
                    each.rule.begin(each.view)
        run.started = True
        run.tell("on_swarm_start")

    def on_train_epoch_start(self) -> None:
        self._fit.call("on_train_epoch_start")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        run = self._fit
        run.take_batches(batch, batch_idx)
        if not any(overrides(lineage.face, "on_train_batch_start") for lineage in self._lineages.values()):
            return None
        run.batches = run.batches.apart(len(self.local_particles))
        answers = run.call("on_train_batch_start", lambda each, batches, row: (batches.of(row), batch_idx))
        return -1 if run.world.maximum(-1 in answers) else None

    def on_train_epoch_end(self) -> None:
        run, trainer = self._fit, self.trainer
        whole = run.position.last or trainer.is_last_batch
        hooks = ("on_train_epoch_end", "on_train_end", "on_fit_end")
        if not whole and any(overrides(each.lineage.face, hook) for each in run.species for hook in hooks):
            self._resume_point = on_cpu(resume.export(run), copy=True)
        run.call("on_train_epoch_end")
        run.close_epoch()
        if whole:
            # Lightning would do this after its checkpoints are saved, and not at all in a resumed epoch.
            self._closing_epoch = True
            lightning.step_plateau_schedulers(trainer)
            self._closing_epoch = False
            run.position = Position(trainer.current_epoch + 1, 0, run.position.total)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        colony = next(each.colony for each in self._fit.species if each.name == scheduler.species)
        config = colony.shown.schedulers[scheduler.position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            colony.step_scheduler(scheduler.position, metric)

    def on_train_end(self) -> None:
        run = self._fit
        run.call("on_train_end")
        run.refresh(scheduled=False)
        if self.trainer.global_step % self._settings.every_n_steps or not self._settings.gradient:
            report(self.trainer, run.species, self.best_fitness)

    def on_fit_end(self) -> None:
        self._fit.call("on_fit_end")

    def teardown(self, stage: str) -> None:
        self._on_all_faces("teardown", stage)
        self._park()
        self._show_best()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [each for each in callbacks if not isinstance(each, _BeforeCheckpoints)]

    # The particles run their own backward passes and clipping.

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        pass

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def _fit(self) -> Run:
        assert self._run is not None, "this hook belongs to Trainer.fit"
        return self._run

    def _finish_batch(self, batch_idx: int) -> None:
        raise NotImplementedError


class _BeforeCheckpoints(Callback):
    """Lightning runs this after the other callbacks but before `ModelCheckpoint`, and the module's hooks after it."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(pl_module, Lifecycle):
            pl_module._finish_batch(batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, Lifecycle):
            pl_module._end("on_validation_end")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            return_freed_memory(trainer.strategy.root_device.type)


def global_seed() -> int | None:
    """What `seed_everything` was given."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)
