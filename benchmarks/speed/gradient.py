"""Gradient steps of a whole population: ours beside the peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.speed.agreement import agreement
from benchmarks.speed.arithmetic import at_matrix_rate, step_operations
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_with_own_batches
from benchmarks.speed.peers import Stacked, fused_loop, nytorch_pool, plain_fit
from benchmarks.speed.table import Row, Table, figure
from benchmarks.speed.timing import Timing, medians, time_rows
from benchmarks.speed.workloads import Workload

_LOOP, _UNIT, _RATE = "fused loop", "one plain fit of one model", "rate"
_COLUMNS = ("contender", "ms a step", "speed-up", "cost in plain fits", "share of the matrix rate", "first step, s")
_AUTO, _LOOPED, _COMPILED = (f'execution="{each}"' for each in ("auto", "loop", "compiled"))
# For each column, the contender and the place among its cells.
_OVERVIEW = {
    "loop, ms a step": (_LOOP, 1),
    "auto": (_AUTO, 2),
    "looped": (_LOOPED, 2),
    "compiled": (_COMPILED, 2),
    "`vmap`": ("vmap", 2),
    "`vmap`, compiled": ("vmap, compiled", 2),
    "cost, auto": (_AUTO, 3),
    "cost, compiled": (_COMPILED, 3),
    "share, auto": (_AUTO, 4),
    "compiling, s": (_COMPILED, 5),
}


def against_peers(workload: Workload, options: Options) -> Table:
    steps, operations = options.steps(workload.steps), step_operations(workload)
    contenders = {name: partial(each, steps, options.device) for name, each in _contenders(workload, options).items()}
    timings = medians(contenders | {_RATE: partial(at_matrix_rate, operations, options.device)}, options.repeats)
    floor = timings.pop(_RATE).step
    grid = [_COLUMNS]
    for name, timing in timings.items():
        models = 1 if name == _UNIT else workload.particles
        speed_up = timings[_LOOP].step / timing.step * models / workload.particles
        share = 100 * floor / timing.step * models / workload.particles
        ratios = figure(speed_up, "x"), figure(timing.step / timings[_UNIT].step, "x"), figure(share, "%")
        grid.append((name, figure(1e3 * timing.step), *ratios, figure(timing.warm_up)))
    rows = [Row("matrix-product rate", operations / floor / 1e9, "GFLOP/s")]
    rows += [] if workload.random else [agreement(workload, timings.values())]
    note = f"{steps} steps on own batches. The speed-up is for each model, over the {_LOOP}."
    return Table(f"Gradient steps on {workload}", rows, note, grid)


def overview(tables: Mapping[str, Table]) -> Table:
    """One line for each workload, as in docs/performance.md."""
    grid = [("workload", *_OVERVIEW)]
    for name, table in tables.items():
        cells = {line[0]: line for line in table.grid}
        picked = (cells[each][column] if each in cells else "" for each, column in _OVERVIEW.values())
        grid.append((name, *(cell.replace("x", "\N{MULTIPLICATION SIGN}") for cell in picked)))
    return Table("All workloads", grid=grid)


def _contenders(workload: Workload, options: Options) -> dict[str, Callable[[int, str], Timing]]:
    ours = partial(swarm_with_own_batches, workload)
    contenders = {_LOOP: partial(fused_loop, workload), _AUTO: ours}
    if workload.vectorized:
        contenders[_LOOPED] = partial(ours, execution="loop")
        if "compiled" not in options.without:
            contenders[_COMPILED] = partial(ours, execution="compiled")
        contenders["vmap"] = Stacked(workload, compiled=False)
        if "compiled-peers" not in options.without:
            contenders["vmap, compiled"] = Stacked(workload, compiled=True)
    return contenders | {_UNIT: partial(plain_fit, workload)}


def against_nytorch(workload: Workload, options: Options) -> Table:
    steps, contenders = options.steps(workload.steps), {"ours": swarm_with_own_batches, "NyTorch pool": nytorch_pool}
    timings = medians(
        {name: partial(each, workload, steps, options.device) for name, each in contenders.items()}, options.repeats
    )
    speed_up = Row("speed-up", timings["NyTorch pool"].step / timings["ours"].step)
    rows = [*time_rows(timings), speed_up, agreement(workload, timings.values())]
    return Table(f"NyTorch on {workload}", rows, f"{steps} steps on own batches.")
