"""The reference path: each particle takes the step that Lightning would take for it alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_particles.data.batches import Batches
from lightning_particles.runtime.lightning import overrides, split_output
from lightning_particles.runtime.trees import fresh
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.masks import OneParticle, masks_from

# Watching for edits of weights slows a particle's every operation, so it is done in one batch out of this many.
_WATCH_EVERY = 16
_ZERO_GRAD = Optimizer.zero_grad


class Loop(Backend):
    together = False

    @masks_from(OneParticle())
    def step(self, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        particles = self.particles
        outputs: list[dict[str, Any]] = []
        for row, (module, proxy) in enumerate(zip(particles.modules, particles.proxies, strict=True)):
            particles.seed_particle(row, "step", particles.trainer.current_epoch, batch_idx)
            proxy.strategy.around_update = partial(_around_update, particles, row)
            step = _automatic_step if module.automatic_optimization else _manual_step
            outputs.append({})
            with particles.isolated_call(row, "training_step", watch_weights=batch_idx % _WATCH_EVERY == 0):
                outputs[row] = step(particles, row, fresh(batches.of(row)), batch_idx, update)
        return Outcome(Batches(separate=outputs), [proxy.take_entries() for proxy in particles.proxies])


def _training_step(particles: Particles, row: int, batch: Any, batch_idx: int) -> Any:
    with particles.trainer.precision_plugin.train_step_context():
        return particles.training_step(row, batch, batch_idx)


def _manual_step(particles: Particles, row: int, batch: Any, batch_idx: int, update: bool) -> dict[str, Any]:
    output = _training_step(particles, row, batch, batch_idx)
    result = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
    if "loss" in result:
        result["loss"] = result["loss"].detach()
    return result


def _automatic_step(particles: Particles, row: int, batch: Any, batch_idx: int, update: bool) -> dict[str, Any]:
    trainer, module, proxy = particles.trainer, particles.modules[row], particles.proxies[row]
    optimizer, accumulate = proxy.optimizers[0], trainer.accumulate_grad_batches
    result: dict[str, Any] = {}

    def closure() -> Tensor | None:
        if result:
            proxy.take_entries()  # LBFGS calls this again, and the last values count
        loss, extra = split_output(_training_step(particles, row, batch, batch_idx))
        if batch_idx % accumulate == 0:
            module.on_before_zero_grad(optimizer)
            _zero_grad(module, trainer.current_epoch, batch_idx, optimizer)
        if loss is None:
            return None
        loss = loss / accumulate if accumulate > 1 else loss
        proxy.strategy.backward(loss, optimizer)
        result.update(loss=loss.detach(), **extra)
        return result["loss"]

    if update:
        wrapped = proxy.strategy.wrapped_optimizers()[0]
        module.optimizer_step(trainer.current_epoch, batch_idx, wrapped, partial(_with_gradients, closure))
    else:
        _with_gradients(closure)
    return result


def _zero_grad(module: Any, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
    """The stock method does the same, inside wrappers that cost a small model a twentieth of its step."""
    if overrides(module, "optimizer_zero_grad") or getattr(optimizer.zero_grad, "__func__", None) is not _ZERO_GRAD:
        module.optimizer_zero_grad(epoch, batch_idx, optimizer)
        return
    for settings in optimizer.param_groups:
        for parameter in settings["params"]:
            parameter.grad = None


@torch.enable_grad()
def _with_gradients(closure: Callable[[], Tensor | None]) -> Tensor | None:
    return closure()


@contextmanager
def _around_update(particles: Particles, row: int, optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    with particles.searched.applied(particles.optimizations[row].optimizers, row, optimizer) as apply_values:

        def gradients_final() -> None:
            apply_values()
            _set_aside_shared_gradients(particles, row)

        yield gradients_final


def _set_aside_shared_gradients(particles: Particles, row: int) -> None:
    """The species steps a shared parameter once, so the particle's optimizer must not see its gradient."""
    for name in particles.storage.shared:
        parameter = particles.modules[row].get_parameter(name)
        if parameter.grad is not None:
            if name not in particles.shared_gradients:
                particles.shared_gradients[name] = parameter.new_zeros(len(particles), *parameter.shape)
            particles.shared_gradients[name][row] = parameter.grad
            parameter.grad = None
