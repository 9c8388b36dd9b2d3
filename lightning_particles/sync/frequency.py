"""Who can read or edit a main model while the particles train: callbacks, the training loader and transfer hooks."""

import dis
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.main_model import MainModel
from lightning_particles.runtime import graph
from lightning_particles.runtime.code import FRAMEWORKS, names_in, own_methods, uses_argument
from lightning_particles.runtime.lightning import TRANSFER_HOOKS, Callback, overrides, rank_zero_warn
from lightning_particles.runtime.namespaces import TRAINERS

_BATCH_HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_optimizer_step",
    "on_before_backward",
    "on_after_backward",
    "on_before_zero_grad",
)
_RESULTS = {
    "best_fitness",
    "best_species",
    "best_hyperparameters",
    "best_module",
    "best_schedule",
    "results",
    "ensemble",
}
# Using these reads neither the weights nor the attributes of the main model.
_HARMLESS = (
    {"log", "log_dict", "print", "logger", "loggers", "trainer", "device", "dtype", "training"}
    | {"current_epoch", "global_step", "global_rank", "local_rank"}
    | {"particle", "local_particles", "vectorized", "species", "set_param_config", "apply_param_config"}
    | _RESULTS
)
_OF_THE_BEST = _RESULTS | {"state_dict"}
# The walk takes this many steps from a root, and this many items of a container.
_DEPTH = 6
_WIDTH = 32


@dataclass(frozen=True)
class SyncFrequency:
    """Keeping the main model up to date costs time and traffic, so it is done only as often as somebody can tell.

    Attributes:
        each_epoch: Somebody uses the main model, at least between epochs.
        each_batch: Somebody reads attributes in each batch.
        acts: Somebody reads the weights, or edits anything, in each batch.
        loader_acts: The loader does so, and its edits hold for all particles.
        in_validation: The names of the callbacks that can use it during a validation.
        asks_for_best: A callback may ask the swarm for its results at any time.
    """

    each_epoch: bool = False
    each_batch: bool = False
    acts: bool = False
    loader_acts: bool = False
    in_validation: tuple[str, ...] = ()
    asks_for_best: bool = False


def find_frequency(trainer: Any, main: MainModel, loader: Any, world: World) -> SyncFrequency:
    """This is collective, since the ranks may have different callbacks."""
    module = main.module
    parts = {id(each): each for each in (trainer.lightning_module, *_parts(module).values())}
    held = [value for _, _, value in _reach([loader, trainer.datamodule]) if id(value) in parts or _asks_trainer(value)]
    streams = any(isinstance(value, IterableDataset | Iterator) for _, _, value in _reach([loader]))
    shares = any(not isinstance(each, Tensor | np.ndarray) for each in held)
    loader_acts = (shares and streams) or any(
        isinstance(each, nn.Module | nn.Parameter) or id(each) not in parts for each in held
    )
    transfers = any(
        overrides(module, hook) and uses_argument(getattr(module, hook), 0, _HARMLESS) for hook in TRANSFER_HOOKS
    )
    hooks = {type(each).__name__: _reading_hooks(each, parts) for each in trainer.callbacks}
    acts = loader_acts or any(hook in _BATCH_HOOKS for each in hooks.values() for hook in each)
    reloads = bool(trainer.reload_dataloaders_every_n_epochs)
    functions = [value for _, _, value in _reach(trainer.callbacks) if isinstance(value, FunctionType)]
    own = SyncFrequency(
        each_epoch=acts or transfers or reloads or bool(held) or any(hooks.values()),
        each_batch=acts or shares or transfers,
        acts=acts,
        loader_acts=loader_acts,
        in_validation=tuple(name for name, each in hooks.items() if any("validation" in hook for hook in each)),
        asks_for_best=acts or any(_OF_THE_BEST & names_in(each.__code__) for each in functions),
    )
    # Each field takes its highest value on any rank.
    return SyncFrequency(*map(max, zip(*world.gather_objects(astuple(own)), strict=True)))


def point_at_main(roots: list[Any], main: MainModel) -> list[Callable[[], None]]:
    """Give the main model's parts to what holds those of the user's own model, which never trains. Return the undo."""
    ours = _parts(main.module)
    theirs = (item for original in main.table.originals() for item in _parts(original).items())
    twins = {id(each): ours[path] for path, each in theirs if path in ours and ours[path] is not each}
    undo: list[Callable[[], None]] = []
    for holder, key, value in list(_reach(roots)):
        part = value.__self__ if isinstance(value, MethodType) else value
        if id(part) not in twins:
            continue
        twin = twins[id(part)] if part is value else MethodType(value.__func__, twins[id(part)])
        if isinstance(holder, dict | list | CellType):
            put = functools.partial(setattr, holder) if isinstance(holder, CellType) else holder.__setitem__
            put(key, twin)
            undo.append(functools.partial(put, key, value))
        elif isinstance(part, nn.Module | nn.Parameter) and key != "__self__":
            rank_zero_warn(
                f"A loader or callback reaches the {type(main.module).__name__} that was passed to SwarmModule through "
                f"{key!r}, but only copies of that model train. Give it swarm.{main.name} in its place."
            )
    return undo


def _parts(module: nn.Module) -> dict[str, Any]:
    """All of a module that training can change in place."""
    mutable = (nn.Module, Tensor, np.ndarray, list, dict, set, deque)
    found = {"": module, **attributes.entries(module), **dict(named_tensors(module))}
    return {path: each for path, each in found.items() if isinstance(each, mutable) or attributes.is_record(each)}


def _reading_hooks(callback: Callback, parts: dict[int, Any]) -> list[str]:
    """The callback's own hooks that can use the main model, through their argument or through what it holds."""
    hooks = {name: getattr(callback, name) for name in vars(Callback) if name.startswith("on_")}
    hooks = {
        name: each for name, each in hooks.items() if not str(getattr(each, "__module__", "")).startswith(FRAMEWORKS)
    }
    if hooks and any(id(value) in parts or _asks_trainer(value) for _, _, value in _reach([callback])):
        return list(hooks)
    # The module comes after the trainer, and after `self` in a method.
    return [name for name, each in hooks.items() if uses_argument(each, 2 if inspect.ismethod(each) else 1, _HARMLESS)]


def _asks_trainer(value: Any) -> bool:
    """Whether this is a function that may get the module from a Trainer."""
    if not isinstance(value, FunctionType):
        return False
    names = names_in(value.__code__)
    return "lightning_module" in names or ("model" in names and "trainer" in {*names, *value.__code__.co_varnames})


def _reach(roots: list[Any]) -> Iterator[graph.Edge]:
    """All that the roots lead to, short of the inside of a module or of the Trainer."""
    return graph.walk(roots, _children, _DEPTH)


def _children(value: Any) -> list[graph.Edge]:
    """What an object holds, and what its code can use: its methods, and the modules that they name as globals."""
    if isinstance(value, (nn.Module, Tensor, type, ModuleType, *TRAINERS)):
        return []
    if isinstance(value, MethodType) and getattr(value, "__name__", "") in ("log", "log_dict"):
        return []  # Lightning gives these methods of the module to every callback.
    found = graph.children(value, _WIDTH)
    for name, method in own_methods(type(value)):
        if not name.endswith(("__init__", "setup")):
            found.append((None, name, method))
    if isinstance(value, FunctionType):
        # `named_globals` would take the attribute in `self.model` for a global called `model`.
        for instruction in dis.get_instructions(value):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and isinstance(value.__globals__.get(name), nn.Module):
                found.append((None, name, value.__globals__[name]))
    return found
