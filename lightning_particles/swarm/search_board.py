"""A search in TensorBoard: a chart for each name, and a row of the HParams table for each result."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import override

from lightning_particles.fit.lineage import generations
from lightning_particles.fit.report import Report, SwarmObserver
from lightning_particles.fit.state import SwarmState
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.search.distributions import Distribution, all_numbers
from lightning_particles.swarm.board import FITNESS, add_run, boards, declare_metric
from lightning_particles.swarm.lineage import pictures

# Each row is a folder, which TensorBoard reads again and again.
_MOST_ROWS = 64


class SearchBoard(SwarmObserver):
    """A swarm that searches adds this to its Trainer."""

    def __init__(self, search: Mapping[str, Distribution]) -> None:
        self._texts = [name for name, each in search.items() if not all_numbers(each)]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        declare_metric(trainer, "swarm/best_fitness")

    @override
    def on_swarm_start(self, trainer: Trainer, species: Sequence[Report]) -> None:
        charts = {name: ["Multiline", [rf"^search_{re.escape(name)}/particle_\d+$"]] for name in species[0].space.names}
        for board in boards(trainer):
            board.experiment.add_custom_scalars({"search": charts})

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        for board in () if pl_module.vectorized is None else boards(trainer):
            for name, picture in _lineage(pl_module._state).items():
                board.experiment.add_image(f"search_history/{name}", picture, trainer.global_step, dataformats="HWC")
        # A sweep's table has one row for each trial.
        in_sweep = any(getattr(each, "lists_the_run", False) for each in trainer.callbacks)  # type: ignore[attr-defined]
        for board in () if in_sweep or pl_module.vectorized is None else boards(trainer):
            rows = [row for row in pl_module.results[:_MOST_ROWS] if not math.isnan(row["fitness"])]
            for rank, row in enumerate(rows, 1):
                folder = os.path.join(board.log_dir, "search", f"rank_{rank:02}")
                metrics = {FITNESS: row.pop("fitness")}
                row |= {name: str(row[name]) for name in self._texts if name in row}
                add_run(type(board.experiment)(folder), metrics, row, trainer.global_step)


def _lineage(state: SwarmState) -> dict[str, Any]:
    steps, best = generations(state.results), state.best()[1]
    until = [each for each in steps if each[0].step <= (best.step or 0)]
    own = [node for each in until[-1:] for node in each if node.particle <= best.particle]
    return pictures(steps, state.settings.search, own[-1] if own else None, state.settings.sign)
