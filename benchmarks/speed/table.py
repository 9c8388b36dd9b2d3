"""Measures, their targets, and the Markdown that shows them."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    """A `check` is about correctness, so missing it fails the run."""

    measure: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    check: bool = False

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def markdown(self) -> str:
        target = ""
        if self.at_least is not None:
            target = f"at least {self._shown(self.at_least)}"
        elif self.at_most is not None:
            target = f"at most {self._shown(self.at_most)}"
        verdict = {None: "", True: "met", False: "**missed**"}[self.met]
        return f"| {self.measure} | {self._shown(self.value)} | {target} | {verdict} |"

    def _shown(self, value: float) -> str:
        number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return number + self.unit if self.unit in ("", "x", "%") else f"{number} {self.unit}"


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)
    note: str = ""

    def markdown(self) -> str:
        head = ["| measure | value | target | |", "|---|---:|---|---|"]
        return "\n".join([self.title, "", *head, *(row.markdown() for row in self.rows), "", self.note]).rstrip()
