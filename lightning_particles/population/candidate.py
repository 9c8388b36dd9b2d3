"""One scored set of weights."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Candidate:
    """A particle as it was when scored, or a point that a rule built from the particles. Treat it as read-only.

    Attributes:
        tensors: Parameters and buffers by name, except frozen parameters that the species stores once.
        label: What it is, such as ``"particle 3"`` or ``"mean"``.
        cost: The fitness, signed so that lower is better. Infinite until scored, and in place of NaN.
        attributes: Plain Python attributes that training changed on the module.
        hyperparameters: Its searched values.
        particle: The global index that it had or, for a point that a rule built, that the best particle had.
        trail: The `steps` at which its ancestry's searched `names` changed, and their `positions` from then on.
    """

    tensors: dict[str, Tensor]
    label: str
    cost: float = math.inf
    attributes: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    particle: int = 0
    trail: dict[str, Any] = field(default_factory=dict)

    def without_weights(self) -> "Candidate":
        """What it is and how it did, without the means to make a model of it."""
        return replace(self, tensors={}, attributes={}, trail={})
