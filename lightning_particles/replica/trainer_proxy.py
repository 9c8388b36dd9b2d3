"""What a copy of the user's module finds around it: a Trainer in which it is the only model, on the only rank."""

import copy
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available

from lightning_particles.particles import copy_module
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.shared_numbers import SharedNumbers
from lightning_particles.replica.shared_objects import Edits, OfOneCopy, SharedObjects
from lightning_particles.replica.slots import placed
from lightning_particles.runtime import lightning, pytorch
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import (
    DummyLogger,
    LightningModule,
    LightningOptimizer,
    Trainer,
    overrides,
)
from lightning_particles.runtime.namespaces import CALLBACKS, MODULES, OLD, both, namespace_of
from lightning_particles.runtime.patches import as_rank_zero, never_distributed, noting_attributes

_LOG_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "batch_size", "metric_attribute", "rank_zero_only"),
)
# The swarm makes values equal on all ranks itself, and syncing them again would count them once for each rank.
_DROPPED_OPTIONS = {"enable_graph", "sync_dist", "sync_dist_group", "metric_attribute", "rank_zero_only"}
_SHARED_OBJECTS = frozenset({"datamodule", "train_dataloader", "callbacks", "fit_loop"})
_OPTIMIZATION = {"optimizers": "optimizers", "lr_scheduler_configs": "schedulers"}
_LOADING = ContextVar("loading", default=False)
# The ids of the Trainer's callbacks that serve as one particle's own, and so are not shared.
CALLBACKS_OF_A_PARTICLE: set[int] = set()
_WARNED: WeakKeyDictionary[Trainer, set[str]] = WeakKeyDictionary()


@dataclass
class Entry:
    """One call of `self.log`. For a metric object, `value` is its result on the last batch, if it has one."""

    name: str
    value: Any
    options: dict[str, Any]
    metric: Metric | None = None
    metric_path: str | None = None


class _WithFolders:
    """Code on every rank of DDP may ask a logger where it writes."""

    def __init__(self, real: Any) -> None:
        super().__init__()
        self._real = real

    name, version, log_dir, save_dir, root_dir = (
        property(attrgetter(f"_real.{each}")) for each in ("name", "version", "log_dir", "save_dir", "root_dir")
    )


_SILENT_LOGGERS = [type("DummyLogger", (_WithFolders, kind), {}) for kind in both(DummyLogger)]


