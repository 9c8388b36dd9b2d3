"""Measures, and the Markdown that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field


def figure(value: float, unit: str = "") -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + unit if unit in ("", "x", "%") else f"{number} {unit}"


@dataclass(frozen=True)
class Row:
    """A value above `at_most` shows a fault, and fails the run."""

    measure: str
    value: float
    unit: str = "x"
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.at_most is None or self.value <= self.at_most


@dataclass
class Table:
    """`grid` is a wider table that goes before the rows. Its first line names the columns."""

    title: str
    rows: list[Row] = field(default_factory=list)
    note: str = ""
    grid: Sequence[Sequence[str]] = ()

    def markdown(self) -> str:
        rows = [("measure", "value"), *((row.measure, figure(row.value, row.unit)) for row in self.rows)]
        return "\n\n".join(filter(None, [self.title, _markdown(self.grid), self.rows and _markdown(rows), self.note]))


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|---" + "|---:" * (len(lines[0]) - 1) + "|", *text[1:]]) if lines else ""
