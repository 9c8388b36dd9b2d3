"""The tuned path: the user's step runs once, under vmap, for the whole shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.data.batches import Batches, fresh
from lightning_particles.particles.internals import gradient_hooks
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica import attributes
from lightning_particles.replica.seat import Entry, overrides
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.steps.group import Cohort, split_output
from lightning_particles.steps.stacked import StackedOptimizer, clip_each
from lightning_particles.vmap.axis import (
    Level,
    NotVectorizable,
    Slot,
    particle_axis,
    placed,
    placements,
    reason_for,
    tensor_slots,
)
from lightning_particles.vmap.draws import KeyedDraws
from lightning_particles.vmap.lowering import Lowering
from lightning_particles.vmap.metrics import MetricRouter

_GRADIENT_HOOKS = (
    *("backward", "on_before_backward", "on_after_backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "on_before_zero_grad", "optimizer_zero_grad"),
)
# A buffer up to this size is backed up in every step. A larger one is backed up if the probe saw it change.
_SMALL_BUFFER = 1 << 14


def check_model(module: LightningModule) -> None:
    """Raise NotVectorizable for what can be told without running a step."""
    if not module.automatic_optimization:
        raise NotVectorizable("the model uses manual optimization")
    for hook in _GRADIENT_HOOKS:
        if overrides(module, hook):
            raise NotVectorizable(f"the model overrides {hook}, which needs one particle's gradients")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.RNNBase):
            raise NotVectorizable(f"{name!r} is an {type(layer).__name__}, for which vmap has no rule")


@contextmanager
def batched(
    slots: Mapping[str, list[Slot]],
    stacked: Mapping[str, Tensor],
    tuned: list[tuple[Slot, Tensor]],
    router: MetricRouter,
    size: int,
) -> Iterator[tuple[Level, dict[str, Tensor]]]:
    """Make the module that has these slots stand for all particles. Yields the level and its tensors."""
    with particle_axis(size) as level:
        values = {name: level.wrap(tensor) for name, tensor in stacked.items()}
        searched = [(slot, level.wrap(column)) for slot, column in tuned]
        with placed([*placements(slots, values), *searched, *router.begin(level)]):
            yield level, values


def tuned_slots(
    module: nn.Module, values: Mapping[str, list[float]], device: torch.device
) -> list[tuple[Slot, Tensor]]:
    """Where the searched attributes are, each with the column of the particles' values."""
    holders = attributes.holders(module) if values else {}
    paths = {path: path.rpartition(".") for path in values}
    return [
        ((holders[prefix + dot], key), torch.tensor(values[path], device=device))
        for path, (prefix, dot, key) in paths.items()
    ]


