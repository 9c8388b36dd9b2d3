"""The memory that a population holds in the middle of a fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import lightning as L

from benchmarks.speed.memory import tensor_bytes
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.timing import batches_for
from benchmarks.speed.workloads import Workload
from lightning_particles import PSO

FOOTPRINT_NOTE = (
    "Memory is every distinct tensor storage that the fit keeps between steps, after moves by `PSO()`: "
    "weights, gradients, optimizer and rule state, and bests. Activations and other temporaries are not in it."
)


class Census(L.Callback):
    """Counts at the end of the last batch."""

    bytes = 0

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.is_last_batch:
            self.bytes = tensor_bytes()


def population_bytes(workload: Workload, device: str, trainer_options: Mapping[str, Any] | None = None) -> int:
    loader, census = workload.ready_batches(batches_for(1)), Census()
    before = tensor_bytes()
    swarm_fit(
        workload,
        1,
        device,
        loader=loader,
        callbacks=[census],
        trainer_options=trainer_options,
        rule=PSO(),
        every_n_steps=2,
    )
    assert census.bytes > before, "the census did not run"
    return census.bytes - before
