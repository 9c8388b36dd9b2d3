"""Runs the quality benchmark, and prints each task's tables as it finishes."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lightning
import torch

from benchmarks.quality import long_tail, networks, rugged, tuning, two_ranks
from benchmarks.quality.data import FASHION_FILES
from benchmarks.quality.report import markdown
from benchmarks.quality.task import Options, Outcome, Summary, Task
from benchmarks.quality.training import prepare_process

TASKS = {task.name: task for module in (networks, long_tail, rugged, tuning, two_ranks) for task in module.TASKS}
Pending = Callable[[], Outcome]


def main(argv: Sequence[str] | None = None) -> None:
    tasks, options, jobs = _parse(argv)
    start = time.perf_counter()
    print(
        f"Scores on the {options.split} split; seconds are the median for one seed, on one thread. "
        f"{platform.machine()}, {os.cpu_count()} cores, --jobs {jobs}, torch {torch.__version__}, "
        f"Lightning {lightning.__version__}.\n",
        flush=True,
    )
    if options.quick:
        print("With --quick the fits are cut short, so the figures mean nothing.\n")
    os.environ["OMP_NUM_THREADS"] = "1"
    pooled = [task for task in tasks if jobs > 1 and not task.alone]
    if pooled:
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare_process)
        try:
            for tables in _tables(pooled, options, lambda *call: pool.submit(*call).result):
                print(tables, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    if rest := [task for task in tasks if task not in pooled]:
        prepare_process()
        for tables in _tables(rest, options, partial):
            print(tables, flush=True)
    print(f"Finished in {time.perf_counter() - start:.0f} s.")


def _tables(tasks: Sequence[Task], options: Options, submit: Callable[..., Pending]) -> Iterator[str]:
    """Everything is queued at once, so that no process idles. Methods take turns, so that a slow spell hits all."""
    queued = [
        [
            {name: submit(method, options, seed) for name, method in task.methods.items()}
            for seed in options.seed_range(task.seeds)
        ]
        for task in tasks
    ]
    for task, seeds in zip(tasks, queued, strict=True):
        outcomes = [{name: pending() for name, pending in methods.items()} for methods in seeds]
        yield markdown(task, {name: Summary([each[name] for each in outcomes]) for name in task.methods})


def _parse(argv: Sequence[str] | None) -> tuple[list[Task], Options, int]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help="any of: %(choices)s")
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
    args = parser.parse_args(argv)
    if args.jobs < 1 or (args.seeds is not None and args.seeds < 1):
        parser.error("--jobs and --seeds must be at least 1")
    tasks = [TASKS[name] for name in dict.fromkeys(args.tasks)]
    missing = [name for name in FASHION_FILES if not (args.fashion / name).is_file()]
    if missing and (needy := [task.name for task in tasks if task.needs_fashion]):
        parser.error(f"{args.fashion} has no {missing[0]}; pass --fashion FOLDER, or leave out {', '.join(needy)}")
    return tasks, Options(args.fashion, args.split, args.quick, args.seeds), args.jobs


if __name__ == "__main__":
    main()
