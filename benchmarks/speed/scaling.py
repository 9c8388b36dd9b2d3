"""Ten times the particles, and ten times the parameters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from benchmarks.speed.footprint import FOOTPRINT_NOTE, population_bytes
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import medians, time_rows
from benchmarks.speed.workloads import CLASSES, MEDIUM, mlp_workload
from lightning_particles import PSO
from lightning_particles.fit.settings import DEFAULT_INTERVAL

# 74,410 parameters, where M has 7,434.
_WIDE = mlp_workload("wide", (40, 248, 248, CLASSES), MEDIUM.particles, MEDIUM.batch_size, MEDIUM.steps)
_GROWN = {"10x the particles": replace(MEDIUM, particles=10 * MEDIUM.particles), "10x the parameters": _WIDE}


def scaling(options: Options) -> Table:
    steps, workloads = options.steps(DEFAULT_INTERVAL), {"M": MEDIUM} | _GROWN
    fit = partial(swarm_fit, steps=steps, device=options.device, rule=PSO(), every_n_steps=steps, fitness_batches=16)
    timings = medians({name: partial(fit, each) for name, each in workloads.items()}, options.repeats)
    memory = {name: population_bytes(each, options.device) for name, each in workloads.items()}
    rows = time_rows(timings) + [Row(f"{name}: memory", size / 1e6, "MB") for name, size in memory.items()]
    for name in _GROWN:
        rows += [
            Row(f"{name}: time over M's", timings[name].step / timings["M"].step),
            Row(f"{name}: memory over M's", memory[name] / memory["M"]),
        ]
    note = (
        f"The time is for each of {steps} gradient steps on shared batches, with one swarm step among them. The larger "
        f"network is {_WIDE.network}. {FOOTPRINT_NOTE}"
    )
    return Table(f"Scaling from {MEDIUM}", rows, note)