class TrainerProxy(OfOneCopy):
    """The `self.trainer` of one copy. What it does not define comes from the real Trainer.

    Args:
        trainer: The real Trainer.
        module: The copy, which this attaches itself to.
        is_rank_zero: Whether the copy gets the real loggers and counts as global rank zero.
        optimization: Makes the copy's optimizers when it first asks for them, if none were assigned.
        trial: Whether assignments such as `should_stop` are kept from the real Trainer.

    Attributes:
        edits: What the copy's latest isolated call did to its shared objects, before that was undone.
        numbers: Those outside the copy that its isolated calls have set.
        own_callbacks: The copy's own instances of those callbacks that every particle runs, by key.
        species: The name of a particle's.
        fold: In a cross-validation, the one whose rows the copy finds in `train_dataloader`.
    """

    world_size = num_devices = num_nodes = 1
    node_rank = fold = 0
    species = ""
    _step_edits: bool | None = None  # whether a step has edited the shared objects, once there has been one
    _OWN = frozenset(
        {"optimization", "publish", "entries", "edits", "fold", "species", "is_global_zero", "_in_call", "_watch"}
    )

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        is_rank_zero: bool,
        optimization: Callable[[LightningModule], Optimization] | None = None,
        trial: bool = False,
    ) -> None:
        self.entries: list[Entry] = []
        self.publish: Callable[[Entry], None] = self.entries.append
        # `__setattr__` would pass these on to the real Trainer.
        vars(self).update(real=trainer, model=module, lightning_module=module, is_global_zero=is_rank_zero)
        vars(self).update(strategy=SoloStrategy(self), _trial=trial, _make_optimization=optimization, own_callbacks={})
        vars(self)["numbers"] = SharedNumbers(type(module), trainer)
        self.edits: Edits = {}
        self._in_call = False
        self._watch: SharedObjects | None = None
        for part in _lightning_modules(module):
            vars(part).update({lightning.TRAINER: self, "log": self.log})

    def __getattr__(self, name: str) -> Any:
        if name == "real":
            raise AttributeError(name)
        if name in _SHARED_OBJECTS:
            self._begin_watch()
        value = getattr(self.real, name)
        return value.of_fold(self.fold) if name == "train_dataloader" and hasattr(type(value), "of_fold") else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIMIZATION:
            if pytorch.transform_level() is not None:
                raise RuntimeError("optimizers cannot be replaced under vmap")
            setattr(self.optimization, _OPTIMIZATION[name], list(value))
        elif name in self._OWN or self._trial:
            vars(self)[name] = value
        else:
            setattr(self.real, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainerProxy":
        """A copy of the module, such as a callback makes for an average, reaches this through its `log`."""
        return self

    @property
    def global_rank(self) -> int:
        """1 for all copies but one, so that only that one prints. 0 while data loads, so that none shards it."""
        return 0 if self.is_global_zero or _LOADING.get() else 1

    local_rank = global_rank

    @property
    def loggers(self) -> list[Any]:
        if (self.is_global_zero and "_is_silenced" not in vars(self)) or not self.real.loggers:
            return self.real.loggers
        return [_SILENT_LOGGERS[namespace_of(self.real) == OLD](self.real.logger)]

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @property
    def in_call(self) -> bool:
        return self._in_call

    @contextmanager
    def isolated_call(self, hook: str) -> Iterator[None]:
        """Run user code that other copies run too. Its edits of shared objects are undone, and left in `edits`."""
        self._in_call = True
        self.edits = {}
        self._watch, is_step = None, hook == "training_step"
        try:
            with (
                as_rank_zero(self.is_global_zero),
                self._watching_held_data(is_step and self._step_edits is False),
                self.numbers.kept_apart(self._trial),
            ):
                yield
        finally:
            watch = self._watch
            self._watch = None
            self._in_call = False
            self.edits, stuck = watch.undo() if watch else ({}, None)
        if is_step and not self._step_edits:
            vars(self)["_step_edits"] = bool(self.edits or stuck)
        if stuck:
            self._warn_of_repeats(hook, f"edits the large {'.'.join(map(str, stuck))} in place")

    @contextmanager
    def silenced(self, validating: bool = False, is_rank_zero: bool = False) -> Iterator[None]:
        """Silence the copy for the block. With `validating`, it also finds a Trainer in that stage."""
        values = {"is_global_zero": is_rank_zero, "_is_silenced": True}
        if validating:
            values |= {"training": False, "validating": True, "evaluating": True}
        with placed(((vars(self), key), value) for key, value in values.items()):
            yield

    def shared_objects(self) -> SharedObjects:
        real = self.real
        loader = real.train_dataloader
        own = {
            place: each
            for place, each in enumerate(real.callbacks)
            if not type(each).__module__.startswith(FRAMEWORKS) and id(each) not in CALLBACKS_OF_A_PARTICLE
        }
        roots = {"datamodule": real.datamodule, "train_dataloader": getattr(loader, "loader", loader), "callbacks": own}
        return SharedObjects(roots | self._shared_data())

    def _shared_data(self) -> dict[str, Any]:
        held = vars(self.model).items()
        shared = (Dataset, DataLoader, *CALLBACKS)
        return {key: each for key, each in held if isinstance(each, shared) and id(each) not in CALLBACKS_OF_A_PARTICLE}

    def _watching_held_data(self, lazily: bool) -> AbstractContextManager[None]:
        """A watch can take as long as a small step. `lazily`, it begins only if the module reaches for its data."""
        held = self._shared_data()
        if held and lazily:
            return noting_attributes(((self.model, name) for name in held), lambda name: self._begin_watch())
        if held:
            self._begin_watch()
        return nullcontext()

    def _begin_watch(self) -> None:
        if self._in_call and self._watch is None:
            self._watch = self.shared_objects()

    def _warn_of_repeats(self, hook: str, what: str) -> None:
        warned = _WARNED.setdefault(self.real, set())
        if hook not in warned:
            warned.add(hook)
            warnings.warn(
                f"{type(self.model).__name__}.{hook} {what}, and a swarm runs it on many copies of the model. To do "
                "that once, put it under `if self.trainer.is_global_zero:`, or into a Callback.",
                stacklevel=1,
            )

    @cached_property
    def optimization(self) -> Optimization:
        if self._make_optimization is None:
            return Optimization()
        self.optimization = Optimization()  # `configure_optimizers` may itself ask for them
        return self._make_optimization(self.model)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.optimization.optimizers

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self.optimization.schedulers

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "The model called trainer.save_checkpoint, which every particle would repeat; call it from a Callback."
        )

    def take_entries(self) -> list[Entry]:
        entries = self.entries.copy()
        self.entries.clear()
        return entries

    @torch.compiler.disable
    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if unknown := kwargs.keys() - _LOG_OPTIONS:
            raise TypeError(f"self.log() got the unexpected keyword argument {min(unknown)!r}.")
        given = dict(zip(_LOG_OPTIONS, args, strict=False)) | kwargs
        options = {key: option for key, option in given.items() if key not in _DROPPED_OPTIONS}
        if isinstance(value, Metric):
            path = next((path for path, part in self.model.named_modules() if part is value), None)
            if path is None:
                raise ValueError(f"self.log({name!r}, ...) got a metric that is no submodule; assign it to self.")
            self.publish(Entry(name, vars(value)[pytorch.FORWARD_CACHE], options, value, path))
        elif isinstance(value, Tensor) and value.numel() == 1:
            self.publish(Entry(name, value.detach().clone(), options))
        elif isinstance(value, numbers.Real):
            self.publish(Entry(name, float(value), options))
        else:
            raise ValueError(
                f"self.log({name!r}, ...) needs a number, a one-element tensor or a metric, got {value!r}."
            )


