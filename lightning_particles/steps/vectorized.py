"""The tuned path: the user's step runs once, under vmap, for the whole shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.data.batches import Batches
from lightning_particles.particles.internals import gradient_hooks
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica import attributes
from lightning_particles.replica.seat import Entry
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import LightningModule, overrides, split_output
from lightning_particles.runtime.trees import fresh
from lightning_particles.steps.group import Group
from lightning_particles.steps.path import Outcome, Path
from lightning_particles.steps.snapshot import Snapshot
from lightning_particles.steps.stacked import StackedOptimizer, clip_each
from lightning_particles.vmap.axis import NotVectorizable, reason_for
from lightning_particles.vmap.call import Host

_GRADIENT_HOOKS = (
    *("backward", "on_before_backward", "on_after_backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "on_before_zero_grad", "optimizer_zero_grad"),
)
# A buffer up to this size is backed up in every step. A larger one is backed up if the probe saw it change.
_SMALL_BUFFER = 1 << 14


class Vectorized(Path):
    """The step runs on the first particle's module, with stacked gradients and optimizer state."""

    together = True

    @staticmethod
    def check(module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise NotVectorizable("the model uses manual optimization")
        for hook in _GRADIENT_HOOKS:
            if overrides(module, hook):
                raise NotVectorizable(f"the model overrides {hook}, which needs one particle's gradients")
        for name, layer in module.named_modules():
            if isinstance(layer, nn.RNNBase):
                raise NotVectorizable(f"{name!r} is an {type(layer).__name__}, for which vmap has no rule")

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._module, self._seat = group.modules[0], group.seats[0]
        storage = group.storage
        self._parameters = [dict(module.named_parameters()) for module in group.modules]
        self._check_alike()
        own = self._parameters[0]
        sources = storage.stacked | {name: one.expand(len(group), *one.shape) for name, one in storage.shared.items()}
        self.leaves = {
            name: sources[name].detach().requires_grad_(parameter.requires_grad)
            for name, parameter in own.items()
            if name in sources
        }
        self._buffers = {name: storage.stacked[name] for name, _ in self._module.named_buffers()}
        self._backed_up = [
            stack
            for name, stack in self._buffers.items()
            if name in group.changing_buffers or stack[0].numel() <= _SMALL_BUFFER
        ]
        stepped = {name: leaf for name, leaf in self.leaves.items() if name not in storage.shared}
        optimizers = [each.optimizers[0] for each in group.optimizations]
        self._optimizer = StackedOptimizer(group.modules, optimizers, stepped, group.tuning)
        self._optimized = [name for names in self._optimizer.names_by_group for name in names if name in self.leaves]
        self._take_gradients()
        self._host = Host(
            self._module, len(group), lambda path: [each.get_submodule(path) for each in group.modules], group.device
        )
        self.retune()

    def retune(self) -> None:
        self._optimizer.tune(self.group.tuning)
        self._host.tune(self.group.tuning.attributes)
        self._snapshot = Snapshot(self._module)

    def step(self, batches: Batches, batch_idx: int, update: bool) -> Outcome:
        with self._rolled_back_on_error():
            output, entries, rebound = self._forward(batches, batch_idx)
            self._backward(output, batch_idx)
        for name, value in rebound.items():
            self._buffers[name].copy_(value.detach())
        if update:
            self._update()
        return Outcome(Batches(stacked=output), [entries])

    def flush_metrics(self) -> None:
        self._host.metrics.flush()
        self._host.metrics.end()

    def release(self) -> None:
        self.flush_metrics()
        self._optimizer.give_state()
        schedule = self.group.optimizations[0].schedule_state()
        for optimization in self.group.optimizations[1:]:
            optimization.load_schedule_state(schedule)
        for name, leaf in self.leaves.items():
            if leaf.grad is not None:
                for parameters, gradient in zip(self._parameters, leaf.grad.unbind(), strict=True):
                    parameters[name].grad = gradient

    def _forward(self, batches: Batches, batch_idx: int) -> tuple[dict[str, Any], list[Entry], dict[str, Any]]:
        group, trainer = self.group, self.group.trainer
        moment = ("step", trainer.current_epoch, batch_idx)
        seed_all(derive(group.seed, *moment), group.device)
        rows, entries = stacked(batches), []
        shared = fresh(batches.shared) if rows is None else None

        def step(own: Any) -> list[Any]:
            batch = shared if rows is None else own
            loss, extra = split_output(group.training_step(0, batch, batch_idx))
            entries.extend(self._seat.take_entries())
            return [{} if loss is None else {"loss": loss, **extra}, *(entry.value for entry in entries)]

        with trainer.precision_plugin.train_step_context():
            tensors = self.leaves | self._buffers
            (output, *values), rebound = self._host.call(step, rows, tensors, lambda row: group.key(row, *moment))
        for name, new in rebound.items():
            old = self._buffers.get(name)
            if old is None or new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise NotVectorizable(f"training_step replaces {name!r}")
        if (path := self._snapshot.changed()) is not None:
            raise NotVectorizable(
                f"training_step changes self.{path.rstrip('.')}, of which each particle needs its own"
            )
        return output, [replace(entry, value=value) for entry, value in zip(entries, values, strict=True)], rebound

    def _backward(self, output: dict[str, Any], batch_idx: int) -> None:
        accumulate = self.group.trainer.accumulate_grad_batches
        earlier = [(leaf, leaf.grad) for leaf in self.leaves.values()] if batch_idx % accumulate else []
        for leaf in self.leaves.values():
            leaf.grad = None
        try:
            if "loss" in output:
                loss = output["loss"] / accumulate if accumulate > 1 else output["loss"]
                if loss.numel() != len(self.group):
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
        trainer = self.group.trainer
        if trainer.gradient_clip_val:
            gradients = [each for name in self._optimized if (each := self.leaves[name].grad) is not None]
            clip_each(gradients, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        for name in self.group.storage.shared:
            if (gradient := self.leaves[name].grad) is not None:
                self.group.shared_gradients[name], self.leaves[name].grad = gradient, None
        self._optimizer.step()

    @contextmanager
    def _rolled_back_on_error(self) -> Iterator[None]:
        optimization = self.group.optimizations[0]
        tables = [*optimization.groups, *(vars(config.scheduler) for config in optimization.schedulers)]
        copies, backups = [dict(table) for table in tables], [stack.clone() for stack in self._backed_up]
        try:
            yield
        except Exception as error:
            self._seat.take_entries()
            self._snapshot.restore()
            self._host.metrics.roll_back()
            for stack, backup in zip(self._backed_up, backups, strict=True):
                stack.detach().copy_(backup)
            for table, saved in zip(tables, copies, strict=True):
                table.update(saved)
            reason = reason_for(error, "training_step")
            if self.group.tuning.attributes and not isinstance(error, NotVectorizable):
                reason += f"; under vmap the searched {next(iter(self.group.tuning.attributes))!r} is a tensor"
            raise NotVectorizable(reason) from error
        finally:
            self._host.metrics.end()

    def _check_alike(self) -> None:
        for name, parameter in self._parameters[0].items():
            if gradient_hooks(parameter):
                raise NotVectorizable(f"{name!r} has a gradient hook")
            if any(other[name].requires_grad != parameter.requires_grad for other in self._parameters):
                raise NotVectorizable(f"only some particles train {name!r}")
        first, *others = self.group.optimizations
        if not all(attributes.same(first.settings(), other.settings()) for other in others):
            raise NotVectorizable("the model gave the particles' optimizers different settings")

    def _take_gradients(self) -> None:
        for name, leaf in self.leaves.items():
            gradients = [parameters[name].grad for parameters in self._parameters]
            if self.group.trainer.accumulate_grad_batches > 1 and any(each is not None for each in gradients):
                leaf.grad = torch.stack([torch.zeros_like(leaf[0]) if each is None else each for each in gradients])
            for parameters in self._parameters:
                parameters[name].grad = None


def stacked(batches: Batches) -> Any:
    """A new batch with a particle axis, or None if the batch is shared."""
    if batches.separate is None:
        return None if batches.stacked is None else fresh(batches.stacked)
    flat = [pytorch.tree_flatten(batch) for batch in batches.separate]
    if any(structure != flat[0][1] for _, structure in flat):
        raise NotVectorizable("the particles' batches differ in structure; batches='shared' avoids that")
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return pytorch.tree_unflatten([_stack_leaf(column) for column in columns], flat[0][1])


def _stack_leaf(column: tuple[Any, ...]) -> Any:
    first = column[0]
    if isinstance(first, Tensor) and all(isinstance(each, Tensor) and each.shape == first.shape for each in column):
        return torch.stack(column)
    if isinstance(first, str | int | float | None) and all(attributes.same(first, each) for each in column):
        return first
    what = "tensors of different shapes" if isinstance(first, Tensor) else f"{type(first).__name__} objects"
    raise NotVectorizable(f"the particles' batches hold {what}, which do not stack; batches='shared' avoids that")
