"""The gradient side of one species on one rank: its steps and hooks, on whichever path is right."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_particles.data.batches import Batches
from lightning_particles.population.world import World, as_rows
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization, edits, rebuilt
from lightning_particles.replica.seat import alone, overrides
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.search.tuning import Tuning
from lightning_particles.steps.group import Cohort
from lightning_particles.steps.logs import LOSS, TrainingLog
from lightning_particles.steps.loop import loop_step
from lightning_particles.steps.probe import probe
from lightning_particles.steps.vectorized import VectorizedSteps, check_model
from lightning_particles.vmap.axis import NotVectorizable

# A child of Lightning's logger, so that it is shown and silenced with Lightning's own lines.
console = logging.getLogger("lightning.pytorch.particles")


class Colony:
    """Drives a cohort.

    Args:
        face: The species' module on display. It takes no steps.
        shown: The face's optimizers, which Lightning and callbacks see. Edits to their settings reach the particles.
        total: The size of the species over all ranks.

    Attributes:
        reason: Why the particles are looped over, or None while they can be vectorized.
        sick: Turns NaN for a particle whose loss was not finite.
    """

    def __init__(
        self,
        name: str,
        cohort: Cohort,
        face: LightningModule,
        shown: Optimization,
        total: int,
        world: World,
        log: TrainingLog,
        execution: str,
    ) -> None:
        self.name, self.cohort, self.face, self.shown = name, cohort, face, shown
        self._total, self._world, self._log, self._execution = total, world, log, execution
        self.reason: str | None = None
        self.sick = torch.zeros(len(cohort), device=cohort.device)
        self.shared_optimizer = self._shared_optimizer()
        self._steps: VectorizedSteps | None = None
        self._changing_buffers: frozenset[str] | None = None
        self._shown_settings = shown.settings()
        self._outputs: list[dict[str, Any]] | dict[str, Any] = {}
        if execution == "loop":
            self.fall_back("execution='loop'", quietly=True)
        elif shown.optimizers:
            with self._falling_back(quietly=world.rank > 0):
                check_model(face)

    def fall_back(self, reason: str, quietly: bool = False) -> None:
        """Loop from here on."""
        if self.reason is not None:
            return
        if self._execution == "vectorized":
            raise RuntimeError(
                f"execution='vectorized' cannot run {self.name!r}, because {reason}; use execution='auto'."
            )
        if not quietly:
            console.info(f"Looping over the particles of {self.name!r}, because {reason}.")
        self._release()
        self.reason = reason
        self.cohort.storage.align_rows()

    def agree_on_path(self) -> None:
        """If one rank loops, all do."""
        if self._world.maximum(self.reason is not None):
            self.fall_back("another rank has to", quietly=True)

    def choose_path(self, batches: Batches, batch_idx: int) -> None:
        """Probe on the first batch. All ranks call this."""
        failure = None
        if self.reason is None and len(self.cohort):
            try:
                with alone(self.cohort.trainer):
                    self._changing_buffers = probe(self.cohort, batches, batch_idx)
            except NotVectorizable as error:
                failure = str(error)
        if reason := next(filter(None, self._world.gather_objects(failure)), None):
            self.fall_back(reason, quietly=self._world.rank > 0)

    @contextmanager
    def as_particles(self) -> Iterator[None]:
        """Let the block treat every particle as a whole model, with its own optimizer state, gradients and metrics."""
        self._take_edits()
        self._release()
        yield
        self.cohort.storage.collect()
        self._show_settings()
        if self.reason is None and len(self.cohort) > 1:
            path = attributes.first_difference(self.cohort.modules, self.cohort.tuning.attributes)
            if path is not None:
                self.fall_back(f"the particles differ in self.{path}")

    def tune(self, tuning: Tuning) -> None:
        self.cohort.tune(tuning)
        if self._steps:
            self._steps.retune()

    def call(self, hook: str, moment: tuple[int, ...], arguments: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        """Call a hook of the user's on every particle."""
        results = []
        if overrides(self.face, hook):
            with self.as_particles(), alone(self.cohort.trainer):
                for row, (module, seat) in enumerate(zip(self.cohort.modules, self.cohort.seats, strict=True)):
                    self.cohort.seed_particle(row, hook, *moment)
                    results.append(getattr(module, hook)(*arguments(row)))
                    self._log.add(seat.take_entries(), self.cohort.modules, stepwise="batch" in hook)
        return results

    def train(self, batches: Batches, batch_idx: int, update: bool) -> None:
        """Take one gradient step with every particle. All ranks call this."""
        self._take_edits()
        with alone(self.cohort.trainer):
            losses = (
                self._vectorized_step(batches, batch_idx, update) if self.reason is None and len(self.cohort) else None
            )
            if self.reason is not None:
                losses = self._loop_step(batches, batch_idx, update)
        if losses is not None:
            self.sick.add_(losses, alpha=0)
        self._show_settings()
        if update and self.shared_optimizer:
            self._step_shared(self.shared_optimizer)

    def flush_metrics(self) -> None:
        """Bring the particles' own metric objects up to date."""
        if self._steps:
            self._steps.flush_metrics()

    def output(self, row: int) -> dict[str, Any]:
        """What one particle's last step returned."""
        return self._outputs[row] if isinstance(self._outputs, list) else Batches(stacked=self._outputs).of(row)

    def step_scheduler(self, position: int, metric: Any) -> None:
        self._take_edits()
        with self.as_particles() if overrides(self.face, "lr_scheduler_step") else nullcontext():
            for module, optimization in (
                *zip(self.cohort.modules, self._live(), strict=False),
                (self.face, self.shown),
            ):
                module.lr_scheduler_step(optimization.schedulers[position].scheduler, metric)
            self._show_settings()

    def keep_shown_settings(self) -> None:
        """Leave the edits made so far on display, without passing them to the particles."""
        self._shown_settings = self.shown.settings()

    def _vectorized_step(self, batches: Batches, batch_idx: int, update: bool) -> Tensor | None:
        with self._falling_back():
            if self._steps is None:
                self._steps = VectorizedSteps(self.cohort, self._changing_buffers or frozenset())
            output, entries = self._steps.step(batches, batch_idx, update)
            self._outputs = output
            self._log.add(entries, self.cohort.modules, stepwise=True, rows=len(self.cohort))
            if "loss" in output:
                self._log.put(LOSS, output["loss"], {}, len(self.cohort))
                return output["loss"].reshape(-1)
        return None

    def _loop_step(self, batches: Batches, batch_idx: int, update: bool) -> Tensor | None:
        self._outputs = outputs = loop_step(self.cohort, batches, batch_idx, update)
        for seat in self.cohort.seats:
            self._log.add(seat.take_entries(), self.cohort.modules, stepwise=True)
        rows = [row for row, output in enumerate(outputs) if "loss" in output]
        if not rows:
            return None
        losses = torch.stack([outputs[row]["loss"].mean() for row in rows])
        self._log.put(LOSS, losses, {}, len(rows))
        if len(rows) == len(outputs):
            return losses
        return losses.new_zeros(len(outputs)).index_put_((torch.tensor(rows),), losses)

    @contextmanager
    def _falling_back(self, quietly: bool = False) -> Iterator[None]:
        try:
            yield
        except NotVectorizable as error:
            self.fall_back(str(error), quietly)

    def _release(self) -> None:
        if self._steps:
            self._steps.release()
            self._steps = None

    def _live(self) -> list[Optimization]:
        """While steps are vectorized, the first particle's optimizer and schedulers stand for all."""
        return self.cohort.optimizations[: 1 if self._steps else None]

    def _take_edits(self) -> None:
        """Pass on what a callback or a validation hook did to the settings on display."""
        settings = self.shown.settings()
        if any(changes := edits(self._shown_settings, settings)):
            for optimization in self._live():
                optimization.update(changes)
            self._shown_settings = settings

    def _show_settings(self) -> None:
        if len(self.cohort):
            settings = self.cohort.optimizations[0].settings()
            self.shown.update([{key: value for key, value in each.items() if key != "name"} for each in settings])
        self.keep_shown_settings()

    def _shared_optimizer(self) -> Optimizer | None:
        shared = self.cohort.storage.shared
        if not shared or not self.shown.optimizers:
            return None
        if not self.face.automatic_optimization or isinstance(self.shown.optimizers[0], LBFGS):
            raise ValueError(
                f"{next(iter(shared))!r} is trained once for the species (clone=False), which needs automatic "
                "optimization and one gradient for each step; set clone=True for it, or freeze it."
            )
        return rebuilt(self.shown.optimizers[0], {id(self.face.get_parameter(name)): shared[name] for name in shared})

    def _step_shared(self, optimizer: Optimizer) -> None:
        """One step on the mean gradient of the healthy particles of all ranks."""
        shared, gradients = self.cohort.storage.shared, self.cohort.shared_gradients
        stacks = [
            gradients[name] if name in gradients else tensor.new_zeros(len(self.cohort), *tensor.shape)
            for name, tensor in shared.items()
        ]
        healthy = torch.stack([self.sick.isfinite(), *(as_rows(stack).isfinite().all(1) for stack in stacks)]).all(0)
        used = self._world.all_reduce(torch.tensor([int(name in gradients) for name in shared])).tolist()
        for tensor, mean, count in zip(
            shared.values(), self._world.mean(stacks, healthy, self._total), used, strict=True
        ):
            tensor.grad = mean if count else None
        Optimization([optimizer]).update(self.shown.settings())
        optimizer.step()
        gradients.clear()