class SoloStrategy:
    """The `self.trainer.strategy` of one copy: no collectives, and the copy's own optimization hooks."""

    world_size = 1

    def __init__(self, proxy: TrainerProxy) -> None:
        self.proxy = proxy
        self.model = self.lightning_module = proxy.model
        self._steps = 0
        self.is_updating = False  # whether the optimizer's own code is running
        self.next_clipping: float | None = None  # what a callback has set for this update
        self.steps_optimizer = True  # in a team, only one member does
        # Wraps each update. It yields a function to call once the gradients are final.
        self.around_update: Callable[[Optimizer], AbstractContextManager[Callable[[], None]]] | None = None
        self._wrapped: list[LightningOptimizer] = []

    def __getattr__(self, name: str) -> Any:
        if name == "proxy":
            raise AttributeError(name)
        if name == lightning.WRAPPED_OPTIMIZERS:
            return self.wrapped_optimizers()
        return getattr(self.proxy if name in _OPTIMIZATION else self.proxy.real.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIMIZATION:
            setattr(self.proxy, name, value)
        else:
            vars(self)[name] = value

    def setup_optimizers(self, trainer: Any) -> None:
        new = Optimization.of(self.model)
        self.optimizers, self.lr_scheduler_configs = new.optimizers, new.schedulers

    def wrapped_optimizers(self) -> list[LightningOptimizer]:
        if [each.optimizer for each in self._wrapped] != self.proxy.optimizers:
            self._wrapped = [lightning.wrap_optimizer(optimizer, self) for optimizer in self.proxy.optimizers]
        return self._wrapped

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        self.model.on_before_backward(loss)
        self.model.backward(loss, *args, **kwargs)
        self.model.on_after_backward()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """What Lightning does between the backward pass and the update."""
        module, trainer = self.model, self.proxy.real
        module.on_before_optimizer_step(optimizer)
        limit = trainer.gradient_clip_val if self.next_clipping is None else self.next_clipping
        self.next_clipping = None
        if (limit or overrides(module, "configure_gradient_clipping")) and module.automatic_optimization:
            with placed([((vars(self.proxy), "gradient_clip_val"), limit)]):
                module.configure_gradient_clipping(
                    optimizer,
                    gradient_clip_val=limit,
                    gradient_clip_algorithm=trainer.gradient_clip_algorithm,
                )

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        around_update = self.around_update(optimizer) if self.around_update else nullcontext(lambda: None)
        with around_update as gradients_final:

            def full_closure() -> Any:
                self.is_updating = False
                loss = closure()
                self.finish_gradients(optimizer)
                gradients_final()
                self.is_updating = True
                return loss

            self.is_updating = True
            try:
                result = pytorch.step(optimizer, full_closure, **kwargs) if self.steps_optimizer else full_closure()
            finally:
                self.is_updating = False
        self._steps += 1
        return result

    def take_steps(self) -> int:
        """The optimizer steps since the last call."""
        steps = self._steps
        self._steps = 0
        return steps

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reduce(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value

    all_gather = broadcast = reduce_boolean_decision = reduce


@contextmanager
def loading() -> Iterator[None]:
    """In the block every copy is rank 0, since every rank needs all the data."""
    token = _LOADING.set(True)
    try:
        yield
    finally:
        _LOADING.reset(token)


def detach_proxy(module: nn.Module) -> None:
    """Make the module plain again."""
    for part in module.modules():
        if isinstance(part, MODULES):
            vars(part)[lightning.TRAINER] = None
            vars(part).pop("log", None)
        elif isinstance(part, Metric) and part.distributed_available_fn is never_distributed:
            part.distributed_available_fn = jit_distributed_available


@contextmanager
def without_proxy(module: nn.Module) -> Iterator[None]:
    """Take the module out of its Trainer proxy for the block, so that a copy of it carries no Trainer."""
    parts = _lightning_modules(module)
    slots = [(vars(part), key) for part in parts for key in (lightning.TRAINER, "log") if key in vars(part)]
    with placed((slot, None) for slot in slots):
        yield


def plain_copy(module: Any, replace: Mapping[int, Any] | None = None) -> Any:
    """Hooks that use one of the module's own callbacks get a shallow copy of it."""
    own = getattr(vars(module).get(lightning.TRAINER), "own_callbacks", {})
    with without_proxy(module):
        result = copy_module(module, {**{id(each): _detached(each) for each in own.values()}, **(replace or {})})
    detach_proxy(result)
    return result


def _detached(callback: Any) -> Any:
    result = copy.copy(callback)
    containers = {key: each for key, each in vars(callback).items() if isinstance(each, list | dict | set)}
    vars(result).update({key: copy.copy(each) for key, each in containers.items()})
    return result


def _lightning_modules(module: nn.Module) -> list[LightningModule]:
    return [part for part in module.modules() if isinstance(part, MODULES)]
