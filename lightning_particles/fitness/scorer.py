"""Evaluate many sets of weights on scratch copies of the model, so that scoring leaves no trace."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_particles.population.keys import keyed
from lightning_particles.population.storage import is_inexact, stand_ins
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.seat import Seat, alone, plain_copy
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.steps.probe import jittered, tolerance
from lightning_particles.steps.vectorized import batched, tuned_slots
from lightning_particles.vmap.axis import NotVectorizable, reason_for, tensor_slots
from lightning_particles.vmap.draws import KeyedDraws
from lightning_particles.vmap.lowering import Lowering
from lightning_particles.vmap.metrics import MetricRouter

Evaluate = Callable[[LightningModule, Seat], Any]


class Scorer:
    """Runs `evaluate(module, seat)` with the same random draws every time."""

    def __init__(self, trainer: Trainer, key: int) -> None:
        self._trainer, self._key = trainer, key
        self._device = trainer.strategy.root_device

    def one(
        self, evaluate: Evaluate, source: LightningModule, tensors: Mapping[str, Tensor], changes: Mapping[str, Any]
    ) -> Any:
        """Evaluate a copy of `source` that has these tensors and attributes."""
        module, seat = self._scratch(source, {name: tensor.clone() for name, tensor in tensors.items()}, changes)
        with keyed(self._key, self._device), alone(self._trainer), torch.no_grad():
            return evaluate(module, seat)

    def many(
        self,
        evaluate: Evaluate,
        source: LightningModule,
        stacked: Mapping[str, Tensor],
        changes: Mapping[str, Any],
        tuned: Mapping[str, list[float]],
    ) -> Tensor:
        """Evaluate every row of `stacked` at once, or raise NotVectorizable. `tuned` has an attribute for each row."""
        size = len(next(iter(stacked.values())))
        # If the model reaches a weight by a way that vmap does not cover, it finds NaN and not some particle's value.
        poisoned = {
            name: stack.new_full((), math.nan).expand(stack.shape[1:]) if is_inexact(stack) else stack[0].clone()
            for name, stack in stacked.items()
        }
        module, seat = self._scratch(source, poisoned, changes)
        buffers = {name: stacked[name].clone() for name, _ in module.named_buffers()}
        parameters = {name: stack.detach() for name, stack in stacked.items() if name not in buffers}
        router = MetricRouter(module, _metric_twins(source, size))
        searched = tuned_slots(module, tuned, self._device)
        try:
            with keyed(self._key, self._device), alone(self._trainer), torch.no_grad():
                draws = KeyedDraws(lambda row: self._key, size, self._device)
                with batched(tensor_slots(module), parameters | buffers, searched, router, size) as (level, _):
                    with Lowering(level, draws):
                        value = evaluate(module, seat)
                    scores = level.unwrap(value).reshape(size)
                draws.check_none_escaped()
        except Exception as error:
            raise NotVectorizable(reason_for(error, "the fitness")) from error
        return scores.detach().cpu().double()

    def probe(
        self,
        evaluate: Evaluate,
        source: LightningModule,
        tensors: Mapping[str, Tensor],
        tuned: Mapping[str, list[float]],
    ) -> None:
        """Raise NotVectorizable unless `many` agrees with `one` near these tensors, and leaves them as they are."""
        parameters = dict(source.named_parameters())
        stacked = {
            name: torch.stack([tensor, jittered(tensor) if name in parameters and is_inexact(tensor) else tensor])
            for name, tensor in tensors.items()
        }
        before = {name: stack.clone() for name, stack in stacked.items()}
        rows = [({name: stack[row] for name, stack in stacked.items()}, row) for row in range(2)]
        expected = [
            float(self.one(evaluate, source, own, {path: values[row] for path, values in tuned.items()}))
            for own, row in rows
        ]
        found = self.many(evaluate, source, stacked, {}, tuned)
        if not attributes.same(stacked, before):
            raise NotVectorizable("evaluating the model changes its parameters")
        relative = 10 * tolerance(str(self._trainer.precision), self._device)
        if not torch.allclose(found, torch.tensor(expected).double(), relative, 1e-7, equal_nan=True):
            raise NotVectorizable("a trial under vmap did not reproduce the fitness")

    def _scratch(
        self, source: LightningModule, tensors: Mapping[str, Tensor], changes: Mapping[str, Any]
    ) -> tuple[LightningModule, Seat]:
        module = plain_copy(source, stand_ins(source, tensors))
        attributes.assign(module, changes, self._device)
        _reset_metrics(module)
        seat = Seat(self._trainer, module, speaks=False, optimization=Optimization.of, rehearsal=True)
        seat.training, seat.validating, seat.evaluating = False, True, True
        return module.eval(), seat


def _reset_metrics(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, Metric):
            part.reset()


def _metric_twins(source: nn.Module, size: int) -> Callable[[str], Sequence[nn.Module]]:
    """Copies of a metric for each row, made when first needed. The members of a collection stay together."""
    roots = [path for path, part in source.named_modules() if isinstance(part, Metric | MetricCollection)]

    @cache
    def copies(root: str) -> list[nn.Module]:
        first = copy.deepcopy(source.get_submodule(root))
        _reset_metrics(first)
        return [first, *(copy.deepcopy(first) for _ in range(size - 1))]

    def twins(path: str) -> list[nn.Module]:
        root = next(root for root in roots if path == root or path.startswith(f"{root}."))
        return [each.get_submodule(path[len(root) + 1 :]) for each in copies(root)]

    return twins
