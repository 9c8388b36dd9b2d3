"""A few steps of a plain fit on a throw-away model, spread over the length of the real fit, with all its hooks."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_particles.data.sample import spread
from lightning_particles.population.storage import is_inexact, named_tensors
from lightning_particles.population.world import as_real
from lightning_particles.replica import items
from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.replica.state import same_deep
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.runtime.lightning import overrides, split_output, takes_batch_idx
from lightning_particles.search.distributions import is_number
from lightning_particles.search.factory import set_values
from lightning_particles.search.snapshots import ATTRIBUTE, snapshot
from lightning_particles.search.surroundings import TRAINING, VALIDATION, Surroundings, set_stage
from lightning_particles.search.values import RATES, SearchedValues

# A longer fit is sampled, but the hooks of its first epochs all run.
_MOST_BATCHES, _MOST_BATCHES_IF_LARGE, _MOST_EPOCHS = 16, 4, 32
# What stands for a number of epochs or batches that has no limit.
_MANY = 1000
_EPOCHS_OF_A_STREAM = 3
# Up to this size, frozen weights are watched too, since a hook may move them as it does a teacher's.
_SMALL_MODEL = 1 << 24
_SCHEDULER = "a scheduler"
_STARTS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
AT_THE_START, FIRST_EPOCH = "at the start", "in epoch 0"
# What is observed.
LOSS, GRADIENTS, SETTINGS, UPDATE = "the loss", "the gradients", "the optimizer's settings", "the weights"
STATE, SHARED, ERROR = "the model's attributes", "the data or the Trainer", "an error"


@dataclass(frozen=True)
class Observation:
    """`value` is a list of numbers, or a text. `place` says where in the fit it was made."""

    kind: str
    place: str
    value: Any


# Gives the searched values for the model's optimizers as they are now: its own if asked, or else another particle's.
Values = Callable[[Optimization, bool], SearchedValues]


class Rehearsal:
    """Each step starts from the same weights, so that a difference between two runs neither grows nor lasts.

    A particle's values change during a fit, and validation runs with those of the leader. So a run with `values` has
    another particle's in the first batch of each epoch and between epochs, and its own in the batches that are
    observed. If it still agrees with a model that was built with its own, nothing has kept an earlier value.

    Args:
        values: What the package applies to the module. None for one that is built with its values.
        filled: The buffers that searched values fill.
        observes_all: Whether the first batch of an epoch counts too.

    Attributes:
        sets_settings: Whether the model's own code has changed a setting of its optimizer.
    """

    def __init__(
        self,
        surroundings: Surroundings,
        module: Any,
        values: Values | None = None,
        filled: Collection[str] = (),
        observes_all: bool = False,
    ) -> None:
        self._surroundings, self._module = surroundings, module.to(surroundings.device)
        self._values, self._filled, self._observes_all = values, filled, observes_all
        self._validates = VALIDATION in surroundings.batches and overrides(module, "validation_step")
        surroundings.optimize(module)
        self._proxy = module.trainer
        self._searched = SearchedValues()
        self._seen: list[Observation] = []
        self._place = AT_THE_START
        self.sets_settings = False

    def run(self) -> Iterator[Observation]:
        surroundings, module, proxy = self._surroundings, self._module, self._proxy
        loaders, length = surroundings.loaders, surroundings.epoch_length
        vars(proxy).update(current_epoch=0, global_step=0, callback_metrics={}, num_training_batches=length)
        vars(proxy).update(train_dataloader=loaders.get(TRAINING), val_dataloaders=loaders.get(VALIDATION))
        set_stage(proxy, training=True)
        self._shift_weights()
        self._call("on_fit_start")
        self._hold(own=False)
        self._call("on_train_start")
        if not surroundings.gradient:
            self._hold(own=True)
            state = {key: each for key, each in snapshot(module, Optimization()).items() if key[0] == ATTRIBUTE}
            self._observe(STATE, [each for each in state.values() if is_number(each)])
            yield from self._take()
            return
        for epoch, batches in timeline(surroundings)[0].items():
            self._set_clock(epoch, 0)
            self._call("on_train_epoch_start", counts=bool(batches))
            for batch_idx in batches:
                is_first = batch_idx == batches[0] and (len(batches) > 1 or epoch % 2 == 0)
                self._train_batch(epoch, batch_idx, observed=self._observes_all or not is_first)
                yield from self._take()
            if batches and self._validates:
                self._call("validation", self._validate)
            self._call("on_train_epoch_end", counts=bool(batches))
            self._step_schedulers("epoch")
        yield from self._take()

    def _train_batch(self, epoch: int, batch_idx: int, observed: bool) -> None:
        module, strategy = self._module, self._proxy.strategy
        self._set_clock(epoch, batch_idx)
        if not observed:
            self._observe_rates()
        self._hold(own=observed)
        before = {name: each.detach().clone() for name, each in self._watched().items()}
        strategy.steps_optimizer, strategy.around_update = observed, partial(self._around_update, observed)
        self._call("training_step", partial(self._step, epoch, batch_idx, observed))
        with torch.no_grad():
            moved = {name: each for name, each in self._watched().items() if name in before}
            moved = {name: each for name, each in moved.items() if each.shape == before[name].shape}
            if observed:
                self._observe(UPDATE, [_norm(each - before[name].to(each)) for name, each in moved.items()])
            for name, each in moved.items():
                each.copy_(before[name])
        module.zero_grad()
        self._hold(own=False)
        vars(self._proxy)["global_step"] += 1
        self._step_schedulers("step")

    def _observe_rates(self) -> None:
        """One that an epoch's hook has set may last only until a scheduler steps."""
        optimization = self._proxy.optimization
        own = self._values(optimization, True) if self._values else SearchedValues()
        for group in (each for each in optimization.groups if "lr" in each):
            self._observe(SETTINGS, [float((group | own.used(optimization.optimizers, group, 0))["lr"])])

    def _step(self, epoch: int, batch_idx: int, observed: bool) -> None:
        surroundings, module, proxy = self._surroundings, self._module, self._proxy
        if not surroundings.batches:
            raise LookupError("no batch can be read without taking it from the fit")
        batch = surroundings.transferred(module, next(iter(surroundings.batches.values())))
        outputs: dict[str, Any] = {}

        def training_step() -> Any:
            with proxy.precision_plugin.train_step_context():
                return module.training_step(batch, *([batch_idx] if takes_batch_idx(module.training_step) else []))

        def closure() -> Tensor | None:
            loss, extra = split_output(training_step())
            module.on_before_zero_grad(proxy.optimizers[0])
            module.optimizer_zero_grad(epoch, batch_idx, proxy.optimizers[0])
            if loss is not None:
                proxy.strategy.backward(loss, proxy.optimizers[0])
                outputs.update(extra, loss=loss.detach())
            return loss

        module.on_train_batch_start(batch, batch_idx)
        if module.automatic_optimization:
            module.optimizer_step(
                epoch, batch_idx, proxy.strategy.wrapped_optimizers()[0], torch.enable_grad()(closure)
            )
        elif (output := training_step()) is not None:
            outputs.update(output if isinstance(output, Mapping) else {"loss": output})
        module.on_train_batch_end(outputs, batch, batch_idx)
        if observed and "loss" in outputs:
            self._observe(LOSS, [float(outputs["loss"].detach().sum())])

    @contextmanager
    def _around_update(self, observed: bool, optimizer: Optimizer) -> Iterator[Callable[[], None]]:
        if self._values:  # the step may have moved a scheduler
            self._searched = self._values(self._proxy.optimization, observed)
        with self._searched.applied(self._proxy.optimizers, 0, optimizer) as apply_values:

            def gradients_final() -> None:
                apply_values()
                if not observed:
                    return
                self._observe(GRADIENTS, [_norm(each.grad) for each in self._module.parameters()])
                for group in optimizer.param_groups:
                    acting = {key: each for key, each in settings_of(group).items() if key not in RATES[1:]}
                    for _, value, _ in items.walk("", acting):
                        if is_number(value):
                            self._observe(SETTINGS, [float(value)])

            yield gradients_final

    def _validate(self) -> None:
        surroundings, module, proxy = self._surroundings, self._module, self._proxy
        modes = {part: part.training for part in module.modules()}
        arguments = [0] if takes_batch_idx(module.validation_step) else []
        loaders = surroundings.loaders[VALIDATION]
        several = [0] if isinstance(loaders, list | tuple | dict) and len(loaders) > 1 else []
        set_stage(proxy, training=False)
        try:
            with torch.no_grad():
                module.on_validation_model_eval()
                module.on_validation_start()
                module.on_validation_epoch_start()
                batch = surroundings.transferred(module, surroundings.batches[VALIDATION])
                module.on_validation_batch_start(batch, 0, *several)
                with proxy.precision_plugin.val_step_context():
                    output = module.validation_step(batch, *arguments, *several)
                module.on_validation_batch_end(output, batch, 0, *several)
                self._take_logs()
                module.on_validation_epoch_end()
                self._take_logs()
                module.on_validation_end()
        finally:
            set_stage(proxy, training=True)
            for part, mode in modes.items():
                part.training = mode

    def _step_schedulers(self, interval: str) -> None:
        for config in self._proxy.lr_scheduler_configs if self._module.automatic_optimization else ():
            if config.interval == interval:
                metric = 1.0 if config.reduce_on_plateau else None
                self._call(_SCHEDULER, partial(self._module.lr_scheduler_step, config.scheduler, metric), False)

    def _call(self, hook: str, function: Callable[[], Any] | None = None, counts: bool = True) -> None:
        """An error is noted if the call `counts`. One in an epoch without batches may come from just that."""
        proxy = self._proxy
        if function is None and not overrides(self._module, hook):
            return
        before, settings = dict(vars(proxy)), proxy.optimization.settings()
        try:
            with self._surroundings.quietly(), proxy.isolated_call(hook):
                (function or getattr(self._module, hook))()
        except Exception as error:
            if counts:
                self._observe(ERROR, f"{hook} raised {type(error).__name__}: {error}")
        self._take_logs()
        self.sets_settings |= hook != _SCHEDULER and not same_deep(settings, proxy.optimization.settings())
        # Later edits may hang on the loss, and so on every value.
        if hook in _STARTS:
            assigned = {key: each for key, each in vars(proxy).items() if each is not before.get(key) and key[0] != "_"}
            edits = items.walk(hook, assigned | proxy.edits)
            if plain := [(path, each) for path, each, _ in edits if type(each) in SCALARS]:
                self._observe(SHARED, repr(plain))

    def _hold(self, own: bool) -> None:
        if self._values:
            self._searched = searched = self._values(self._proxy.optimization, own)
            set_values(self._module, searched.in_module(0))

    def _set_clock(self, epoch: int, batch_idx: int) -> None:
        step = (epoch * _lengths(self._surroundings)[0] + batch_idx) // self._proxy.accumulate_grad_batches
        is_last = batch_idx == self._surroundings.epoch_length - 1
        vars(self._proxy).update(current_epoch=epoch, global_step=step, is_last_batch=is_last)
        self._place = f"in epoch {epoch}"

    def _watched(self) -> dict[str, Tensor]:
        tensors = {name: each for name, each in named_tensors(self._module) if is_inexact(each)}
        if sum(each.numel() for each in tensors.values()) > _SMALL_MODEL:
            frozen = {name for name, each in self._module.named_parameters() if not each.requires_grad}
            tensors = {name: each for name, each in tensors.items() if name not in frozen}
        return {name: each for name, each in tensors.items() if name not in self._filled}

    @torch.no_grad()
    def _shift_weights(self) -> None:
        """A layer that starts at zero would hide all before it."""
        with self._surroundings.quietly():
            for each in self._module.parameters():
                if each.requires_grad:
                    each.add_(torch.rand_like(each), alpha=0.01)

    def _take_logs(self) -> None:
        """Hooks may read what was logged."""
        for entry in self._proxy.take_entries():
            with suppress(Exception):
                value = torch.as_tensor(0.0 if entry.value is None else entry.value)
                self._proxy.callback_metrics.update({entry.name + end: value for end in ("", "_step", "_epoch")})

    def _observe(self, kind: str, value: Any) -> None:
        self._seen.append(Observation(kind, self._place, value))

    def _take(self) -> list[Observation]:
        seen, self._seen = self._seen, []
        return seen


