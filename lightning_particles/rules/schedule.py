"""Coefficients that change as the fit goes on."""

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NewType


@dataclass(frozen=True)
class Schedule:
    """Goes from `start` to `end` in a straight line over the first `steps` swarm steps, then stays.

    >>> [Schedule(1.0, 0.5, steps=2).at(step) for step in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        if isinstance(self.steps, bool) or not isinstance(self.steps, int) or self.steps < 1:
            raise ValueError(f"steps must be a number of swarm steps, at least 1; got {self.steps!r}.")

    def at(self, step: int) -> float:
        return self.start + (self.end - self.start) * min(1.0, step / self.steps)


if TYPE_CHECKING:
    Coefficient = float | Schedule
    Coefficients = tuple[Coefficient, Coefficient, Coefficient]
else:

    class _Opaque(NewType):
        """Hides a union from Hydra's OmegaConf, which refuses it in a dataclass. jsonargparse looks through it."""

        def __subclasscheck__(self, kind: type) -> bool:
            return issubclass(kind, self.__supertype__)

    Coefficient = _Opaque("float | Schedule", float | Schedule)
    Coefficients = _Opaque("three of float | Schedule", tuple[Coefficient, Coefficient, Coefficient])


def check_coefficient(name: str, value: Any, high: float = math.inf) -> None:
    ends = (value.start, value.end) if isinstance(value, Schedule) else (value,)
    for end in ends:
        if isinstance(end, bool) or not isinstance(end, numbers.Real):
            raise TypeError(f"{name} must be a number or a Schedule, got {value!r}.")
        if not (0 <= float(end) <= high and math.isfinite(end)):
            allowed = "finite and at least 0" if high == math.inf else f"between 0 and {high:g}"
            raise ValueError(f"{name} must be {allowed}, got {value!r}.")
