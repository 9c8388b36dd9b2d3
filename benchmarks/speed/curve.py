"""Cost against population size, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed.agreement import agreement
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_with_own_batches
from benchmarks.speed.peers import Stacked, fused_loop
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import medians
from benchmarks.speed.workloads import SMALL

_CONTENDERS = {
    "SwarmModule": swarm_with_own_batches,
    "fused loop over clones": fused_loop,
    "vmap, no Trainer": lambda workload, *run: Stacked(workload, compiled=False)(*run),
}
_STYLES = ("o-", "s-", "^--")


def curve(options: Options) -> Table:
    sizes, steps = (2, 8) if options.quick else (2, 8, 32, 128), options.steps(15)
    costs: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    rows, checks = [], []
    for size in sizes:
        workload = replace(SMALL, particles=size)
        contenders = {name: partial(each, workload, steps, options.device) for name, each in _CONTENDERS.items()}
        timings = medians(contenders, options.repeats)
        checks.append(agreement(workload, timings.values()))
        for name, timing in timings.items():
            costs[name].append(1e3 * timing.step)
            rows.append(
                Row(f"{size} particles: {name} (first step after {timing.warm_up:.2f} s)", costs[name][-1], "ms")
            )
    title = f"{SMALL.network}, batch {SMALL.batch_size}"
    if options.plot:
        _plot(sizes, costs, f"{title}, {'one CPU thread' if options.device == 'cpu' else 'GPU'}", Path(options.plot))
    worst = max(checks, key=lambda row: (not row.met, row.value))
    return Table(f"Cost against population size: {title}", [*rows, worst], f"{steps} steps.")


def _plot(sizes: Sequence[int], costs: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(6, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (name, values), style in zip(costs.items(), _STYLES, strict=True):
        axes.loglog(sizes, values, style, label=name)
    axes.set(title=title, xlabel="particles", ylabel="ms for one step of the population")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
