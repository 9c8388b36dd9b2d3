"""`batches="split"`: the ranks divide a validation or test, and all end with what one rank would have of it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_particles.data.evaluation import EvaluationBatches
from lightning_particles.fit.feed import world_of
from lightning_particles.population.keys import derive, kept_random_state, seed_all
from lightning_particles.replica.accumulated import Accumulated
from lightning_particles.runtime import lightning
from lightning_particles.runtime.evaluation_loop import EvaluationLoop, Logged
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import map_tensors, on_cpu
from lightning_particles.swarm.relay import Relay


@contextmanager
def split_evaluation(trainer: Trainer, relay: Relay) -> Iterator[None]:
    """One rank takes this way too, so that random draws do not depend on the number of ranks."""
    with ExitStack() as stack:
        for loop in EvaluationLoop.all_of(trainer):
            stack.enter_context(loop.driven_by(_Evaluation(trainer, loop, relay).run))
        yield


class _Evaluation:
    """Logs are held back until a loader ends. Every rank then logs those of all batches, in their order."""

    def __init__(self, trainer: Trainer, loop: EvaluationLoop, relay: Relay) -> None:
        self._trainer, self._loop, self._relay, self._world = trainer, loop, relay, world_of(trainer)
        self._is_divided = self._world.size > 1
        self._batches: list[EvaluationBatches] = []

    def run(self) -> None:
        seed = self._world.share_object(int(torch.randint(2**62, ())), 0)
        with kept_random_state(self._world.device):
            self._follow_loaders()
            for number, batches in enumerate(self._batches):
                if number:
                    self._loop.close_loader()
                key = derive(seed, number)
                if not (self._is_divided and batches.can_repeat and self._run_divided(batches, number, key)):
                    for index, batch in batches.read(key, divided=False):
                        self._step(batch, index, number, key)

    def _follow_loaders(self) -> None:
        """Those that are read again keep their workers."""
        combined = self._loop.loaders
        loaders = combined.flattened if lightning.is_sequential(combined) else [copy.copy(combined)]
        if self._world.maximum([id(each.loader) for each in self._batches] != list(map(id, loaders))):
            self._batches = [EvaluationBatches(self._trainer, each, self._world) for each in loaders]

    def _step(self, batch: Any, index: int, number: int, key: int) -> None:
        seed_all(derive(key, index), self._world.device)
        self._loop.step(batch, index, number)

    def _run_divided(self, batches: EvaluationBatches, number: int, key: int) -> bool:
        """Return False, with the model as it was, if the results of the ranks cannot be put together."""
        assert self._relay.evaluated is not None
        module = self._relay.evaluated.module
        accumulated = Accumulated(module)
        paths = {id(each): path for path, each in module.named_modules() if isinstance(each, Metric)}
        logs: dict[int, list[Logged]] = {}
        with self._loop.holding_logs(number, paths) as held:
            for index, batch in batches.read(key, divided=True):
                self._step(batch, index, number, key)
                logs[index] = held.copy()
                held.clear()
        sent = [(index, [replace(each, value=on_cpu(each.value)) for each in own]) for index, own in logs.items()]
        parts, all_logs = zip(*self._world.gather_objects((accumulated.take(), sent)), strict=True)
        step = "test_step" if self._trainer.testing else "validation_step"
        if any(part.edits_weights for part in parts):
            raise RuntimeError(
                f"{step} changes a parameter, so the ranks cannot divide its batches; use batches='own'."
            )
        if obstacle := next(filter(None, (part.obstacle for part in parts)), None):
            accumulated.undo()
            self._is_divided = False
            if self._world.rank == 0:
                console.info(f"Every rank starts over and runs {step} on all batches from now on, since it {obstacle}.")
            return False
        accumulated.add(parts)
        shown = number if len(self._batches) > 1 else None
        for index, calls in sorted(chain.from_iterable(all_logs), key=lambda pair: pair[0]):
            self._relay.note_batch(shown, index)
            calls = [replace(each, value=map_tensors(self._on_device, each.value)) for each in calls]
            self._loop.log_batch(calls, number, shown, partial(self._logged_metric, module))
        return True

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._world.device)

    def _logged_metric(self, module: Any, path: str) -> Metric:
        self._relay.note_metric(metric := module.get_submodule(path))
        return metric
