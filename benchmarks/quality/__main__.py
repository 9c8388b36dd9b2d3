"""Runs the quality benchmark, and prints each task's tables as it finishes."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch

from benchmarks.quality import folds, long_tail, networks, overview, rugged, store, study, two_ranks
from benchmarks.quality.data import FASHION_FILES
from benchmarks.quality.report import markdown
from benchmarks.quality.setups import HALVES
from benchmarks.quality.task import Options, Results, Summary, Task
from benchmarks.quality.training import prepare_process

TASKS = {task.name: task for each in (networks, study, folds, long_tail, rugged, two_ranks) for task in each.TASKS}
Pending = Callable[[], Any]
# A fork saves each process the imports. It is safe on Linux, where nothing has been computed before it.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def main(argv: Sequence[str] | None = None) -> None:
    tasks, args = _parse(argv)
    with tempfile.TemporaryDirectory() as scratch:
        options = Options(args.fashion, args.cache or Path(scratch), args.split, args.quick, args.seeds)
        for task in map(TASKS.__getitem__, args.tasks):
            store.forget(task, args.redo, options)
        _report(tasks, options, args)


def _report(tasks: Sequence[Task], options: Options, args: argparse.Namespace) -> None:
    start = time.perf_counter()
    print(
        f"Scores on the {options.split} split; seconds are the median for one seed, on one thread. "
        f"{platform.machine()}, {os.cpu_count()} cores, --jobs {args.jobs}, torch {torch.__version__}, "
        f"Lightning {lightning.__version__}.\n",
        flush=True,
    )
    if options.quick:
        print("With --quick the fits are cut short, so the figures mean nothing.\n")
    os.environ["OMP_NUM_THREADS"] = "1"
    results: dict[str, Results] = {}
    pooled = [task for task in tasks if args.jobs > 1 and not task.alone]
    if pooled:
        pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context(START_METHOD), prepare_process)
        try:
            results |= _run(pooled, options, lambda *call: pool.submit(*call).result)
        finally:
            pool.shutdown(cancel_futures=True)
    if rest := [task for task in tasks if task not in pooled]:
        prepare_process()
        results |= _run(rest, options, partial)
    print(*filter(None, (overview.overview(results), study.overview(results), folds.overview(results))), sep="\n")
    if args.plot:
        study.plot(results, args.plot)
    print(f"Finished in {time.perf_counter() - start:.0f} s.")


def _run(tasks: Sequence[Task], options: Options, submit: Callable[..., Pending]) -> dict[str, Results]:
    """Everything is queued at once, so that no process idles. Methods take turns, so that a slow spell hits all."""
    tunings = [
        submit(tune, options)
        for task in tasks
        for name, tune in task.tunings.items()
        if name in map(task.needs.get, task.methods)
    ]
    queued = [
        [
            submit(store.rows_of, task, method, options, seed)
            for seed in options.seed_range(task.seeds, task.both_splits)
            for method in task.methods
        ]
        for task in tasks
    ]
    for pending in tunings:
        pending()
    results: dict[str, Results] = {}
    for task, runs in zip(tasks, queued, strict=True):
        rows: dict[str, Summary] = {}
        for pending in runs:
            for name, outcome in pending().items():
                rows.setdefault(name, Summary()).outcomes.append(outcome)
        results[task.name] = rows
        print(markdown(task, rows), flush=True)
    return results


def _parse(argv: Sequence[str] | None) -> tuple[list[Task], argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help="any of: %(choices)s")
    add("--half", choices=HALVES, help="only the networks on which defaults are chosen, or only the others")
    methods = list(dict.fromkeys(name for task in TASKS.values() for name in task.methods))
    add("--methods", nargs="+", choices=methods, default=methods, metavar="METHOD", help="any of: %(choices)s")
    add("--seeds", type=int, help="default: 5, and 7 for the test functions")
    add("--jobs", type=int, default=1, help="one-thread processes to run side by side")
    add(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        metavar="FOLDER",
        help="holds Fashion-MNIST's four .gz files; default: where Debian's dataset-fashion-mnist puts them",
    )
    add("--split", choices=("validation", "test"), default="test", help="choose settings on validation only")
    add("--quick", action="store_true", help="one seed and a few steps, to check that everything runs")
    add("--cache", type=Path, metavar="FOLDER", help="keep results here, and reuse them whatever code made them")
    steps = [*methods, *dict.fromkeys(name for task in TASKS.values() for name in task.tunings)]
    add(
        "--redo",
        nargs="+",
        choices=steps,
        default=[],
        metavar="METHOD",
        help="first drop the chosen tasks' cached results of these methods or tunings, and what was built on them",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the studies' error against time")
    args = parser.parse_args(argv)
    if args.jobs < 1 or (args.seeds is not None and args.seeds < 1):
        parser.error("--jobs and --seeds must be at least 1")
    args.tasks = [name for name in dict.fromkeys(args.tasks) if not args.half or name in HALVES[args.half]]
    tasks = [
        replace(task, methods=chosen)
        for task in map(TASKS.__getitem__, args.tasks)
        if (chosen := {name: method for name, method in task.methods.items() if name in args.methods})
    ]
    if not tasks:
        parser.error("--tasks, --half and --methods leave nothing to run")
    missing = [name for name in FASHION_FILES if not (args.fashion / name).is_file()]
    if missing and (needy := [task.name for task in tasks if task.needs_fashion]):
        parser.error(f"{args.fashion} has no {missing[0]}; pass --fashion FOLDER, or leave out {', '.join(needy)}")
    return tasks, args


if __name__ == "__main__":
    main()
