"""The reference backend: each particle takes the step that Lightning would take for it alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_particles.data.batches import Batches
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import overrides, split_output
from lightning_particles.runtime.trees import fresh
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.masks import OneParticle, masks_from

# Watching for edits of weights slows a particle's every operation, so it is done in one batch out of this many.
_WATCH_EVERY = 16
_ZERO_GRAD = Optimizer.zero_grad


class Loop(Backend):
    """Where the user's code surrounds the update, as under manual optimization, `compute_gradients` takes that too."""

    together = False

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        self._waiting: list[int] = []  # the rows whose gradients are ready for `update`

    @masks_from(OneParticle())
    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        particles = self.particles
        outputs: list[dict[str, Any]] = [{} for _ in particles.modules]
        for row, module in enumerate(particles.modules):
            particles.seed_particle(row, "step", particles.trainer.current_epoch, batch_idx)
            particles.proxies[row].strategy.around_update = partial(_around_update, particles, row)
            with particles.isolated_call(row, "training_step", watch_weights=batch_idx % _WATCH_EVERY == 0):
                batch = fresh(batches.of(row))
                if module.automatic_optimization:
                    outputs[row] = self._automatic_step(row, batch, batch_idx, will_update)
                else:
                    outputs[row] = self._manual_step(row, batch, batch_idx)
        return Outcome(Batches(separate=outputs), [proxy.take_entries() for proxy in particles.proxies])

    def update(self) -> None:
        particles = self.particles
        rows, self._waiting = self._waiting, []
        for row in rows:
            optimizers = particles.optimizations[row].optimizers
            try:
                with particles.searched.applied(optimizers, row) as apply_values:
                    apply_values()
                    pytorch.step(optimizers[0])
            except Exception as error:
                particles.note_error(row, error)

    def _training_step(self, row: int, batch: Any, batch_idx: int) -> Any:
        with self.particles.trainer.precision_plugin.train_step_context():
            return self.particles.training_step(row, batch, batch_idx)

    def _manual_step(self, row: int, batch: Any, batch_idx: int) -> dict[str, Any]:
        output = self._training_step(row, batch, batch_idx)
        if output is None:
            return {}
        result = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if "loss" in result:
            result["loss"] = result["loss"].detach()
        return result

    def _automatic_step(self, row: int, batch: Any, batch_idx: int, will_update: bool) -> dict[str, Any]:
        particles = self.particles
        trainer, module, proxy = particles.trainer, particles.modules[row], particles.proxies[row]
        optimizer, accumulate = proxy.optimizers[0], trainer.accumulate_grad_batches
        result: dict[str, Any] = {}

        @torch.enable_grad()
        def closure() -> Tensor | None:
            if result:
                proxy.take_entries()  # LBFGS calls this again, and the last values count
            loss, extra = split_output(self._training_step(row, batch, batch_idx))
            if batch_idx % accumulate == 0:
                module.on_before_zero_grad(optimizer)
                _zero_grad(module, trainer.current_epoch, batch_idx, optimizer)
            if loss is None:
                return None
            loss = loss / accumulate if accumulate > 1 else loss
            proxy.strategy.backward(loss, optimizer)
            result.update(loss=loss.detach(), **extra)
            return result["loss"]

        if not will_update:
            closure()
        elif _update_runs_user_code(module, optimizer):
            module.optimizer_step(trainer.current_epoch, batch_idx, proxy.strategy.wrapped_optimizers()[0], closure)
        else:
            closure()
            proxy.strategy.finish_gradients(optimizer)
            _set_aside_shared_gradients(particles, row)
            self._waiting.append(row)
        return result


def _update_runs_user_code(module: Any, optimizer: Optimizer) -> bool:
    """Such code may draw random numbers, edit weights, or call the closure when and as often as it likes."""
    step = vars(optimizer).get("step")  # a scheduler wraps it
    is_stock = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)
    is_replaced = step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
    return not is_stock or is_replaced or pytorch.has_step_hooks(optimizer) or overrides(module, "optimizer_step")


def _zero_grad(module: Any, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
    """The stock method does the same, inside wrappers that cost a small model a twentieth of its step."""
    if overrides(module, "optimizer_zero_grad") or getattr(optimizer.zero_grad, "__func__", None) is not _ZERO_GRAD:
        module.optimizer_zero_grad(epoch, batch_idx, optimizer)
        return
    for settings in optimizer.param_groups:
        for parameter in settings["params"]:
            parameter.grad = None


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
