"""The reference path: each particle takes the step that Lightning would take for it alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_particles.data.batches import Batches, fresh
from lightning_particles.steps.group import Cohort, split_output


def loop_step(cohort: Cohort, batches: Batches, batch_idx: int, update: bool) -> list[dict[str, Any]]:
    """Return each particle's output, as `on_train_batch_end` gets it. Without `update`, gradients only accumulate."""
    outputs = []
    for row, (module, seat) in enumerate(zip(cohort.modules, cohort.seats, strict=True)):
        cohort.seed_particle(row, "step", cohort.trainer.current_epoch, batch_idx)
        seat.strategy.around_update = partial(_around_update, cohort, row)
        step = _automatic_step if module.automatic_optimization else _manual_step
        outputs.append(step(cohort, row, fresh(batches.of(row)), batch_idx, update))
    return outputs


def _training_step(cohort: Cohort, row: int, batch: Any, batch_idx: int) -> Any:
    with cohort.trainer.precision_plugin.train_step_context():
        return cohort.modules[row].training_step(*cohort.step_arguments(batch, batch_idx))


def _manual_step(cohort: Cohort, row: int, batch: Any, batch_idx: int, update: bool) -> dict[str, Any]:
    output = _training_step(cohort, row, batch, batch_idx)
    result = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
    if "loss" in result:
        result["loss"] = result["loss"].detach()
    return result


def _automatic_step(cohort: Cohort, row: int, batch: Any, batch_idx: int, update: bool) -> dict[str, Any]:
    trainer, module, seat = cohort.trainer, cohort.modules[row], cohort.seats[row]
    optimizer, accumulate = seat.optimizers[0], trainer.accumulate_grad_batches
    result: dict[str, Any] = {}

    def closure() -> Tensor | None:
        if result:
            seat.take_entries()  # LBFGS calls this again, and the last values count
        loss, extra = split_output(_training_step(cohort, row, batch, batch_idx))
        if batch_idx % accumulate == 0:
            module.on_before_zero_grad(optimizer)
            module.optimizer_zero_grad(trainer.current_epoch, batch_idx, optimizer)
        if loss is None:
            return None
        loss = loss / accumulate if accumulate > 1 else loss
        seat.strategy.backward(loss, optimizer)
        result.update(loss=loss.detach(), **extra)
        return result["loss"]

    if update:
        wrapped = seat.strategy.wrapped_optimizers()[0]
        module.optimizer_step(trainer.current_epoch, batch_idx, wrapped, partial(_with_gradients, closure))
    else:
        _with_gradients(closure)
    return result


@torch.enable_grad()
def _with_gradients(closure: Callable[[], Tensor | None]) -> Tensor | None:
    return closure()


@contextmanager
def _around_update(cohort: Cohort, row: int, optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    with cohort.tuning.applied(optimizer, row) as apply_tuning:

        def gradients_final() -> None:
            apply_tuning()
            _set_aside_shared_gradients(cohort, row)

        yield gradients_final


def _set_aside_shared_gradients(cohort: Cohort, row: int) -> None:
    """The species steps a shared parameter once, so the particle's optimizer must not see its gradient."""
    for name in cohort.storage.shared:
        parameter = cohort.modules[row].get_parameter(name)
        if parameter.grad is not None:
            if name not in cohort.shared_gradients:
                cohort.shared_gradients[name] = parameter.new_zeros(len(cohort), *parameter.shape)
            cohort.shared_gradients[name][row] = parameter.grad
            parameter.grad = None
