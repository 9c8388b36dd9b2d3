"""`pytorch_lightning` is the code of `lightning.pytorch` under another name, and neither knows the other's classes.

What a Trainer is given of ours derives from both, with `lightning.pytorch` first, whose code then runs under either.
"""

import copy
import importlib
from functools import partial
from typing import Any, TypeVar

import lightning.pytorch as new
from lightning.pytorch.utilities import CombinedLoader

from lightning_particles.runtime import patches

with patches.rank_zero_logger_kept():
    import pytorch_lightning as old

NEW, OLD = new.__name__, old.__name__
ClassT = TypeVar("ClassT", bound=type)


def both(kind: ClassT) -> tuple[ClassT, ...]:
    """A class of `lightning.pytorch` and its twin, for `isinstance`."""
    twin = getattr(importlib.import_module(kind.__module__.replace(NEW, OLD, 1)), kind.__name__, None)
    return (kind,) if twin is None else (kind, twin)


def namespace_of(item: object) -> str | None:
    packages = (name for base in type(item).__mro__ for name in (NEW, OLD) if base.__module__.startswith(f"{name}."))
    return next(packages, None)


MODULES, DATA_MODULES, TRAINERS = both(new.LightningModule), both(new.LightningDataModule), both(new.Trainer)
CALLBACKS, LOGGERS = both(new.Callback), both(new.loggers.Logger)
REGISTRIES = new.strategies.StrategyRegistry, old.strategies.StrategyRegistry
OldModule = old.LightningModule


class EitherModule(new.LightningModule, old.LightningModule):
    pass


class EitherCallback(new.Callback, old.Callback):
    pass


class EitherDDPStrategy(new.strategies.DDPStrategy, old.strategies.DDPStrategy):
    pass


def inherit_hooks_from(trainer: object, module: new.LightningModule) -> None:
    """A Trainer counts a hook as overridden unless it is that of its own namespace."""
    hooks = (name for base in old.LightningModule.__mro__ if "hooks" in base.__module__ for name in vars(base))
    steps = ("validation_step", "test_step", "optimizer_step", "optimizer_zero_grad")
    for name in (*(each for each in hooks if not each.startswith("_")), *steps):
        theirs, own = getattr(old.LightningModule, name), vars(module).get(name, ...)
        if namespace_of(trainer) != OLD:
            if getattr(own, "func", None) is theirs:
                del vars(module)[name]
        elif own is ... and getattr(type(module), name) is getattr(new.LightningModule, name, None):
            vars(module)[name] = partial(theirs, module)


def as_new(loader: Any) -> Any:
    """A `CombinedLoader` of either namespace as one of ours. Anything else stays as it is."""
    if isinstance(loader, both(CombinedLoader)) and not isinstance(loader, CombinedLoader):
        loader = copy.copy(loader)
        loader.__class__ = CombinedLoader
    return loader


class _UnlessForASwarm:
    """LightningCLI gives the outermost module's config to every module that it builds, as that one's `hparams`."""

    def __init__(self, given: Any) -> None:
        self._given, self.set, self.reset = given, given.set, given.reset

    def get(self) -> Any:
        values = self._given.get()
        return None if values and values.keys() >= {"model", "particles", "every_n_steps"} else values


def let_wrapped_models_keep_their_hparams() -> None:
    for package in (new, old):
        patches.wrap_given_hyperparameters(package, _UnlessForASwarm)
