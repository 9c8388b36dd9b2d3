"""Gradient steps of a whole population: ours against the peers, and against the ceiling."""

from __future__ import annotations

from functools import partial

from benchmarks.speed.agreement import agreement
from benchmarks.speed.ceiling import hand_batched
from benchmarks.speed.options import Options
from benchmarks.speed.ours import swarm_fit
from benchmarks.speed.peers import TIMED_FITS, bare_loop, nytorch_pool, separate_fits
from benchmarks.speed.table import Row, Table
from benchmarks.speed.timing import medians, time_rows
from benchmarks.speed.workloads import Workload

_OVER_FASTER_LOOP = {"S": 12, "M": 4, "L": 2, "C": 1.2}
_OVER_BARE_LOOP = {"S": 8, "LSTM": 0.9}
_OVER_SEPARATE_FITS = {"S": 40}
_BARE, _FUSED, _POOL, _FITS = "bare loop", "bare loop, fused AdamW", "NyTorch pool", "one Lightning fit per model"


def against_peers(workload: Workload, options: Options) -> Table:
    steps = options.steps(workload.steps)
    contenders = {"ours": swarm_fit, _BARE: bare_loop, _FUSED: partial(bare_loop, fused=True), _FITS: separate_fits}
    if workload.name in _OVER_FASTER_LOOP:
        contenders[_POOL] = nytorch_pool
    timings = medians(
        {name: partial(each, workload, steps, options.device) for name, each in contenders.items()}, options.repeats
    )
    speed_up = {name: each.step / timings["ours"].step for name, each in timings.items()}
    rows = time_rows(timings)
    if _POOL in timings:
        measure = "speed-up over the faster of the NyTorch pool and the bare loop"
        rows.append(Row(measure, min(speed_up[_POOL], speed_up[_BARE]), at_least=_OVER_FASTER_LOOP[workload.name]))
    rows += [
        Row("speed-up over the bare loop", speed_up[_BARE], at_least=_OVER_BARE_LOOP.get(workload.name)),
        Row("speed-up over the bare loop with fused AdamW", speed_up[_FUSED]),
        Row(f"speed-up over {_FITS}", speed_up[_FITS], at_least=_OVER_SEPARATE_FITS.get(workload.name)),
        agreement(workload, timings.values()),
    ]
    note = (
        f"Times are for one step of the population, over {steps} steps on shared, ready-made batches. Unless marked "
        f"fused, all ask for the same default AdamW. {TIMED_FITS} of the separate fits are timed, and scaled up. "
        f"Ours took the {'vectorized' if workload.vectorized else 'loop'} path."
    )
    return Table(f"Gradient steps on {workload}", rows, note)


def against_ceiling(workload: Workload, options: Options) -> Table:
    # Both are fast, so they need more steps than the loops for a steady figure.
    steps = options.steps(3 * workload.steps)
    contenders = {"ours": swarm_fit, "ceiling": hand_batched}
    timings = medians(
        {name: partial(each, workload, steps, options.device) for name, each in contenders.items()}, options.repeats
    )
    ratio = Row("our time over the ceiling's", timings["ours"].step / timings["ceiling"].step, at_most=1.5)
    note = f"{steps} steps. The ceiling is batched by hand with `baddbmm`, in the same Trainer, with fused AdamW."
    return Table(
        f"The ceiling on {workload}", [*time_rows(timings), ratio, agreement(workload, timings.values())], note
    )
