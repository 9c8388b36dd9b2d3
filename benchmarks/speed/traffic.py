"""The bytes that go through torch.distributed: a swarm's beside plain DDP's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lightning as L
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from benchmarks.speed.options import Options
from benchmarks.speed.processes import TIMEOUT, on_ranks, sharded
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import make_trainer
from benchmarks.speed.workloads import MEDIUM, Classifier
from lightning_particles import PSO, SwarmModule
from lightning_particles.fit.report import Report, SwarmObserver
from lightning_particles.fit.settings import DEFAULT_INTERVAL

_POPULATIONS = (8, 64)
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "broadcast", "gather", "scatter", "reduce", "send", "recv")


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return value.nbytes if isinstance(value, Tensor) else 0


class _Meter(SwarmObserver):
    """Counts over the second interval between swarm steps. It patches the process group, so keep it to a rank."""

    def __init__(self, interval: int) -> None:
        self.bytes: Counter[str] = Counter()
        self._interval, self._pending = interval, 0
        # Below torch.distributed's functions, so that pickled objects and Lightning's own calls count too.
        for name in dir(dist.ProcessGroup):
            if name.lstrip("_").replace("all_", "all").startswith(_COLLECTIVES):
                setattr(dist.ProcessGroup, name, self._counting(getattr(dist.ProcessGroup, name)))

    def _counting(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._pending += max(map(_size, (*args, *kwargs.values())))
            return collective(*args, **kwargs)

        return counted

    def _book(self, trainer: L.Trainer, phase: str) -> None:
        if trainer.global_step > self._interval:
            self.bytes[phase] += self._pending
        self._pending = 0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not isinstance(pl_module, SwarmModule):
            # DDP reduces in C++, out of sight. This hook of PyTorch's makes the same all-reduce from Python.
            trainer.model.register_comm_hook(None, allreduce_hook)  # type: ignore[union-attr, operator]

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._book(trainer, "between")

    def on_after_move(self, trainer: L.Trainer, species: Sequence[Report]) -> None:
        self._book(trainer, "swarm step")


def _count(particles: int | None, interval: int) -> Counter[str]:
    """No particles means one model under plain DDP."""
    meter, model = _Meter(interval), Classifier(MEDIUM.start(0))
    if particles is None:
        trainer = make_trainer("cpu", [meter], devices=2, strategy=DDPStrategy(timeout=TIMEOUT))
        trainer.fit(model, MEDIUM.shuffled(4 * interval))  # each rank gets half of the data
    else:
        swarm = SwarmModule(model, particles, rule=PSO(), every_n_steps=interval, seed=0)
        make_trainer("cpu", [meter], **sharded(2)).fit(swarm, MEDIUM.shuffled(2 * interval))
    assert meter.bytes.total(), "no collective was seen"
    return meter.bytes


def traffic(options: Options) -> Table:
    interval = 5 if options.quick else DEFAULT_INTERVAL
    one_copy = sum(each.nbytes for each in MEDIUM.start(0).parameters())
    ddp = on_ranks(2, partial(_count, None, interval))[0].total()
    rows = [Row("one particle's weights", one_copy, "B"), Row(f"plain DDP, one model: {interval} steps", ddp, "B")]
    for particles in _POPULATIONS:
        counts, name = on_ranks(2, partial(_count, particles, interval))[0], f"{particles} particles"
        rows += [
            Row(f"{name}: one swarm step", counts["swarm step"], "B"),
            Row(f"{name}: the same in copies of one particle", counts["swarm step"] / one_copy, ""),
            Row(f"{name}: the {interval} steps between swarm steps", counts["between"], "B"),
            Row(f"{name}: both, over plain DDP's", 100 * counts.total() / ddp, "%"),
        ]
    note = "Bytes are the payloads of rank 0's collectives (for a gather, its result), without gloo's own framing."
    return Table(f"Traffic between two CPU ranks, {MEDIUM.network}", rows, note)
