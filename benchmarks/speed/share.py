"""The share of a fit that swarm steps take under `PSO()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import lightning as L
from torch.utils.data import DataLoader

from benchmarks.speed.options import Options
from benchmarks.speed.ours import check_path
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import in_turn, make_trainer, now
from benchmarks.speed.workloads import MEDIUM, ValidatedClassifier
from lightning_particles import PSO, SwarmModule
from lightning_particles.fit.report import Report, SwarmObserver

_TRAINING_BATCHES, _VALIDATION_EXAMPLES = 150, 1000


class _Phases(SwarmObserver):
    """Books all time to the phase that just ended. The swarm step follows the callbacks' `on_train_batch_end`."""

    def __init__(self, device: str) -> None:
        self.seconds: Counter[str] = Counter()
        self.swarm_steps = 0
        self._device, self._last = device, now(device)

    def _book(self, trainer: L.Trainer, phase: str) -> None:
        start, self._last = self._last, now(self._device)
        self.seconds[phase if trainer.current_epoch else "warm-up"] += self._last - start  # type: ignore[assignment]

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._book(trainer, "gradient")

    def on_before_move(self, trainer: L.Trainer, species: Sequence[Report]) -> None:
        self._book(trainer, "scoring")

    def on_after_move(self, trainer: L.Trainer, species: Sequence[Report]) -> None:
        self._book(trainer, "moving")
        self.swarm_steps += trainer.current_epoch > 0

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._book(trainer, "validation")


def _fit(epochs: int, device: str) -> _Phases:
    validation = DataLoader(MEDIUM.dataset(_VALIDATION_EXAMPLES, seed=1), MEDIUM.batch_size)
    training, phases = MEDIUM.shuffled(_TRAINING_BATCHES), _Phases(device)
    swarm = SwarmModule(ValidatedClassifier(MEDIUM.start(0)), MEDIUM.particles, rule=PSO(), seed=0)
    make_trainer(device, [phases], max_epochs=1 + epochs).fit(swarm, training, validation)
    check_path(swarm, vectorized=True)
    return phases


def swarm_share(options: Options) -> Table:
    epochs = 1 if options.quick else 3
    runs = in_turn({"ours": partial(_fit, epochs, options.device)}, options.repeats)["ours"]
    seconds = {phase: median(run.seconds[phase] for run in runs) for phase in runs[0].seconds}
    warm_up, count = seconds.pop("warm-up"), runs[0].swarm_steps
    swarm, total = seconds["scoring"] + seconds["moving"], sum(seconds.values())
    rows = [
        Row("one gradient step", 1e3 * seconds["gradient"] / (epochs * _TRAINING_BATCHES), "ms"),
        Row("one scoring, proposals included", 1e3 * seconds["scoring"] / count, "ms"),
        Row("one move", 1e3 * seconds["moving"] / count, "ms"),
        Row("one validation", 1e3 * seconds["validation"] / epochs, "ms"),
        Row("swarm steps, scoring included, as a share of the fit", 100 * swarm / total, "%"),
        Row("the same, with validation left out of the fit", 100 * swarm / (total - seconds["validation"]), "%"),
    ]
    note = (
        f"`rule=PSO()`; {epochs} x {_TRAINING_BATCHES} gradient steps and {count} swarm steps, with "
        f"{_VALIDATION_EXAMPLES:,} validation examples. Set-up and a first epoch ({warm_up:.2f} s) are left out. Each "
        "epoch ends on a swarm step; one that does not scores the particles once more before it validates."
    )
    return Table(f"Swarm steps in a fit on {MEDIUM}", rows, note)
