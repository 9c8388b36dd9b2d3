"""The rule's move inside a real fit, against EvoX's PSO step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mean, median
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.speed.options import Options
from benchmarks.speed.ours import check_path
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import in_turn, make_trainer, now
from lightning_particles import PSO, SwarmModule
from lightning_particles.fit.report import Report, SwarmObserver

PARTICLES = 16


@dataclass(frozen=True)
class Moves:
    """Median seconds of the moves after the first, which allocates, and the share of particles that had improved."""

    move: float
    warm_up: float
    proposals: float = 0.0
    improved: float = 0.0


def _cost(first_weight: Tensor, moves: int) -> Tensor:
    """Noise on a falling trend, as in training: at each move some particles beat their best and some do not."""
    return torch.sin(300 * first_weight) - 0.3 * moves


class Vector(L.LightningModule):
    """One trained parameter, with the cheapest step that moves all of it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, generator=torch.Generator().manual_seed(0)))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return (self.weight.mean() - batch.mean()).square()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05 * len(self.weight))


class _MoveClock(SwarmObserver):
    def __init__(self, device: str) -> None:
        self.moves: list[float] = []
        self.proposals: list[float] = []
        self.improved: list[float] = []
        self._device, self._started = device, 0.0
        self._bests = torch.full((PARTICLES,), torch.inf, dtype=torch.float64)

    def on_before_move(self, trainer: L.Trainer, species: Sequence[Report]) -> None:
        (each,) = species
        assert each.rule and each.view
        self.improved.append(float((each.fitness < self._bests).float().mean()))
        self._bests = self._bests.minimum(each.fitness)
        # The fit built its proposals while scoring. That changes no state, so it can be done again under a clock.
        start = now(self._device)
        with torch.no_grad():
            each.rule.propose(each.view)
        self._started = now(self._device)
        self.proposals.append(self._started - start)

    def on_after_move(self, trainer: L.Trainer, species: Sequence[Report]) -> None:
        self.moves.append(now(self._device) - self._started)


def _ours(rule: PSO, size: int, count: int, device: str) -> Moves:
    clock = _MoveClock(device)
    swarm = SwarmModule(
        Vector(size),
        PARTICLES,
        rule=rule,
        every_n_steps=1,
        fitness=lambda module, batch: _cost(module.weight[0], len(clock.moves)),
        fitness_batches=1,
        batches="shared",
        seed=0,
    )
    targets: Any = torch.linspace(0.5, 1, 1 + count)
    make_trainer(device, [clock]).fit(swarm, DataLoader(targets))
    check_path(swarm, vectorized=True)
    return Moves(median(clock.moves[1:]), clock.moves[0], median(clock.proposals[1:]), mean(clock.improved[1:]))


def _evox(size: int, count: int, device: str, compiled: bool = False) -> Moves:
    from evox.algorithms import PSO as EvoxPSO
    from evox.core import Problem
    from evox.workflows import StdWorkflow

    class Noise(Problem):
        # EvoX's step does the same work whichever particles improved, so its fitness needs no trend.
        def evaluate(self, pop: Tensor) -> Tensor:
            return _cost(pop[:, 0], 0)

    bound, classic = torch.full((size,), 10.0), PSO.classic()
    algorithm = EvoxPSO(PARTICLES, -bound, bound, classic.inertia, classic.cognitive, classic.social, device=device)
    workflow = StdWorkflow(algorithm, Noise(), device=device)
    workflow.init_step()
    torch.compiler.reset()  # or earlier runs use up its recompilations, and it runs eagerly
    step, times = torch.compile(workflow.step) if compiled else workflow.step, []
    # The compiled step compiles again after its first call, which must not count against it.
    warm_up = 4 if compiled else 1
    with torch.no_grad():
        for _ in range(warm_up + count):
            start = now(device)
            step()
            times.append(now(device) - start)
    return Moves(median(times[warm_up:]), sum(times[:warm_up]))


def against_evox(size: int, count: int, options: Options) -> Table:
    size, count = size // 20 if options.quick else size, options.steps(count)
    default, classic, evox, compiled = "`PSO()`", "`PSO.classic()`", "EvoX's step", "EvoX's step, compiled"
    contenders = {default: partial(_ours, PSO()), classic: partial(_ours, PSO.classic()), evox: _evox}
    if "compiled-peers" not in options.without:
        contenders[compiled] = partial(_evox, compiled=True)
    runs = in_turn(
        {name: partial(each, size, count, options.device) for name, each in contenders.items()}, options.repeats
    )
    move = {name: median(run.move for run in each) for name, each in runs.items()}
    proposals = median(run.proposals for run in runs[default])
    rows = [
        Row(f"{name} (warm-up {1e3 * median(run.warm_up for run in each):,.0f} ms)", 1e3 * move[name], "ms")
        for name, each in runs.items()
    ]
    rows += [
        Row("building `PSO()`'s proposals (the population mean)", 1e3 * proposals, "ms"),
        Row(f"speed-up of {default}", move[evox] / move[default]),
        Row(f"speed-up of {default}, proposals included", move[evox] / (move[default] + proposals)),
        Row(f"speed-up of {classic}", move[evox] / move[classic]),
    ]
    for name in (default, classic):
        if compiled in move:
            rows.append(Row(f"speed-up of {name} over compiled EvoX", move[compiled] / move[name]))
        rows.append(Row(f"particles that had improved before {name}", 100 * runs[name][-1].improved, "%"))
    note = (
        f"Medians of {count} moves after warm-up. Ours is timed inside a fit, without scoring. EvoX runs eagerly "
        "unless marked, with the coefficients of `PSO.classic()` and a fitness that reads one number a particle; its "
        "step also finds the global best and clamps to its bounds. The draws differ, so results are not compared."
    )
    return Table(f"One move of {PARTICLES} x {size:,} weights", rows, note)
