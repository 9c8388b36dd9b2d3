"""The mean of several particles' gradients: for a team, and for parameters that a whole species shares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_particles.population.teams import Team
from lightning_particles.population.world import World, as_real, as_rows
from lightning_particles.runtime import pytorch

# By parameter name, the gradients that some particles have. A particle without one is left out.
Gradients = Mapping[str, Sequence[Tensor]]


def team_mean(gradients: Gradients, like: Mapping[str, Tensor], team: Team, exact: bool) -> dict[str, Tensor]:
    """`like` has the parameters. As under DDP, one member's gradient that is not finite spoils the mean."""
    sparse = [name for name, own in gradients.items() if own[0].is_sparse]
    dense = {name: [each.to_dense() for each in own] for name, own in gradients.items()}
    if exact:
        stacks = {
            name: torch.stack([*own, *(torch.zeros_like(own[0]) for _ in range(len(team.rows) - len(own)))])
            for name, own in dense.items()
        }
        everyone = torch.ones(len(team.rows), dtype=torch.bool, device=team.world.device)
        means, finite = exact_mean(stacks, like, everyone, team.size, team.world)
        if team.world.maximum(not finite.all()):
            means = {name: torch.full_like(each, torch.nan) for name, each in means.items()}
    else:
        means = _float_mean(dense, like, team.size, team.world)
    return means | {name: means[name].to_sparse(1) for name in sparse}


def exact_mean(
    stacks: Mapping[str, Tensor], like: Mapping[str, Tensor], counted: Tensor, total: int, world: World
) -> tuple[dict[str, Tensor], Tensor]:
    """The mean of the `counted` rows of all ranks, with the same bits however they are split, and which were finite.

    A row that is not finite is left out. So is a parameter for which no rank has a stack.
    """
    names = _on_any_rank(stacks, like, world)
    rows = [stacks[name] if name in stacks else like[name].new_zeros(len(counted), *like[name].shape) for name in names]
    finite = torch.stack([torch.ones_like(counted), *(as_rows(each).isfinite().all(1) for each in rows)]).all(0)
    return dict(zip(names, world.mean(rows, counted & finite, total), strict=True)), finite


def _float_mean(gradients: Gradients, like: Mapping[str, Tensor], total: int, world: World) -> dict[str, Tensor]:
    """The sum over all ranks, divided by `total`. It takes one all-reduce for each dtype."""
    sums = {}
    for name in _on_any_rank(gradients, like, world):
        first, *others = gradients.get(name) or [torch.zeros_like(like[name])]
        sums[name] = (first / total).contiguous()
        for other in others:
            sums[name].add_(other, alpha=1 / total)
    if world.size > 1:
        for dtype in dict.fromkeys(each.dtype for each in sums.values()):
            parts = [as_real(each).view(-1) for each in sums.values() if each.dtype == dtype]
            reduced = world.all_reduce(torch.cat(parts))
            for part, values in zip(parts, reduced.split([len(each) for each in parts]), strict=True):
                part.copy_(values)
    return sums


def _on_any_rank(own: Mapping[str, object], like: Mapping[str, Tensor], world: World) -> list[str]:
    counts = world.all_reduce(torch.tensor([int(name in own) for name in like])).tolist()
    return [name for name, count in zip(like, counts, strict=True) if count]


class Buckets:
    """For a team with one member on each rank: DDP's reduction, which overlaps with the backward pass.

    Attributes:
        trainable: The parameters that it was made for.
        failure: What a backward pass raised. The ranks are then out of step, so the fit cannot go on.
    """

    def __init__(self, module: nn.Module, world: World) -> None:
        self.trainable = trainable(module)
        self.failure: Exception | None = None
        self._ddp = DistributedDataParallel(
            _Identity(module),
            process_group=world.group,
            find_unused_parameters=True,
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        self._has_sent = self._has_run = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """The other ranks wait for this one's gradients, so it sends some even if the block has no backward pass."""
        self._has_sent = False
        try:
            yield
        except Exception as error:
            self.failure = error if self._has_sent else None
            raise
        finally:
            if not self._has_sent:
                self.watch(0 * as_real(next(iter(self.trainable.values()))).sum()).backward()

    def watch(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass leaves the team's mean in `.grad`."""
        self._has_sent = True
        if self._has_run:
            return self._ddp(loss)
        self._has_run = True
        # The advice is not for the user, who cannot turn the flag off.
        return pytorch.without_warning("find_unused_parameters=True was specified", lambda: self._ddp(loss))


def trainable(module: nn.Module) -> dict[int, nn.Parameter]:
    return {id(each): each for each in module.parameters() if each.requires_grad}


class _Identity(nn.Module):
    """DDP wraps this, since it needs to see only the parameters, which of them are sparse, and the loss."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        )
        in_tables = trainable(self.tables)
        self.weights = nn.ParameterList(each for key, each in trainable(module).items() if key not in in_tables)

    def forward(self, loss: Tensor) -> Tensor:
        return loss
