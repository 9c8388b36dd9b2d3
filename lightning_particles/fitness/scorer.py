"""Rows in, numbers out. Scoring runs on scratch copies of the model, and so leaves no trace."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.fitness.sources import Fitness, validation_logs
from lightning_particles.population.candidate import Deferred
from lightning_particles.population.keys import keyed
from lightning_particles.population.memory import PeakMeter, return_free_pages, rows_that_fit
from lightning_particles.population.storage import is_inexact, named_tensors, stand_ins
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizer_copies import copy_for
from lightning_particles.replica.optimizers import Optimization, load_optimizer
from lightning_particles.replica.records import noting_use
from lightning_particles.replica.state import State
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.replica.uses import StepEdits
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.collector import collected
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.process import ranks_on_device
from lightning_particles.steps.agreement import differ, tolerance
from lightning_particles.steps.trial import full_precision, jittered
from lightning_particles.vmap import diverged
from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.lowerings.values import READS
from lightning_particles.vmap.masks import OneParticle, masks_from
from lightning_particles.vmap.reasons import NotVectorizable, is_out_of_memory, reason_for
from lightning_particles.vmap.snapshot import PartialSnapshot

Changes = Mapping[str, Any]


class Scorer:
    """Measures one model's fitness, with the same random draws every time.

    Args:
        find: Settles what the fitness is, on a scratch copy.
        module: The model, of which `tensors` are those in which rows differ.
        searched: The attributes in which rows that are scored together may differ.
        on_refusal: Is told, once, why rows cannot be scored together.

    Attributes:
        chunk_size: How many rows are scored at once. Unless it was set before, `try_together` sets it.
        edits: What the latest `score` did to its scratch copies.
        reads_optimizer: Whether evaluation uses a custom optimizer, whose state only a particle has.
    """

    def __init__(
        self,
        trainer: Trainer,
        key: int,
        find: Callable[[LightningModule, TrainerProxy], Fitness],
        module: LightningModule,
        tensors: Mapping[str, Tensor],
        searched: Sequence[str],
        on_refusal: Callable[[str], None],
    ) -> None:
        self._trainer, self._key, self._device = trainer, key, trainer.strategy.root_device
        self._module, self._tensors, self._on_refusal = module, tensors, on_refusal
        self._searched, self._refused = searched, False
        self._fold = 0
        self.reads_optimizer = False
        self.edits = StepEdits.UNKNOWN
        self.chunk_size: int | None = None
        self.fitness: Fitness = self._one(find, module, tensors, {})

    def score(
        self,
        modules: Sequence[LightningModule],
        stacked: Mapping[str, Tensor],
        changes: Sequence[Changes],
        together: bool,
        differing: Collection[str] = (),
    ) -> tuple[Tensor, dict[int, Exception]]:
        """A row for each module with its row of `stacked` and its changes of attributes, in float64 on the CPU.

        The first column is the fitness, and the others are `fitness.logged`. A row that raises scores NaN, and its
        exception is returned too. The rows are not scored together if that uses an attribute in which they are
        `differing`.
        """
        self.edits = StepEdits.NONE if self.fitness.validates else StepEdits.UNKNOWN
        while modules and together and not self._refused:
            size = min(self.chunk_size or len(modules), len(modules))
            spans = [slice(start, start + size) for start in range(0, len(modules), size)]
            with self._noting_refusal(size):
                parts = [self._many(modules[0], _row(stacked, span), changes[span], differing) for span in spans]
                if all(each is not None for each in parts):
                    return torch.cat(parts), {}
                break
        scores, errors = torch.full((len(modules), 1 + len(self.fitness.logged)), math.nan, dtype=torch.float64), {}
        return_free_pages(self._module)
        for row, (module, own) in enumerate(zip(modules, changes, strict=True)):
            try:
                numbers = self._one(self.fitness.with_logged, module, _row(stacked, row), own)
                scores[row] = torch.stack([each.cpu().double() for each in numbers])
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors[row] = error
        return_free_pages(self._module)
        return scores, errors

    def for_fold(self, fold: int, batches: Sequence[FitnessBatch]) -> "Scorer":
        """The same, on those of these batches that the fold holds out."""
        other = copy.copy(self)
        other.fitness = replace(self.fitness, batches=[each for each in batches if each.fold == fold])
        other._fold = fold
        return other

    def validation_logs(
        self, module: LightningModule, tensors: Mapping[str, Tensor], changes: Changes, batches: Sequence[FitnessBatch]
    ) -> dict[str, float]:
        return self._one(partial(validation_logs, batches), module, tensors, changes)

    def depends_on(self, one: Changes, other: Changes) -> bool:
        """The changes may also fill buffers."""

        def score(changes: Changes) -> Any:
            filled = {name: changes[name].to(each) for name, each in self._tensors.items() if name in changes}
            others = {path: each for path, each in changes.items() if path not in filled}
            return self._one(self.fitness, self._module, {**self._tensors, **filled}, others)

        first, second = (score(each) for each in (one, other))
        return bool(first.isfinite() and differ(first, second))

    def try_together(self, one: Changes, other: Changes, room: int | None = None) -> None:
        """Refuse to score together unless that gives the same numbers for two rows, and leaves them as they are."""
        parameters = dict(self._module.named_parameters())
        stacked = {
            name: torch.stack([tensor, jittered(tensor) if name in parameters and is_inexact(tensor) else tensor])
            for name, tensor in self._tensors.items()
        }
        before = {name: stack.clone() for name, stack in stacked.items()}
        with self._noting_refusal(), full_precision(self._device):
            expected, _ = self.score([self._module] * 2, stacked, [one, other], together=False)
            with PeakMeter() as meter:
                found = self._many(self._module, stacked, [one, other])
            sharing = ranks_on_device(self._trainer)
            self.chunk_size = self.chunk_size or rows_that_fit(meter.peak // 2, self._device, sharing, room)
            if not attributes.same(stacked, before):
                raise NotVectorizable("evaluating the model changes its parameters")
            relative = 10 * tolerance(str(self._trainer.precision), self._device)
            if not torch.allclose(found[:, 0], expected[:, 0], relative, 1e-7, equal_nan=True):
                raise NotVectorizable("a trial under vmap did not reproduce the fitness")
            # Rounding can tip a count such as an accuracy, so the values of the other numbers do not compare.
            for name, lost in zip(self.fitness.logged, (found.isnan() != expected.isnan()).any(0)[1:], strict=True):
                if lost:
                    raise NotVectorizable(f"the logged {name!r} cannot be computed under vmap")

    @contextmanager
    def _noting_refusal(self, rows: int = 1) -> Iterator[None]:
        try:
            yield
        except NotVectorizable as error:
            if rows > 1 and is_out_of_memory(error):
                self.chunk_size = (rows + 1) // 2
            else:
                self._refused = True
                self._on_refusal(str(error))

    @collected()
    def _one(self, evaluate: Callable[..., Any], source: Any, tensors: Mapping[str, Tensor], changes: Changes) -> Any:
        with self._scratch(source, {name: tensor.clone() for name, tensor in tensors.items()}, changes) as proxy:
            try:
                with self._noting_edits(proxy.model, StepEdits.OWN), masks_from(OneParticle()), diverged.finite_input():
                    result = evaluate(proxy.model, proxy)
            finally:
                marks = diverged.take_marks()
            return result if isinstance(result, Fitness) else diverged.marked(result, marks)

    @collected()
    def _many(
        self,
        source: LightningModule,
        stacked: Mapping[str, Tensor],
        changes: Sequence[Changes],
        differing: Collection[str] = (),
    ) -> Any:
        """The rows' numbers, or None."""
        stacked, size, first = dict(stacked), len(changes), changes[0]
        searched = {path: [each[path] for each in changes] for path in self._searched}
        # If the model reaches a weight by a way that vmap does not cover, it finds NaN and not some particle's value.
        poisoned = {
            name: stack.new_full((), math.nan).expand(stack.shape[1:]) if is_inexact(stack) else stack[0].clone()
            for name, stack in stacked.items()
        }
        with self._scratch(source, poisoned, first) as proxy:
            for holder, key in attributes.derived(proxy.model).values():
                holder[key] = holder[key].detach() * math.nan
            batched = BatchedModule(proxy.model, size, _metric_twins(source, size), self._device)
            batched.set_values(searched)
            tensors = {name: stack.detach() for name, stack in stacked.items()}
            tensors |= {name: stacked[name].clone() for name, _ in proxy.model.named_buffers()}
            try:
                measure = partial(self.fitness.with_logged, proxy.model, proxy)
                with (
                    self._noting_edits(proxy.model, StepEdits.ALIKE, tensors),
                    noting_use(proxy.model, differing) as used,
                ):
                    columns, _ = batched.call(lambda _: measure(), None, tensors, lambda _: self._key)
            except Exception as error:
                raise NotVectorizable(reason_for(error, "the fitness")) from error
        if self.edits == StepEdits.ALIKE and not batched.calls.isdisjoint(READS):  # other rows may disagree
            self.edits = StepEdits.OWN
        return None if used else torch.stack([each.detach().reshape(size).cpu().double() for each in columns], 1)

    @contextmanager
    def _noting_edits(
        self, module: nn.Module, kind: StepEdits, stacks: Mapping[str, Tensor] | None = None
    ) -> Iterator[None]:
        def read_tensors() -> list[Any]:
            tensors = [*(each for _, each in named_tensors(module)), *(stacks or {}).values()]
            return [(id(each), pytorch.version(each)) for each in tensors]

        snapshot, tensors = PartialSnapshot(module), read_tensors()
        yield
        if snapshot.changed() is not None or read_tensors() != tensors:
            self.edits = max(self.edits, kind)

    @contextmanager
    def _scratch(
        self, source: LightningModule, tensors: Mapping[str, Tensor], changes: Changes
    ) -> Iterator[TrainerProxy]:
        module = plain_copy(source, stand_ins(source, tensors))
        State(attributes=changes).write(module)
        _reset_metrics(module)
        proxy = TrainerProxy(self._trainer, module.eval(), False, partial(self._optimization_like, source), trial=True)
        proxy.fold = self._fold
        isolated_call = proxy.isolated_call("validation_step or a validation hook")
        with (
            keyed(self._key, self._device),
            alone(self._trainer),
            torch.no_grad(),
            proxy.silenced(validating=True),
            isolated_call,
        ):
            yield proxy

    def _optimization_like(self, source: Any, module: LightningModule) -> Optimization:
        """For hooks that ask for the optimizers, as those of a schedule-free one do to swap in its averaged weights."""
        theirs = source.trainer.optimization
        if not theirs.is_custom:
            return copy_for(module, theirs)
        self.reads_optimizer, own = True, Optimization.of(module)
        for optimizer, other in zip(own.optimizers, theirs.optimizers, strict=True):
            load_optimizer(optimizer, other.state_dict())
        return own


def _row(stacked: Mapping[str, Tensor], row: int | slice) -> Deferred:
    """The stacks may be deferred too, and are then made one at a time."""
    return Deferred({name: partial(lambda name: stacked[name][row], name) for name in stacked})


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
