"""The networks' results in a few figures: each row's error over the controls'."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping

from benchmarks.quality.controls import STRONG, TUNED, UNTUNED
from benchmarks.quality.report import table
from benchmarks.quality.setups import FLAT, HALVES, SETUPS
from benchmarks.quality.task import Results

GROUPS = HALVES | {"all": tuple(SETUPS), "tables": tuple(FLAT)}


def overview(results: Mapping[str, Results]) -> str:
    results = {name: results[name] for half in HALVES.values() for name in half if name in results}
    return "\n".join(filter(None, (_means(results, TUNED), _means(results, STRONG), _by_task(results))))


def _means(results: Mapping[str, Results], control: str) -> str:
    lines = []
    for row in _rows(results):
        if row == control or not (errors := _ratios(results, row, control)):
            continue
        worst, over_untuned = max(errors, key=errors.__getitem__), _ratios(results, row, UNTUNED)
        behind = ", ".join(name for name, ratio in over_untuned.items() if ratio > 1) or "none"
        lines.append(
            [
                row,
                *(_mean(errors, names) for names in GROUPS.values()),
                f"{errors[worst]:.3f} ({worst})",
                behind if over_untuned and row != UNTUNED else "",
                f"{statistics.geometric_mean(_ratios(results, row, control, 'cpu_seconds').values()):.2f}",
            ]
        )
    header = ["method", *GROUPS, "worst task", f"worse than `{UNTUNED}` on", "CPU time of a fit"]
    legend = "A mean that lacks some of its tasks says how many it has."
    return f"### Over `{control}`, as geometric means\n\n{legend}\n\n{table(header, lines)}\n" if lines else ""


def _by_task(results: Mapping[str, Results]) -> str:
    columns = {row: ratios for row in _rows(results) if row != TUNED and (ratios := _ratios(results, row, TUNED))}
    lines = [
        [name, half, f"{results[name][TUNED].mean:.2f}"]
        + [f"{ratios[name]:.3f}" if name in ratios else "" for ratios in columns.values()]
        for half, names in HALVES.items()
        for name in names
        if TUNED in results.get(name, {})
    ]
    header = ["task", "half", f"`{TUNED}` itself", *columns]
    return f"### Over `{TUNED}`, by task\n\n{table(header, lines)}\n" if columns else ""


def _rows(results: Mapping[str, Results]) -> list[str]:
    return list(dict.fromkeys(row for each in results.values() for row in each))


def _ratios(results: Mapping[str, Results], row: str, control: str, figure: str = "mean") -> dict[str, float]:
    return {
        name: getattr(each[row], figure) / getattr(each[control], figure)
        for name, each in results.items()
        if row in each and control in each
    }


def _mean(ratios: Mapping[str, float], names: Iterable[str]) -> str:
    wanted = list(names)
    if not (found := [ratios[name] for name in wanted if name in ratios]):
        return ""
    return f"{statistics.geometric_mean(found):.3f}" + f" ({len(found)} of {len(wanted)})" * (len(found) < len(wanted))
