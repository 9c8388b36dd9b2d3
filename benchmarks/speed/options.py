"""What the command line asked for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    repeats: int = 3
    quick: bool = False
    device: str = "cpu"
    plot: str | None = None
    without: tuple[str, ...] = ()

    def steps(self, full: int) -> int:
        return 2 if self.quick else full
