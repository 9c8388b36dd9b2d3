"""Measure a swarm's speed, memory and traffic beside its peers, and print Markdown tables."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.speed import jobs
from benchmarks.speed.callbacks import callback_costs
from benchmarks.speed.checks import check_costs
from benchmarks.speed.curve import curve
from benchmarks.speed.features import extras, own_batches
from benchmarks.speed.gradient import against_nytorch, against_peers, overview
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.moves import against_evox
from benchmarks.speed.options import Options
from benchmarks.speed.ranks import rank_memory, two_ranks
from benchmarks.speed.scaling import scaling
from benchmarks.speed.share import swarm_share
from benchmarks.speed.table import Table
from benchmarks.speed.timing import WARM_UP_STEPS, prepare_process
from benchmarks.speed.traffic import traffic
from benchmarks.speed.workloads import CROWDS, MEDIUM, SMALL, WORKLOADS

GROUPS: dict[str, Callable[[Options], Table]] = {
    **{f"steps-{each.name}": partial(against_peers, each) for each in WORKLOADS},
    **{f"job-{each.name}": partial(jobs.search_against_plain, each) for each in jobs.FAMILIES},
    "architectures": jobs.architectures,
    "lora": jobs.lora,
    **{f"crowd-{each.particles}": partial(against_peers, each) for each in CROWDS},
    **{f"nytorch-{each.name}": partial(against_nytorch, each) for each in (SMALL, MEDIUM)},
    "extras": extras,
    "callbacks": callback_costs,
    "checks": check_costs,
    "batches": own_batches,
    "move-100k": partial(against_evox, 100_000, 10),
    "move-2M": partial(against_evox, 2_000_000, 2),
    "share": swarm_share,
    "ranks-time": two_ranks,
    "ranks-memory": rank_memory,
    "ranks-traffic": traffic,
    "scaling": scaling,
    "curve": curve,
}


def _parse() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="GROUP",
        choices=list(dict.fromkeys([*GROUPS, *map(_family, GROUPS)])),
        help="any of %(choices)s",
    )
    parser.add_argument("--repeats", type=int, help="runs of each contender (default: 3, or 1 with --quick)")
    parser.add_argument("--quick", action="store_true", help="only see that it works; the figures mean nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="the ranks groups stay on the CPU")
    parser.add_argument("--plot", metavar="FILE", help="draw the curve group, cost against population size")
    parser.add_argument(
        "--without",
        nargs="+",
        default=(),
        choices=["compiled", "compiled-peers"],
        help="leave out execution='compiled', or vmap and EvoX under torch.compile",
    )
    args = parser.parse_args()
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    wanted = {*(args.only or GROUPS), *(["curve"] if args.plot else [])}
    repeats = args.repeats or (1 if args.quick else Options.repeats)
    options = Options(repeats, args.quick, args.device, args.plot, tuple(args.without))
    return [name for name in GROUPS if wanted & {name, _family(name)}], options


def _family(group: str) -> str:
    return group.partition("-")[0]


def main() -> int:
    """Contenders that end with different weights fail the run."""
    groups, options = _parse()
    prepare_process()
    print(describe_machine(options.device))
    print(
        f"Contenders run in turn; times are medians of {options.repeats} run(s). Unless a whole fit is timed, "
        f"set-up and {WARM_UP_STEPS} steps are left out, and Trainers have no logger, bar or checkpoints. The time "
        "to the first step is the first run's, with whatever Inductor's cache holds."
    )
    if options.quick:
        print("This is a quick run: its figures mean nothing.")
    faults: list[str] = []
    steps: dict[str, Table] = {}
    fits: dict[str, Table] = {}
    began = time.perf_counter()
    for name in groups:
        start = time.perf_counter()
        table = GROUPS[name](options)
        print(f"\n### {name} ({time.perf_counter() - start:.0f} s)\n\n{table.markdown()}", flush=True)
        faults += [f"- Results differ in {name}: {row.measure}" for row in table.rows if not row.met]
        steps |= {name.partition("-")[2]: table} if _family(name) in ("steps", "crowd") else {}
        fits |= {name.partition("-")[2]: table} if _family(name) == "job" else {}
    for summarise, tables in ((overview, steps), (jobs.overview, fits)):
        if len(tables) > 1:
            print(f"\n### {summarise(tables).markdown()}")
    print(f"\nDone in {time.perf_counter() - began:.0f} s.", *faults, sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
