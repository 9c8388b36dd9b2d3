"""The Trainer and the data of a fit that is about to begin, as a throw-away model may use them."""

import copy
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from lightning_particles.data.indexed import IndexedBatches, obstacle
from lightning_particles.data.ranks import as_only_rank, digest_of
from lightning_particles.data.sample import batch_limit
from lightning_particles.population.keys import keyed
from lightning_particles.population.storage import stand_ins
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.shared_objects import SharedObjects
from lightning_particles.replica.slots import placed
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.runtime import graph, lightning
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import TRANSFER_HOOKS, CombinedLoader, Trainer, callbacks, overrides
from lightning_particles.runtime.namespaces import CALLBACKS, DATA_MODULES, MODULES, as_new, both
from lightning_particles.runtime.patches import alone, as_rank_zero, uncompiled
from lightning_particles.runtime.trees import fresh
from lightning_particles.search.snapshots import THE_MODEL, describe

TRAINING, VALIDATION = "train_dataloader", "val_dataloader"
# The steps of a model with more parameters take long enough to be rationed.
_LARGE = 1 << 22


class Surroundings:
    """Nothing here is collective, and nothing that it runs leaves a trace in the fit.

    Args:
        source: Where the training loader comes from, if not from where the Trainer looks for it.
        repeats_setup: Whether the data module's `setup` has used the model, and so has to run for each build.
    """

    def __init__(
        self, trainer: Trainer, model: Any, gradient: bool = True, source: Any = None, repeats_setup: bool = False
    ) -> None:
        self.trainer, self.gradient, self._repeats_setup = trainer, gradient, repeats_setup
        self.device = trainer.strategy.root_device
        self.data: Any = trainer.datamodule  # type: ignore[attr-defined]
        self._model = model
        self.is_large = sum(each.numel() for each in model.parameters()) > _LARGE
        self._sources = {TRAINING: (source or lightning.train_source(trainer)).instance}
        if trainer.limit_val_batches:
            self._sources[VALIDATION] = lightning.validation_source(trainer).instance

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """With the same random numbers every time."""
        silent = redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore")
        with keyed(0, self.device), alone(self.trainer), as_rank_zero(False), uncompiled(), silent[0], silent[1]:
            yield

    def optimize(self, module: Any) -> Optimization:
        """Give the module a Trainer proxy, and return its optimizers."""
        proxy = TrainerProxy(self.trainer, module, False, trial=True)
        if self.gradient:
            with self.quietly():
                proxy.optimization = Optimization.of(module)
        return proxy.optimization

    @cached_property
    def loaders(self) -> dict[str, Any]:
        """Those that there are."""
        module = plain_copy(self._model, stand_ins(self._model, {}))
        TrainerProxy(self.trainer, module, False, trial=True)
        found = {hook: self._loader(hook, module) for hook in self._sources}
        return {hook: loader for hook, loader in found.items() if loader is not None}

    @cached_property
    def batches(self) -> dict[str, Any]:
        """The first of each loader that can be read without being used up."""
        found = {}
        for hook, loader in self.loaders.items():
            with suppress(Exception), self.quietly(), self._seen_from(None):
                found[hook] = self._first_batch(loader, is_training=hook == TRAINING)
        return found

    @cached_property
    def epoch_length(self) -> float:
        length = None
        with suppress(Exception):
            loader = self.loaders[TRAINING]
            combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader, "max_size_cycle")
            length = lightning.combined_length(combined)
        return batch_limit(length, self.trainer.limit_train_batches) or math.inf

    @property
    def length(self) -> dict[str, float]:
        """The most optimizer steps and epochs that the fit can have."""
        trainer = self.trainer
        steps = math.inf if trainer.max_steps < 0 else trainer.max_steps
        epochs = math.inf if trainer.max_epochs is None or trainer.max_epochs < 0 else trainer.max_epochs
        # The ranks or particles may divide an epoch among them, so an epoch can be as short as a step.
        return {"step": min(steps, max(epochs, 1) * self.epoch_length), "epoch": min(epochs, steps)}

    @property
    def has_users_callbacks(self) -> bool:
        own = self.trainer.callbacks  # type: ignore[attr-defined]
        return not all(type(each).__module__.startswith(FRAMEWORKS) for each in own)

    def transferred(self, module: Any, batch: Any) -> Any:
        """As Lightning would move it for this module, which has a proxy."""
        batch = self.trainer.precision_plugin.convert_input(fresh(batch))
        with self._seen_from(module):
            for hook in TRANSFER_HOOKS:
                device = [self.device] if hook == "transfer_batch_to_device" else []
                batch = getattr(self._owner(hook, module), hook)(batch, *device, 0)
        return batch

    def common_to_all(self, module: Any) -> dict[str, str]:
        """What a swarm would take from this module for all its particles, by where that comes from."""
        found = {}
        proxy = TrainerProxy(self.trainer, module, False, trial=True)
        if self._repeats_setup and self.data is not None:
            with suppress(Exception), self.quietly(), self._seen_from(module):
                self.data.setup("fit")
                found["the data module's setup"] = describe(self.data, module)
        for hook in self._sources:
            if self._is_models(hook) or isinstance(self._sources[hook], DATA_MODULES):
                loader = self._loader(hook, module)
                found[f"the loader of {hook}"] = text = describe(loader, module)
                if THE_MODEL in text:  # it may read the model whenever it makes a batch
                    with suppress(Exception), self.quietly(), self._seen_from(module):
                        found[f"the batches of {hook}"] = digest_of(self._first_batch(loader, hook == TRAINING))
        if own := [hook for hook in TRANSFER_HOOKS if overrides(self._owner(hook, module), hook)]:
            digests = []
            for hook, batch in self.batches.items():
                for epoch in (0, int(min(self.length["epoch"], 1000)) - 1):
                    set_stage(proxy, training=hook == TRAINING)
                    vars(proxy).update(current_epoch=epoch, global_step=epoch * int(min(self.epoch_length, 1000)))
                    with suppress(Exception), self.quietly():
                        digests.append(digest_of(self.transferred(module.to(self.device), batch)))
            found[" or ".join(own)] = repr(digests)
        if overrides(module, "configure_callbacks"):
            with suppress(Exception), self.quietly():
                given = module.configure_callbacks()
                # The name of a file may well hold the model's values.
                savers = both(callbacks.ModelCheckpoint)
                acting = [given] if isinstance(given, CALLBACKS) else list(given)
                found["configure_callbacks"] = describe([each for each in acting if type(each) not in savers], module)
        return found

    def _is_models(self, hook: str) -> bool:
        return isinstance(self._sources[hook], MODULES) and overrides(self._model, hook)

    def _owner(self, hook: str, module: Any) -> Any:
        return self.data if self.data is not None and overrides(self.data, hook) else module

    def _loader(self, hook: str, module: Any) -> Any:
        source = self._sources[hook]
        if not isinstance(source, (*MODULES, *DATA_MODULES)):
            return source
        # If that is the user's own bug, the fit will meet it again.
        with suppress(Exception), self.quietly(), self._seen_from(module):
            return as_new(getattr(module if isinstance(source, MODULES) else source, hook)())
        return None

    @contextmanager
    def _seen_from(self, module: Any) -> Iterator[None]:
        """The data module finds this module in its Trainer, and forgets the block afterwards."""
        before = SharedObjects({"datamodule": self.data})
        slots = [((vars(self.data), "trainer"), module.trainer)] if module is not None and self.data is not None else []
        try:
            with as_only_rank(self.trainer), placed(slots):
                yield
        finally:
            before.undo()

    def _first_batch(self, loader: Any, is_training: bool) -> Any:
        if isinstance(loader, CombinedLoader):
            is_training, loader = not lightning.is_sequential(loader), loader.iterables
        if isinstance(loader, list | tuple | dict):
            first = apply_to_collection(loader, object, self._first_of_one, wrong_dtype=(list, tuple, dict))
            return first if is_training else next(iter(first.values() if isinstance(first, dict) else first))
        return self._first_of_one(loader)

    def _first_of_one(self, loader: Any) -> Any:
        if not obstacle(loader):
            return next(IndexedBatches(loader, 0).steps(0, [0], None)).shared
        # Reading a stream may advance it, so a copy is read. That shares the data, and all that is not the loader's.
        kept = (torch.Tensor, np.ndarray, torch.nn.Module, TrainerProxy, type(self.trainer))
        edges = graph.walk([loader], lambda each: () if isinstance(each, kept) else graph.children(each), 6)
        return next(iter(copy.deepcopy(loader, {id(each): each for _, _, each in edges if isinstance(each, kept)})))


def set_stage(proxy: TrainerProxy, training: bool) -> None:
    vars(proxy).update(training=training, validating=not training, evaluating=not training, sanity_checking=False)