class VectorizedSteps:
    """Holds the cohort's gradients and optimizer state in stacked form, until `release` hands them back.

    The first particle's module is the host on which the step runs. Creating this raises NotVectorizable, and changes
    nothing, if the particles differ in anything that the host cannot stand for.
    """

    def __init__(self, cohort: Cohort, changing_buffers: frozenset[str]) -> None:
        self._cohort, self._host, self._seat = cohort, cohort.modules[0], cohort.seats[0]
        storage = cohort.storage
        self._parameters = [dict(module.named_parameters()) for module in cohort.modules]
        self._check_alike()
        own = self._parameters[0]
        sources = storage.stacked | {name: one.expand(len(cohort), *one.shape) for name, one in storage.shared.items()}
        self.leaves = {
            name: sources[name].detach().requires_grad_(parameter.requires_grad)
            for name, parameter in own.items()
            if name in sources
        }
        self._buffers = {name: storage.stacked[name] for name, _ in self._host.named_buffers()}
        self._backed_up = [
            stack
            for name, stack in self._buffers.items()
            if name in changing_buffers or stack[0].numel() <= _SMALL_BUFFER
        ]
        stepped = {name: leaf for name, leaf in self.leaves.items() if name not in storage.shared}
        optimizers = [each.optimizers[0] for each in cohort.optimizations]
        self._optimizer = StackedOptimizer(cohort.modules, optimizers, stepped, cohort.tuning)
        self._optimized = [name for names in self._optimizer.names_by_group for name in names if name in self.leaves]
        self._take_gradients()
        self._slots = tensor_slots(self._host)
        self._router = MetricRouter(self._host, lambda path: [each.get_submodule(path) for each in cohort.modules])
        self.retune()

    def retune(self) -> None:
        """Follow a change of the cohort's searched values."""
        self._optimizer.tune(self._cohort.tuning)
        self._tuned = tuned_slots(self._host, self._cohort.tuning.attributes, self._cohort.device)
        self._snapshot = attributes.Snapshot(self._host)

    def step(self, batches: Batches, batch_idx: int, update: bool) -> tuple[dict[str, Any], list[Entry]]:
        """Return the output and the log entries, with a particle axis. NotVectorizable means that nothing changed."""
        with self._rolled_back_on_error():
            output, entries, rebound = self._forward(batches, batch_idx)
            self._backward(output, batch_idx)
        for name, value in rebound.items():
            self._buffers[name].copy_(value.detach())
        if update:
            self._update()
        return output, entries

    def flush_metrics(self) -> None:
        self._router.flush()
        self._router.end()

    def release(self) -> None:
        """Hand everything back to the particles. This object is spent afterwards."""
        self.flush_metrics()
        self._optimizer.give_state()
        schedule = self._cohort.optimizations[0].schedule_state()
        for optimization in self._cohort.optimizations[1:]:
            optimization.load_schedule_state(schedule)
        for name, leaf in self.leaves.items():
            if leaf.grad is not None:
                for parameters, gradient in zip(self._parameters, leaf.grad.unbind(), strict=True):
                    parameters[name].grad = gradient

    def _forward(self, batches: Batches, batch_idx: int) -> tuple[dict[str, Any], list[Entry], dict[str, Tensor]]:
        cohort, trainer = self._cohort, self._cohort.trainer
        moment = ("step", trainer.current_epoch, batch_idx)
        seed_all(derive(cohort.seed, *moment), cohort.device)
        draws = KeyedDraws(lambda row: cohort.key(row, *moment), len(cohort), cohort.device)
        stacked = batches.stack()
        batch = fresh(batches.shared) if stacked is None else None
        tensors = self.leaves | self._buffers
        with (
            trainer.precision_plugin.train_step_context(),
            batched(self._slots, tensors, self._tuned, self._router, len(cohort)) as (level, values),
        ):
            arguments = cohort.step_arguments(batch if stacked is None else level.wrap_all(stacked), batch_idx)
            with Lowering(level, draws):
                returned = self._host.training_step(*arguments)
            loss, extra = split_output(returned)
            output = {} if loss is None else {"loss": level.unwrap(loss), **(extra and level.unwrap_all(extra))}
            entries = [replace(entry, value=level.unwrap_all(entry.value)) for entry in self._seat.take_entries()]
            rebound = self._rebound_buffers(level, values)
        draws.check_none_escaped()
        if (path := self._snapshot.changed()) is not None:
            raise NotVectorizable(
                f"training_step changes self.{path.rstrip('.')}, of which each particle needs its own"
            )
        return output, entries, rebound

    def _rebound_buffers(self, level: Level, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rebound = {}
        for name, value in values.items():
            for table, key in self._slots[name]:
                if (new := table[key]) is not value:
                    if name not in self._buffers or new is None or (new.shape, new.dtype) != (value.shape, value.dtype):
                        raise NotVectorizable(f"training_step replaces {name!r}")
                    rebound[name] = level.unwrap(new)
        return rebound

    def _backward(self, output: dict[str, Any], batch_idx: int) -> None:
        accumulate = self._cohort.trainer.accumulate_grad_batches
        earlier = [(leaf, leaf.grad) for leaf in self.leaves.values()] if batch_idx % accumulate else []
        for leaf in self.leaves.values():
            leaf.grad = None
        try:
            if "loss" in output:
                loss = output["loss"] / accumulate if accumulate > 1 else output["loss"]
                if loss.numel() != len(self._cohort):
                    raise NotVectorizable("training_step returns a loss that is no scalar")
                output["loss"] = loss.detach()
                loss.backward(torch.ones_like(loss))
            for name, parameter in self._parameters[0].items():
                if parameter.grad is not None:
                    raise NotVectorizable(
                        f"training_step reaches {name!r} through a list or closure, not as an attribute"
                    )
        except Exception:
            for tensor in (*self.leaves.values(), *self._parameters[0].values()):
                tensor.grad = None
            raise
        finally:
            for leaf, gradient in earlier:
                if gradient is not None:
                    leaf.grad = gradient if leaf.grad is None else gradient.add_(leaf.grad)

    def _update(self) -> None:
        trainer = self._cohort.trainer
        if trainer.gradient_clip_val:
            gradients = [each for name in self._optimized if (each := self.leaves[name].grad) is not None]
            clip_each(gradients, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        for name in self._cohort.storage.shared:
            if (gradient := self.leaves[name].grad) is not None:
                self._cohort.shared_gradients[name], self.leaves[name].grad = gradient, None
        self._optimizer.step()

    @contextmanager
    def _rolled_back_on_error(self) -> Iterator[None]:
        optimization = self._cohort.optimizations[0]
        tables = [*optimization.groups, *(vars(config.scheduler) for config in optimization.schedulers)]
        copies, backups = [dict(table) for table in tables], [stack.clone() for stack in self._backed_up]
        try:
            yield
        except Exception as error:
            self._seat.take_entries()
            self._snapshot.restore()
            self._router.roll_back()
            for stack, backup in zip(self._backed_up, backups, strict=True):
                stack.detach().copy_(backup)
            for table, saved in zip(tables, copies, strict=True):
                table.update(saved)
            reason = reason_for(error, "training_step")
            if self._tuned and not isinstance(error, NotVectorizable):
                reason += f"; under vmap the searched {next(iter(self._cohort.tuning.attributes))!r} is a tensor"
            raise NotVectorizable(reason) from error
        finally:
            self._router.end()

    def _check_alike(self) -> None:
        for name, parameter in self._parameters[0].items():
            if gradient_hooks(parameter):
                raise NotVectorizable(f"{name!r} has a gradient hook")
            if any(other[name].requires_grad != parameter.requires_grad for other in self._parameters):
                raise NotVectorizable(f"only some particles train {name!r}")
        first, *others = self._cohort.optimizations
        if not all(attributes.same(first.settings(), other.settings()) for other in others):
            raise NotVectorizable("the model gave the particles' optimizers different settings")

    def _take_gradients(self) -> None:
        for name, leaf in self.leaves.items():
            gradients = [parameters[name].grad for parameters in self._parameters]
            if self._cohort.trainer.accumulate_grad_batches > 1 and any(each is not None for each in gradients):
                leaf.grad = torch.stack([torch.zeros_like(leaf[0]) if each is None else each for each in gradients])
            for parameters in self._parameters:
                parameters[name].grad = None
