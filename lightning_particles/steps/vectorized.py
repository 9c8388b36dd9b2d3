"""The user's step runs once, under vmap, for all the particles of a rank."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.memory import keep_freed_pages
from lightning_particles.replica.attributes import derived
from lightning_particles.replica.loss_scale import scales_losses
from lightning_particles.replica.records import noting_use
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import LightningModule, overrides, split_output
from lightning_particles.runtime.trees import fresh, tensors_in
from lightning_particles.steps.alike import check_alike
from lightning_particles.steps.backend import Backend, Outcome
from lightning_particles.steps.members import Members
from lightning_particles.steps.optimizer_watch import OptimizerWatch
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.stacked import RowOptimizers, StackedOptimizer, needs_rows
from lightning_particles.steps.trial import try_new_calls
from lightning_particles.vmap.batches import stacked
from lightning_particles.vmap.call import BatchedModule, check_unscripted
from lightning_particles.vmap.clipping import clip_each
from lightning_particles.vmap.reasons import NotVectorizable, OutOfMemory, Refused, is_out_of_memory, reason_for
from lightning_particles.vmap.snapshot import Cached, Snapshot, share

_LOOPED_HOOKS = ("backward", "optimizer_step", "configure_gradient_clipping", "optimizer_zero_grad")
_POOLED_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_FOLLOWED_HOOKS = ("on_before_zero_grad", "on_before_backward", *_POOLED_HOOKS)
# What a call returned, what it logged, and the buffers that it rebound.
Result = tuple[dict[str, Any], list[Entry], dict[str, Any]]


class Vectorized(Backend):
    """The step runs on the first particle's module, with stacked gradients and optimizer state."""

    together = True

    @staticmethod
    def check(module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise NotVectorizable("the model uses manual optimization")
        check_unscripted(module)
        for hook in _LOOPED_HOOKS:
            if overrides(module, hook):
                raise NotVectorizable(f"the model overrides {hook}, which needs one particle's gradients")
        for hook in ("on_before_backward", *_POOLED_HOOKS):
            if overrides(module, hook) and scales_losses(module.trainer):
                raise NotVectorizable(f"the model overrides {hook}, which under 16-mixed needs one team's loss scale")

    def __init__(self, particles: Particles) -> None:
        super().__init__(particles)
        if particles.device.type == "cpu":
            keep_freed_pages()
        self._module, self._proxy = particles.modules[0], particles.proxies[0]
        storage = particles.storage
        self._parameters = [dict(module.named_parameters()) for module in particles.modules]
        check_alike(particles, self._parameters)
        own = self._parameters[0]
        count, leads = len(particles.teams), particles.leads
        sources = storage.stacked | {name: one.expand(count, *one.shape) for name, one in storage.shared.items()}
        self.leaves = {
            name: sources[name].detach().requires_grad_(parameter.requires_grad)
            for name, parameter in own.items()
            if name in sources
        }
        self._members = Members(particles)
        self._team_buffers = [name for name, _ in self._module.named_buffers()]
        self._buffers = {name: storage.stacked[name] for name in self._team_buffers} | _stacked_attributes(particles)
        self._is_mean = False  # whether the gradients have been pooled since the last backward pass
        stepped = {name: leaf for name, leaf in self.leaves.items() if name not in storage.shared}
        optimizers = [particles.optimizations[row].optimizers[0] for row in leads]
        # Teams that skip steps after an overflow come to differ in their optimizers' step counts.
        by_rows = needs_rows(optimizers[0], particles.searched) or particles.loss_scales
        kind = RowOptimizers if by_rows else StackedOptimizer
        self._optimizer = kind([particles.modules[row] for row in leads], optimizers, stepped, particles.searched)
        self._optimizer_watch = OptimizerWatch(particles.optimizations[0])
        self._optimized = [name for names in self._optimizer.names_by_group for name in names if name in self.leaves]
        if particles.trainer.accumulate_grad_batches > 1:
            self._members.take_gradients(self.leaves, self._parameters)
        self._stepped = False
        self._cached: list[Cached] = []  # what the latest call left in attributes
        self._running = "training_step"  # the method of the user's that a refusal names
        self._hooks = {name for name in _FOLLOWED_HOOKS if overrides(self._module, name)}
        self._batched_module = BatchedModule(
            self._module,
            len(particles),
            lambda path: [each.get_submodule(path) for each in particles.modules],
            particles.device,
        )
        self.follow_values()

    def follow_values(self) -> None:
        self._optimizer.set_values(self.particles.searched)
        self._batched_module.set_values(self.particles.values_by_particle.attributes)
        self._snapshot = Snapshot(self._module)

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        with self._rolled_back_on_error():
            result = self._differentiate(batches, batch_idx, will_update, shown_index=batch_idx)
            self._try_new_calls(batches, batch_idx)
        return self._finish_step(result, will_update)

    def pool_gradients(self) -> None:
        """The backward pass has summed over the members here."""
        if any(team.world.size > 1 for team in self.particles.teams):
            super().pool_gradients()
        else:
            for leaf in self.leaves.values():
                if leaf.grad is not None:
                    self._members.divide_by_size(leaf.grad)
        self._is_mean = True

    def gradients_of(self, team: int) -> dict[str, list[Tensor]]:
        return {name: [leaf.grad[team]] for name, leaf in self.leaves.items() if leaf.grad is not None}

    def set_gradients(self, team: int, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            leaf = self.leaves[name]
            if leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
            leaf.grad[team] = gradient
        self._is_mean = True

    def finish_gradients(self, batch_idx: int) -> Outcome:
        entries: list[Entry] = []
        if not self._hooks.isdisjoint(_POOLED_HOOKS):
            try:
                entries = self._run_gradient_hooks(batch_idx)
            except OutOfMemory as error:  # only the loop can take over gradients that have been pooled
                raise NotVectorizable(str(error)) from None
        if self._members.has_leads:
            self._clip_and_set_aside()
        return Outcome(Batches(stacked={}), [entries])

    def update(self) -> None:
        if self._members.has_leads:
            self._optimizer.step()

    def call(self, hook: str, given: Sequence[Batches], batch_idx: int, moment: tuple[Any, ...]) -> Outcome:
        module, proxy = self._module, self._proxy
        rows = [stacked(each) for each in given]

        def run(own: Any) -> dict[str, Any]:
            with pytorch.without_function_modes():
                arguments = [
                    fresh(each.shared) if mine is None else mine for each, mine in zip(given, own, strict=True)
                ]
                before = _identities(arguments, rows)
            with proxy.isolated_call(hook):
                answer = getattr(module, hook)(*arguments, batch_idx)
            with pytorch.without_function_modes():
                self.particles.refuse_shared_edits(0, hook)
                if before != _identities(arguments, rows):
                    raise Refused("edits its arguments")
            return {"answer": answer}

        self._running = hook
        try:
            with self._rolled_back_on_error():
                output, entries, rebound = self._run(run, rows, moment)
        finally:
            self._running = "training_step"
        self._keep_edits(rebound)
        return Outcome(Batches(stacked=output), [entries])

    def held_gradients(self) -> set[str]:
        return {name for name, leaf in self.leaves.items() if leaf.grad is not None}

    def flush_metrics(self) -> None:
        self._batched_module.metrics.flush()
        self._batched_module.metrics.end()

    def release(self) -> None:
        self.flush_metrics()
        self._optimizer.give_state()
        self._share_schedule(self.particles.optimizations[1:])
        if self._stepped:
            gradients = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
            self._members.give_gradients(gradients, self._parameters, self._is_mean)

    def _try_new_calls(self, batches: Batches, batch_idx: int) -> None:
        try_new_calls(Vectorized, self.particles, self._batched_module.calls, batches, batch_idx)

    def _finish_step(self, result: Result, update: bool) -> Outcome:
        output, entries, rebound = result
        self._keep_edits(rebound)
        self._note_step()
        if update and not self.particles.is_pooled:
            self._clip_and_set_aside()
        return Outcome(Batches(stacked=output), [entries])

    def _differentiate(self, batches: Batches, batch_idx: int, update: bool, shown_index: Any) -> Result:
        """The user's step gets `shown_index` as its `batch_idx`."""
        particles, trainer = self.particles, self.particles.trainer
        rows = stacked(batches)

        def step(own: Any) -> dict[str, Any]:
            with pytorch.without_function_modes():
                batch = fresh(batches.shared) if rows is None else own
            with trainer.precision_plugin.train_step_context():
                loss, extra = split_output(particles.training_step(0, batch, shown_index))
            loss = self._backward(loss, batch_idx, update)
            return {} if loss is None else {"loss": loss, **extra}

        return self._run(step, rows, ("step", trainer.current_epoch, batch_idx))

    def _run_gradient_hooks(self, batch_idx: int) -> list[Entry]:
        """Each member gets a copy of its team's gradient, and what the lead makes of its copy counts."""
        particles, members = self.particles, self._members

        def run(_: Any) -> dict[str, Any]:
            with self._batched_module.backward():
                pass  # from here on `.grad` may be read
            self._hook("on_after_backward")
            self._hook("on_before_optimizer_step", self._proxy.optimizers[0])
            return {}

        weights = {name: members.repeated(leaf.detach()) for name, leaf in self.leaves.items()}
        for name, leaf in self.leaves.items():
            weights[name].requires_grad_(leaf.requires_grad)
            if leaf.grad is not None:
                weights[name].grad = members.repeated(leaf.grad).clone()
        moment = "update", particles.trainer.current_epoch, batch_idx
        team_keys = [derive(particles.seed, *moment, particles.teams[team].index) for team in particles.team_of]
        with self._rolled_back_on_error():
            _, entries, rebound = self._run(run, None, moment, weights, team_keys.__getitem__)
        self._keep_edits(rebound)
        for name, leaf in self.leaves.items():
            if (edited := weights[name].grad) is not None:
                leaf.grad = members.of_leads(edited)
        return entries

    def _run(
        self,
        function: Callable[[Any], dict[str, Any]],
        rows: Any,
        moment: tuple[Any, ...],
        weights: dict[str, Tensor] | None = None,
        key_of: Callable[[int], int] | None = None,
    ) -> Result:
        """Run the user's code once for all. By default each particle has its team's weights, and its own draws."""
        particles, members = self.particles, self._members
        seed_all(derive(particles.seed, *moment), particles.device)
        entries: list[Entry] = []

        def step(own: Any) -> list[Any]:
            result, logged = function(own), self._proxy.take_entries()
            entries.extend(replace(entry, value=None) for entry in logged)
            return [result, *(entry.value for entry in logged)]

        buffers = {name: stack.detach() for name, stack in self._buffers.items()}
        tensors = weights or self.leaves
        for_all: dict[str, Tensor] = {}
        if members.any_followers:
            # Each member may edit its own copy of the buffers.
            buffers |= {name: members.repeated(buffers[name]).clone() for name in self._team_buffers}
            self._batched_module.forget_agreement()
            if weights is None:
                tensors, for_all = members.weights(self.leaves)
        with self._optimizer_watch.watching(), noting_use(self._module, particles.differing) as used:
            (output, *values), rebound = self._batched_module.call(
                step, rows, tensors | buffers, key_of or (lambda row: particles.key(row, *moment)), for_all
            )
        if used:
            raise NotVectorizable(f"the particles differ in self.{used[0]}")
        for name, new in rebound.items():
            old = buffers.get(name)
            if old is None or new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise NotVectorizable(f"training_step replaces {name!r}")
        if members.any_followers:
            edited: dict[str, Any] = {name: rebound.pop(name, buffers[name]) for name in self._team_buffers}
            if members.has_leads:
                rebound |= {name: members.of_leads(each) for name, each in edited.items()}
        path = self._snapshot.changed()
        kept_rows = self._batched_module.kept_rows
        self._cached = [] if path is None or kept_rows else self._snapshot.only_cached()
        if kept_rows or (path is not None and not self._cached):
            what = "its module" if path is None else "self" + ("" if path.startswith("'") else ".") + path
            raise Refused(f"changes {what}, of which each particle needs its own", "use a buffer or a metric")
        return output, [replace(entry, value=value) for entry, value in zip(entries, values, strict=True)], rebound

    def _keep_edits(self, rebound: dict[str, Tensor]) -> None:
        if self._cached:
            share(self._cached, self.particles.modules[1:])
            self._cached, self._snapshot = [], Snapshot(self._module)
        # One buffer may have been rebound to another's old value.
        for name, value in [(name, value.detach().clone()) for name, value in rebound.items()]:
            self._buffers[name].copy_(value)

    def _backward(self, loss: Tensor | None, batch_idx: int, update: bool) -> Tensor | None:
        """Runs under vmap, with the model's hooks in Lightning's order. Returns the loss as Lightning reports it."""
        accumulate, optimizer = self.particles.trainer.accumulate_grad_batches, self._proxy.optimizers[0]
        if batch_idx % accumulate == 0:
            self._hook("on_before_zero_grad", optimizer)
        if loss is not None:
            loss = loss / accumulate if accumulate > 1 else loss
            self._hook("on_before_backward", loss)
        with self._batched_module.backward() as axis:
            axis.edits.check_reads(loss)
            earlier = [(leaf, leaf.grad) for leaf in self.leaves.values()] if batch_idx % accumulate else []
            for leaf in self.leaves.values():
                leaf.grad = None
            if loss is not None:
                if loss.numel() != 1:
                    raise Refused("returns a loss that is no scalar")
                losses, loss = axis.unwrap(loss), loss.detach()
                with pytorch.outside_vmap():
                    losses.backward(self._loss_scales(losses))
                    _part_gradients(self.leaves.values())
            # The earlier gradients stay as they are, for a rollback.
            for leaf, gradient in earlier:
                if gradient is not None:
                    leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad.add_(gradient)
        if self.particles.is_pooled:
            return loss
        if loss is not None:
            self._hook("on_after_backward")
        if update:
            self._hook("on_before_optimizer_step", optimizer)
        return loss

    def _hook(self, name: str, *args: Any) -> None:
        if name in self._hooks:
            self._running = name
            with self._proxy.isolated_call(name):
                getattr(self._module, name)(*args)
            self.particles.refuse_shared_edits(0, name)
            self._running = "training_step"

    def _loss_scales(self, losses: Tensor) -> Tensor:
        if not (scales := self.particles.loss_scales):
            return torch.ones_like(losses)
        values = torch.tensor([scales[team].value for team in self.particles.team_of], dtype=torch.float32)
        return values.to(losses).view_as(losses)

    def _unscale(self) -> None:
        particles = self.particles
        assert isinstance(self._optimizer, RowOptimizers)
        stacks = [each for name in self._optimized if (each := self.leaves[name].grad) is not None]
        for team, scale in enumerate(particles.loss_scales):
            scale.unscale(stack[team] for stack in stacks)
            scale.update()
        self._optimizer.skipped = [team for team in range(len(particles.teams)) if particles.skips_step(team)]
        for leaf in (self.leaves[name] for name in particles.storage.shared):
            if len(self._optimizer.skipped) == len(particles.teams):
                leaf.grad = None
            elif leaf.grad is not None and self._optimizer.skipped:
                leaf.grad[self._optimizer.skipped] = 0

    def _clip_and_set_aside(self) -> None:
        trainer = self.particles.trainer
        if self.particles.loss_scales:
            self._unscale()
        if trainer.gradient_clip_val:
            gradients = [each for name in self._optimized if (each := self.leaves[name].grad) is not None]
            clip_each(gradients, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        self._set_aside_shared_gradients()

    def _set_aside_shared_gradients(self) -> None:
        for name in self.particles.storage.shared:
            if (gradient := self.leaves[name].grad) is not None:
                self.particles.shared_gradients[name], self.leaves[name].grad = gradient, None

    def _note_step(self) -> None:
        """From the first step on, the gradients are here and not with the particles."""
        self._is_mean = False
        if not self._stepped:
            self._stepped = True
            self._members.give_gradients(dict.fromkeys(self.leaves), self._parameters, is_mean=False)

    @contextmanager
    def _rolled_back_on_error(self) -> Iterator[Callable[[], None]]:
        """The block gets a function with which it can also take its step back itself."""
        if self._snapshot.has_objects and self._snapshot.changed() is not None:
            self._snapshot = Snapshot(self._module)
        restore_optimizer, gradients = self._optimizer_watch.save(), [leaf.grad for leaf in self.leaves.values()]

        def roll_back() -> None:
            self._proxy.take_entries()
            self._batched_module.roll_back()
            self._snapshot.restore()
            self._cached = []
            for leaf, gradient in zip(self.leaves.values(), gradients, strict=True):
                leaf.grad = gradient
            restore_optimizer()

        try:
            yield roll_back
        except Exception as error:
            roll_back()
            if is_out_of_memory(error):
                raise OutOfMemory(f"{self._running} runs out of memory under vmap") from None
            reason = reason_for(error, self._running, getattr(self._module, self._running))
            if self.particles.searched.attributes and (error.__cause__ or not isinstance(error, NotVectorizable)):
                reason += f"; under vmap the searched {next(iter(self.particles.searched.attributes))!r} is a tensor"
            raise NotVectorizable(reason) from error
        finally:
            self._batched_module.end()


def _stacked_attributes(particles: Particles) -> dict[str, Tensor]:
    """What the step derives from weights and leaves in an attribute becomes a row of a stack, as a buffer is."""
    stacks = {}
    for path, (_, key) in derived(particles.modules[0]).items():
        holders = [vars(module.get_submodule(path.rpartition(".")[0])) for module in particles.modules]
        stacks[path] = torch.stack([holder[key].detach().to(particles.device) for holder in holders])
        for holder, row in zip(holders, stacks[path], strict=True):
            holder[key] = row.data
    return stacks


def _part_gradients(leaves: Iterable[Tensor]) -> None:
    """Autograd may give two leaves views of one gradient, which clipping or accumulation would then edit twice."""
    seen = set()
    for leaf in leaves:
        if (gradient := leaf.grad) is not None:
            if gradient.is_sparse:
                raise Refused("gives a sparse gradient", "use sparse=False")
            if gradient.data_ptr() in seen:
                leaf.grad = gradient.clone()
            seen.add(gradient.data_ptr())


def _identities(*trees: Any) -> list[tuple[int, int]]:
    """Changes when a tensor in them is edited, replaced or removed."""
    return [(id(tensor), pytorch.version(tensor)) for tensor in tensors_in(trees)]
