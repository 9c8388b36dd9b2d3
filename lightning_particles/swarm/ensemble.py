"""Several models as one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.storage import is_inexact
from lightning_particles.replica.attributes import same
from lightning_particles.runtime.trees import fresh, zip_trees


class Ensemble(nn.Module):
    """Its `forward` gives `combine(outputs)`, which by default is their mean.

    Attributes:
        members: Plain modules of the user's class, the fittest first.
    """

    def __init__(self, members: Iterable[nn.Module], combine: Callable[[list[Any]], Any] | None = None) -> None:
        super().__init__()
        if combine is not None and not callable(combine):
            raise TypeError(f"combine must be a function of the list of outputs, or None; got {combine!r}.")
        self.members, self.combine = nn.ModuleList(members), combine
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A member may edit its input in place.
        outputs = [member(*fresh(args), **fresh(kwargs)) for member in self.members]
        return zip_trees(_mean, outputs) if self.combine is None else self.combine(outputs)


def _mean(values: Sequence[Any]) -> Any:
    first = values[0]
    if all(isinstance(each, Tensor) and is_inexact(each) and each.shape == first.shape for each in values):
        return torch.stack(list(values)).mean(0)
    if all(type(each) is float for each in values):
        return sum(values) / len(values)
    agreeing = isinstance(first, Tensor | bool | int | str | None) and all(same(first, each) for each in values)
    if agreeing or len(values) == 1:
        return first
    kind = f"tensors of {first.dtype} or of different shapes" if isinstance(first, Tensor) else type(first).__name__
    raise TypeError(f"The members' outputs hold {kind}, which have no mean; pass ensemble(combine=fn(outputs)).")
