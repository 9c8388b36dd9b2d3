"""`python -m tests.generated FIRST LAST` checks the scenarios of those seeds, and prints those that fail."""

import argparse
from collections import Counter

from tests.generated.scenario import run
from tests.support import ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1, help="on two, failures are not made small")
    parser.add_argument("--no-shrink", action="store_true")
    args = parser.parse_args()
    seeds = range(args.first, args.last + 1)
    if args.ranks == 1:
        counts = run(seeds, not args.no_shrink)
    else:  # a few at a time, since the ranks have a time limit
        parts = [ranks.succeeding(2, run, seeds[at : at + 20], False) for at in range(0, len(seeds), 20)]
        counts = sum((max(each, key=lambda rank: rank["failed"]) for each in parts), Counter())
    print(dict(counts))
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