def timeline(surroundings: Surroundings) -> tuple[dict[int, list[int]], bool]:
    """The batches to run in each epoch, and whether those are all of the fit."""
    length, total = _lengths(surroundings)
    epochs = math.ceil(total / length)
    sizes = [min(length, total - epoch * length) for epoch in range(epochs)]
    most = _MOST_BATCHES_IF_LARGE if surroundings.is_large else _MOST_BATCHES
    if total <= most:
        return {epoch: list(range(size)) for epoch, size in enumerate(sizes)}, length == surroundings.epoch_length
    visited = {0, epochs - 1} if surroundings.is_large else {0, min(1, epochs - 1), epochs // 2, epochs - 1}
    found: dict[int, list[int]] = {}
    for epoch in sorted({*range(min(epochs, _MOST_EPOCHS)), *visited}):
        size, count = sizes[epoch], most // len(visited)
        # The second batch shows a warm-up.
        chosen = (
            {0, min(1, size - 1), *spread(size, count - 1)}
            if count > 2
            else {0, size - 1 if epoch else min(1, size - 1)}
        )
        found[epoch] = sorted(chosen) if epoch in visited else []
    return found, False


def _lengths(surroundings: Surroundings) -> tuple[int, int]:
    """The batches of an epoch, and of the fit. A stream may end at any time, so a short fit has some epochs too."""
    trainer, length, epochs = surroundings.trainer, surroundings.epoch_length, surroundings.length["epoch"]
    batches = surroundings.length["step"] * (trainer.accumulate_grad_batches if trainer.max_steps >= 0 else 1)
    if math.isinf(length):
        length = max(2, min(_MANY, batches / max(1, min(epochs, _EPOCHS_OF_A_STREAM))))
    return int(length), int(max(2, min(batches, int(length) * min(epochs, _MANY))))


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(torch.linalg.vector_norm(as_real(tensor.detach().to_dense()).float()))
