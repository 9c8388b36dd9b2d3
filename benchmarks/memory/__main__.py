"""Peak resident memory, on Linux: `python -m benchmarks.memory`. A copy is the size of the model's weights."""

import argparse

from benchmarks.memory import against_ddp, announced
from benchmarks.speed.machine import describe_machine

_TABLES = ("ddp", "ranks", "announced")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--contenders", nargs="+", choices=against_ddp.CONTENDERS, default=[*against_ddp.CONTENDERS])
    parser.add_argument("--cases", nargs="+", choices=announced.CASES, default=announced.CASES, metavar="CASE")
    parser.add_argument("--short", action="store_true", help="steps enough for the memory, but too few to time")
    parser.add_argument("--quick", action="store_true", help="that, with a quarter of the weights")
    parser.add_argument("--live", action="store_true", help="with the collector off, and without glibc's free heap")
    parser.add_argument("--distributed", action="store_true", help="save distributed checkpoints")
    parser.add_argument("--verbose", action="store_true", help="print each rank's peak in and after every step")
    options = parser.parse_args()
    is_short = options.quick or options.short
    options.width = 184 if options.quick else 384
    options.interval, options.fitness_batches = (3, 2) if is_short else (50, 16)
    print(describe_machine("cpu"), flush=True)
    if "ddp" in options.only:
        print("\nOne GPT on each of two ranks")
        against_ddp.show({name: against_ddp.measure(name, 2, options) for name in options.contenders})
    if "ranks" in options.only:
        print("\nA distributed checkpoint under PSO(), with one particle on each rank")
        short = argparse.Namespace(**vars(options) | {"distributed": True, "interval": 3, "fitness_batches": 2})
        columns = {f"{ranks} ranks": against_ddp.measure("PSO()", ranks, short) for ranks in (2, 4)}
        against_ddp.show({name: {key: each[key] for key in each if "copies" in key} for name, each in columns.items()})
    if "announced" in options.only:
        print("\nOne device, under PSO() unless it says otherwise")
        announced.show(options.cases, options.live, 2 if options.quick else 1)


if __name__ == "__main__":
    main()
