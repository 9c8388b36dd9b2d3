"""The reference backend: each particle takes the step that Lightning would take for it alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_particles.data.batches import Batches
from lightning_particles.population.storage import parameters_by_name
from lightning_particles.replica.slots import NOTHING, placed
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import overrides, split_output
from lightning_particles.runtime.trees import fresh
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.pooling import Buckets, trainable
from lightning_particles.vmap import diverged
from lightning_particles.vmap.masks import OneParticle, masks_from

# Watching for edits of weights slows a particle's every operation, so it is done in one batch out of this many.
_WATCH_EVERY = 16
_ZERO_GRAD = Optimizer.zero_grad
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step")


class Loop(Backend):
    """Where the user's code surrounds the update, as under manual optimization, `compute_gradients` takes that too."""

    together = False

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        self._waiting: list[int] = []  # the rows whose gradients are ready for `update`
        self._losses: dict[int, Tensor | None] = {}
        self._begun: dict[int, tuple[Optimizer, Any]] = {}  # each row's optimizer as its step began, and any own `step`

    @masks_from(OneParticle())
    @diverged.finite_input()
    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        particles = self.particles
        outputs: list[dict[str, Any]] = [{} for _ in particles.modules]
        for row in particles.in_order():
            particles.seed_particle(row, "step", particles.trainer.current_epoch, batch_idx)
            particles.proxies[row].strategy.around_update = partial(_around_update, particles, row)
            for optimizer in particles.proxies[row].optimizers[:1]:
                self._begun[row] = optimizer, vars(optimizer).get("step", NOTHING)
            with particles.isolated_call(row, "training_step", watch_weights=batch_idx % _WATCH_EVERY == 0):
                batch = fresh(batches.of(row))
                if particles.is_pooled:
                    outputs[row] = self._member_step(row, batch, batch_idx, will_update)
                elif particles.modules[row].automatic_optimization:
                    outputs[row] = self._automatic_step(row, batch, batch_idx, will_update)
                else:
                    outputs[row] = self._manual_step(row, batch, batch_idx)
            for mark in diverged.take_marks():
                particles.nan_if_dead[particles.team_of[row]] += mark.to(particles.device)
        if (buckets := particles.kept.get(Buckets)) and buckets.failure:
            raise buckets.failure
        self._losses = {row: output.get("loss") for row, output in enumerate(outputs)}
        return self._outcome(outputs)

    def pool_gradients(self) -> None:
        if self.particles.reduction != "buckets":  # those were reduced in the backward pass
            super().pool_gradients()

    def gradients_of(self, team: int) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for row in self.particles.teams[team].rows:
            for name, parameter in parameters_by_name(self.particles.modules[row]).items():
                if parameter.grad is not None:
                    found.setdefault(name, []).append(parameter.grad)
        return found

    def set_gradients(self, team: int, gradients: Mapping[str, Tensor]) -> None:
        for row in self.particles.teams[team].rows:
            for name, parameter in parameters_by_name(self.particles.modules[row]).items():
                parameter.grad = gradients.get(name)

    @masks_from(OneParticle())
    def finish_gradients(self, batch_idx: int) -> Outcome:
        """Every member runs the user's hooks, as every rank does under DDP, but only a lead's gradients count."""
        particles, trainer = self.particles, self.particles.trainer
        surrounds = update_runs_user_code(particles.modules[0], particles.proxies[0].optimizers[0])
        has_hooks = any(overrides(particles.modules[0], hook) for hook in _GRADIENT_HOOKS)
        leads = [team.rows.start for team in particles.teams if team.has_lead]
        for row in particles.in_order() if has_hooks else leads:
            module, strategy, is_lead = particles.modules[row], particles.proxies[row].strategy, particles.is_lead(row)
            strategy.steps_optimizer = is_lead
            if has_hooks or surrounds:
                particles.seed_team(row, "update", trainer.current_epoch, batch_idx)
            with (
                particles.isolated_call(row, "on_before_optimizer_step", watch_weights=batch_idx % _WATCH_EVERY == 0),
                self._as_begun(row) as optimizer,
            ):
                if not is_lead:
                    _copy_gradients(module)
                module.on_after_backward()
                if surrounds:
                    strategy.around_update = partial(_around_update, particles, row)
                    closure = _Once(self._losses.get(row))
                    module.optimizer_step(trainer.current_epoch, batch_idx, strategy.wrapped_optimizers()[0], closure)
                else:
                    strategy.finish_gradients(optimizer)
                    _set_aside_shared_gradients(particles, row)
                    if is_lead:
                        self._waiting.append(row)
        return self._outcome([{} for _ in particles.modules])

    def update(self) -> None:
        particles = self.particles
        rows, self._waiting = self._waiting, []
        for row in rows:
            if particles.skips_step(particles.team_of[row]):
                continue
            try:
                with (
                    self._as_begun(row) as optimizer,
                    particles.searched.applied([optimizer], particles.team_of[row]) as apply,
                ):
                    apply()
                    pytorch.step(optimizer)
            except Exception as error:
                particles.note_error(row, error)

    @contextmanager
    def _as_begun(self, row: int) -> Iterator[Optimizer]:
        """Lightning is inside `optimizer.step` all through a step, so a new optimizer or wrapper acts from the next."""
        current = self.particles.proxies[row].optimizers[0]
        optimizer, step = self._begun.get(row) or (current, vars(current).get("step", NOTHING))
        is_new = vars(optimizer).get("step", NOTHING) is not step
        with placed([((vars(optimizer), "step"), step)] if is_new else []):
            yield optimizer

    def _outcome(self, outputs: list[dict[str, Any]]) -> Outcome:
        return Outcome(Batches(separate=outputs), [proxy.take_entries() for proxy in self.particles.proxies])

    @torch.enable_grad()
    def _member_step(self, row: int, batch: Any, batch_idx: int, will_update: bool) -> dict[str, Any]:
        """The forward and backward pass of a team's member."""
        particles = self.particles
        trainer, module, optimizer = particles.trainer, particles.modules[row], particles.proxies[row].optimizers[0]
        accumulate, buckets = trainer.accumulate_grad_batches, self._buckets(row) if will_update else None
        with buckets.step() if buckets else nullcontext():
            loss, extra = split_output(self._training_step(row, batch, batch_idx))
            if batch_idx % accumulate == 0:
                module.on_before_zero_grad(optimizer)
                if not particles.is_lead(row):
                    module.zero_grad()  # they are the lead's tensors, which a hook may zero in place
                _zero_grad(module, trainer.current_epoch, batch_idx, optimizer)
            if loss is None:
                return {}
            loss = loss / accumulate if accumulate > 1 else loss
            scaled = particles.loss_scales[particles.team_of[row]].scaled(loss) if particles.loss_scales else loss
            module.on_before_backward(scaled)
            module.backward(buckets.watch(scaled) if buckets else scaled)
        return {"loss": loss.detach(), **extra}

    def _buckets(self, row: int) -> Buckets | None:
        particles = self.particles
        world = particles.teams[particles.team_of[row]].world
        if particles.reduction != "buckets" or world.size == 1:
            return None
        module, buckets = particles.modules[row], particles.kept.get(Buckets)
        if not trainable(module):
            return None
        if buckets is None or buckets.trainable.keys() != trainable(module).keys():
            buckets = particles.kept[Buckets] = Buckets(module, world)
        return buckets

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
        elif update_runs_user_code(module, optimizer):
            module.optimizer_step(trainer.current_epoch, batch_idx, proxy.strategy.wrapped_optimizers()[0], closure)
        else:
            closure()
            proxy.strategy.finish_gradients(optimizer)
            _set_aside_shared_gradients(particles, row)
            self._waiting.append(row)
        return result


