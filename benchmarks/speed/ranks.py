"""Two ranks against one: time, and memory for each rank."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.speed.agreement import agreement
from benchmarks.speed.footprint import FOOTPRINT_NOTE, population_bytes
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.processes import on_ranks, sharded
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import Timing, medians, time_rows
from benchmarks.speed.workloads import CONV, LARGE, Workload
from lightning_particles import PSO


def _timed_rank(size: int, steps: int) -> tuple[float, float, Any]:
    timing = swarm_fit(CONV, steps, "cpu", trainer_options=sharded(size), rule=PSO(), every_n_steps=steps + 2)
    assert timing.weights is not None
    # A tensor would travel as shared memory, which goes with its process.
    return timing.step, timing.warm_up, timing.weights.numpy()


def _timed(size: int, steps: int) -> Timing:
    times, warm_ups, weights = zip(*on_ranks(size, partial(_timed_rank, size, steps)), strict=True)
    return Timing(max(times), max(warm_ups), torch.cat([torch.from_numpy(each) for each in weights]))


def _half_alone(steps: int) -> float:
    half = replace(CONV, particles=CONV.particles // 2)
    return swarm_fit(half, steps, "cpu", rule=PSO(), every_n_steps=steps + 2).step


def _unconnected(steps: int) -> Timing:
    """What the machine allows: its cores share caches and memory."""
    return Timing(max(on_ranks(2, partial(_half_alone, steps))), 0.0)


def two_ranks(options: Options) -> Table:
    steps = options.steps(10)
    contenders = {"one rank": partial(_timed, 1), "two ranks": partial(_timed, 2), "halves": _unconnected}
    timings = medians({name: partial(each, steps) for name, each in contenders.items()}, options.repeats)
    limit = Row("speed-up of two unconnected halves", timings["one rank"].step / timings.pop("halves").step)
    speed_up = Row("speed-up of two ranks", timings["one rank"].step / timings["two ranks"].step)
    note = (
        f"One-thread CPU processes with gloo on loopback; the slower rank counts. The time is for each of {steps} "
        "gradient steps, with one swarm step on one fitness batch among them."
    )
    rows = [*time_rows(timings), speed_up, limit, agreement(CONV, timings.values())]
    return Table(f"Two ranks on {CONV}", rows, note)


def _rank_bytes(workload: Workload, size: int) -> int:
    return population_bytes(workload, "cpu", sharded(size))


def rank_memory(options: Options) -> Table:
    rows = []
    for workload in (CONV, LARGE):
        one, two = (max(on_ranks(size, partial(_rank_bytes, workload, size))) for size in (1, 2))
        name = f"{workload.name}, {workload.particles} particles"
        rows += [
            Row(f"{name}: one rank", one / 1e6, "MB"),
            Row(f"{name}: the larger of two ranks", two / 1e6, "MB"),
            Row(f"{name}: memory per rank on two ranks over one rank's", two / one),
        ]
    return Table("Population memory on CPU ranks", rows, FOOTPRINT_NOTE)
