"""One scored set of weights."""

import math
from dataclasses import dataclass, field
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
    """

    tensors: dict[str, Tensor]
    label: str
    cost: float = math.inf
    attributes: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, float] = field(default_factory=dict)
