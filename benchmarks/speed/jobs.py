"""Whole fits, with set-up, validation, checkpoints and logs: a default search beside one plain Lightning fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from benchmarks.quality.training import ShuffledBatches
from benchmarks.speed import networks
from benchmarks.speed.options import Options
from benchmarks.speed.table import Row, Table, figure
from benchmarks.speed.timing import in_turn, make_trainer, now
from benchmarks.speed.workloads import CLASSES, MEDIUM, WORKLOADS, Batch, Workload
from lightning_particles import LogUniform, SwarmModule

PARTICLES, _EPOCHS, _VALIDATION_BATCHES = 16, 10, 4
FAMILIES = tuple(replace(each, particles=PARTICLES) for each in WORKLOADS if each.vectorized)
_LORA = Workload("LoRA", "LoRA on a layer of all-MiniLM-L6-v2, 16 tokens", networks.Adapted, (16,), 8, 4, 10)
_SEARCH = {"lr": LogUniform(1e-4, 1e-1), "weight_decay": LogUniform(1e-4, 1e-1)}
_WIDTHS = [32, 48, 80, 96]


def _module(
    workload: Workload, width: int | None = None, after_validation: Callable[[Any], None] | None = None
) -> L.LightningModule:
    class Validated(workload.module):  # type: ignore[name-defined]
        def __init__(self, width: int | None) -> None:
            shape = (workload.shape[0], width, width, CLASSES)
            super().__init__(workload.build() if width is None else networks.mlp(*shape))
            self.save_hyperparameters()

        def validation_step(self, batch: Batch, batch_idx: int) -> None:
            x, y = batch
            self.log("val_loss", self.criterion(self.net(x), y))

    if after_validation:
        Validated.on_validation_epoch_end = after_validation
    torch.manual_seed(0)
    return Validated(width)


class Job:
    """All contenders take as many steps on as many samples, and validate and save as often."""

    def __init__(self, workload: Workload, options: Options) -> None:
        self._workload, self._device = workload, options.device
        self._epochs = 2 if options.quick else _EPOCHS
        self._batches = options.steps(max(2 * workload.steps, 20))
        self._large_batch = workload.particles * workload.batch_size
        self._data = workload.dataset(self._batches * workload.batch_size)
        x, y = workload.dataset(_VALIDATION_BATCHES * 4 * workload.batch_size, seed=1).tensors
        batches: Any = list(zip(x.chunk(_VALIDATION_BATCHES), y.chunk(_VALIDATION_BATCHES), strict=True))
        self._validation = DataLoader(batches, batch_size=None)

    def __str__(self) -> str:
        return f"{self._epochs} epochs of {self._batches} steps, with a validation and a checkpoint after each."

    def plain(self) -> float:
        """One model on the samples of all particles. Its batches are gathered in one call, as the swarm's are."""
        x, y = self._data.tensors
        return self._seconds(
            partial(_module, self._workload), ShuffledBatches((x, y), self._large_batch, self._batches)
        )

    def search(
        self,
        widths: Sequence[int] = (),
        after_validation: Callable[[Any], None] | None = None,
        callbacks: Sequence[L.Callback] = (),
        **settings: Any,
    ) -> float:
        def swarm() -> SwarmModule:
            search = _SEARCH | ({"width": list(widths)} if widths else {})
            model = _module(self._workload, widths[0] if widths else None, after_validation)
            return SwarmModule(model, self._workload.particles, search=search, seed=0, **settings)

        return self._seconds(swarm, DataLoader(self._data, self._workload.batch_size, shuffle=True), callbacks)

    def _seconds(
        self, build: Callable[[], L.LightningModule], loader: Any, callbacks: Sequence[L.Callback] = ()
    ) -> float:
        with TemporaryDirectory() as folder:
            start = now(self._device)
            options = {"logger": TensorBoardLogger(folder), "enable_checkpointing": True, "log_every_n_steps": 20}
            make_trainer(self._device, callbacks, max_epochs=self._epochs, **options).fit(
                build(), loader, self._validation
            )
            return now(self._device) - start


def _compared(title: str, job: Job, contenders: Mapping[str, Callable[[], float]], options: Options) -> Table:
    """The ratio is of the second contender to the first."""
    seconds = {name: median(runs) for name, runs in in_turn(contenders, options.repeats).items()}
    first, second = seconds.values()
    return Table(
        title, [*(Row(name, each, "s") for name, each in seconds.items()), Row("ratio", second / first)], str(job)
    )


def warm_up(workload: Workload, options: Options) -> None:
    """Lazy imports are paid for before anybody is timed."""
    short = Job(workload, replace(options, quick=True))
    short.plain()
    short.search()


def search_against_plain(workload: Workload, options: Options) -> Table:
    warm_up(workload, options)
    job = Job(workload, options)
    return _compared(f"A whole fit of {workload}", job, {"plain fit": job.plain, "search": job.search}, options)


def lora(options: Options) -> Table:
    return search_against_plain(_LORA, options)


def architectures(options: Options) -> Table:
    warm_up(MEDIUM, options)
    job = Job(MEDIUM, options)
    contenders = {"one architecture": job.search, "four": partial(job.search, _WIDTHS)}
    return _compared(f"A search of {MEDIUM}, and of the widths {_WIDTHS}", job, contenders, options)


def overview(tables: Mapping[str, Table]) -> Table:
    grid = [("workload", "plain fit, s", "search, s", "ratio")]
    grid += [(name, *(figure(row.value) for row in table.rows)) for name, table in tables.items()]
    mean = geometric_mean(table.rows[-1].value for table in tables.values())
    return Table("All whole fits", [Row("geometric mean of the ratios", mean)], grid=grid)
