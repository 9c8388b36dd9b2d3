"""One scored set of weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

# A smaller tensor costs less to keep than to make again.
_SMALL_BYTES = 1 << 16
Maker = Callable[[], Tensor]


class Deferred(Mapping[str, Tensor]):
    """Tensors by name, of which some are made each time that they are read, and so take no memory in between."""

    def __init__(self, entries: Mapping[str, Tensor | Maker]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        return entry if isinstance(entry, Tensor) else entry()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: Mapping[str, Tensor | Maker]) -> "Deferred":
        return Deferred(self._entries | dict(other))


def is_worth_deferring(stack: Tensor) -> bool:
    """For one row of it."""
    return stack.shape[1:].numel() * stack.element_size() >= _SMALL_BYTES


@dataclass(frozen=True, eq=False)
class Candidate:
    """A particle as it was when scored, or a point that a rule built from the particles. Treat it as read-only.

    Attributes:
        tensors: Parameters and buffers by name, except frozen parameters that the species stores once. Only the
            package's own rules meet `Deferred` ones, which are good for one swarm step.
        label: What it is, such as ``"particle 3"`` or ``"mean"``.
        cost: The fitness, signed so that lower is better. Infinite until scored, and in place of NaN.
        attributes: Plain Python attributes that training changed on the module.
        hyperparameters: Its searched values.
        particle: The global index that it had or, for a point that a rule built, that the best particle had.
        trail: The `steps` at which its ancestry's searched `names` changed, and their `positions` from then on.
        step: The optimizer step at which it was scored. Checkpoints of formats 1 and 2 do not have it.
        team: The size of the team that it, or the best particle, was.
        logged: What its validation logged.
        unsaved: The paths of the attributes that a checkpoint left out, such as functions, layers and hooks.
    """

    tensors: dict[str, Tensor] | Deferred
    label: str
    cost: float = math.inf
    attributes: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    particle: int = 0
    trail: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    team: int = 1
    logged: dict[str, float] = field(default_factory=dict)
    unsaved: list[str] = field(default_factory=list)

    def deferring(self, makers: Mapping[str, Maker]) -> "Candidate":
        """With these in place of some of its tensors."""
        if not makers:
            return self
        own = self.tensors if isinstance(self.tensors, Deferred) else Deferred(self.tensors)
        return replace(self, tensors=own | makers)

    def on(self, device: torch.device) -> "Candidate":
        """With all its tensors made, and on that device. Making a particle's is collective."""
        if isinstance(self.tensors, dict) and all(each.device == device for each in self.tensors.values()):
            return self
        return replace(self, tensors={name: each.to(device) for name, each in self.tensors.items()})

    def completed_from(self, other: "Candidate") -> "Candidate":
        """With those of its `unsaved` attributes that the other has. The hooks of a resumed fit make them again."""
        found = {path: other.attributes[path] for path in self.unsaved if path in other.attributes}
        return replace(self, attributes=found | self.attributes) if found.keys() - self.attributes.keys() else self

    def without_weights(self) -> "Candidate":
        """What it is and how it did, without the means to make a model of it."""
        return replace(self, tensors={}, attributes={}, trail={})
