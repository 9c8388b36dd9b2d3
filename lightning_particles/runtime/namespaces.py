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

NEW = new.__name__
OLD = old.__name__
ClassT = TypeVar("ClassT", bound=type)


def both(kind: ClassT) -> tuple[ClassT, ...]:
    """A class of `lightning.pytorch` and its twin, for `isinstance`. An older `pytorch_lightning` may lack that."""
    try:
        return kind, getattr(importlib.import_module(kind.__module__.replace(NEW, OLD, 1)), kind.__name__)
    except (ModuleNotFoundError, AttributeError):
        return (kind,)


def check_versions(trainer: object) -> None:
    """Our classes run the code of `lightning.pytorch`, which suits a Trainer of the same release alone."""
    if namespace_of(trainer) == OLD and old.__version__.split(".")[:2] != new.__version__.split(".")[:2]:
        raise RuntimeError(
            f"The Trainer comes from pytorch-lightning {old.__version__}, but lightning is {new.__version__}; install "
            f"'pytorch-lightning=={new.__version__}', or write `from {NEW} import Trainer`."
        )


def namespace_of(item: object) -> str | None:
    packages = (name for base in type(item).__mro__ for name in (NEW, OLD) if base.__module__.startswith(f"{name}."))
    return next(packages, None)


MODULES = both(new.LightningModule)
DATA_MODULES = both(new.LightningDataModule)
TRAINERS = both(new.Trainer)
CALLBACKS = both(new.Callback)
LOGGERS = both(new.loggers.Logger)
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
        old_hook = getattr(old.LightningModule, name)
        if namespace_of(trainer) == OLD:
            is_stock = getattr(type(module), name) is getattr(new.LightningModule, name, None)
            if is_stock and name not in vars(module):
                vars(module)[name] = partial(old_hook, module)
        elif getattr(vars(module).get(name), "func", None) is old_hook:  # An earlier Trainer left it.
            del vars(module)[name]


def as_new(loader: Any) -> Any:
    """A `CombinedLoader` of either namespace as one of ours. Anything else stays as it is."""
    if isinstance(loader, both(CombinedLoader)) and not isinstance(loader, CombinedLoader):
        loader = copy.copy(loader)
        loader.__class__ = CombinedLoader
    return loader


class _UnlessForASwarm:
    """LightningCLI gives the outermost module's config to every module that it builds, as that one's `hparams`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.set = given.set
        self.reset = given.reset

    def get(self) -> Any:
        values = self._given.get()
        is_for_a_swarm = bool(values) and values.keys() >= {"model", "particles", "every_n_steps"}
        return None if is_for_a_swarm else values


def let_wrapped_models_keep_their_hparams() -> None:
    for package in (new, old):
        patches.wrap_given_hyperparameters(package, _UnlessForASwarm)