class _Once:
    """The closure of a team's update. The members' gradients are there already, and cannot be computed again."""

    def __init__(self, loss: Tensor | None) -> None:
        self._loss, self._was_called = loss, False

    def __call__(self) -> Tensor | None:
        if self._was_called:
            raise RuntimeError(
                "The optimizer asked for a second gradient in one step, which a team cannot pool; use rule=PSO() and "
                "no team_size."
            )
        self._was_called = True
        return self._loss


def _copy_gradients(module: Any) -> None:
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def update_runs_user_code(module: Any, optimizer: Optimizer) -> bool:
    """Such code may draw random numbers, edit weights, or call the closure when and as often as it likes."""
    is_stock = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)
    return not is_stock or pytorch.has_step_hooks(optimizer) or overrides(module, "optimizer_step")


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
    optimizers = particles.optimizations[row].optimizers
    with particles.searched.applied(optimizers, particles.team_of[row], optimizer) as apply_values:

        def gradients_final() -> None:
            apply_values()
            _set_aside_shared_gradients(particles, row)

        yield gradients_final


def _set_aside_shared_gradients(particles: Particles, row: int) -> None:
    """The species steps a shared parameter once, so the particle's optimizer must not see its gradient."""
    for name in particles.storage.shared:
        parameter = particles.modules[row].get_parameter(name)
        if parameter.grad is not None and particles.is_lead(row) and not particles.skips_step(particles.team_of[row]):
            if name not in particles.shared_gradients:
                particles.shared_gradients[name] = parameter.new_zeros(len(particles.teams), *parameter.shape)
            particles.shared_gradients[name][particles.team_of[row]] = parameter.grad
        parameter.grad = None
