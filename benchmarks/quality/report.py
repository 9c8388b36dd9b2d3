"""A task's results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.quality.task import Results, Summary, Task


def markdown(task: Task, results: Results) -> str:
    seeds = len(next(iter(results.values())).outcomes)
    header = ["method", f"{task.measure}, mean ± sd", *["median"] * task.by_median, "wall, s", "CPU, s"]
    rows = [
        [name, *_figures(each, task.by_median), f"{each.seconds:.2f}", f"{each.cpu_seconds:.2f}"]
        for name, each in results.items()
    ]
    notes = "".join(f"\n- {name}: {note}" for name, each in results.items() if (note := each.outcomes[0].note))
    return f"### {task.name}\n\n{task.setting} Seeds: {seeds}.\n\n{table(header, rows)}\n" + (notes and f"{notes}\n")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _figures(summary: Summary, by_median: bool) -> list[str]:
    if by_median:
        return [f"{summary.mean:.3g} ± {summary.spread:.2g}", f"{summary.median:.3g}"]
    return [f"{summary.mean:.2f} ± {summary.spread:.2f}"]
