"""Converts between tensors with a row for each team and tensors with a row for each member."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_particles.steps.particles import Particles


class Members:
    """For the teams of one rank, or of one chunk.

    Attributes:
        has_leads: False for a later chunk of a team, which only adds its gradient.
        any_followers: Whether any particle here is not a lead.
    """

    def __init__(self, particles: Particles) -> None:
        teams = particles.teams
        self.has_leads = teams[0].has_lead
        self.any_followers = len(teams) < len(particles) or not self.has_leads
        self._counts = [len(team.rows) for team in teams]
        self._are_even = len(set(self._counts)) == 1
        self._rows = [team.rows for team in teams]
        self._leads = particles.leads
        self._sizes = [team.size for team in teams]

    def weights(self, leaves: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Those with a row for each member, and those for all. Autograd then sums the members' gradients.

        A single team's weights need no row for each member, so its layers run as on one large batch.
        """
        if len(self._counts) == 1:
            return {}, {name: leaf.squeeze(0) for name, leaf in leaves.items()}
        return {name: self.repeated(leaf) for name, leaf in leaves.items()}, {}

    def repeated(self, stack: Tensor) -> Tensor:
        if self._are_even:
            return stack.unsqueeze(1).expand(-1, self._counts[0], *stack.shape[1:]).flatten(0, 1)
        return torch.cat([row.expand(count, *row.shape) for row, count in zip(stack, self._counts, strict=True)])

    def of_leads(self, rows: Tensor) -> Tensor:
        if self._are_even:
            return rows[:: self._counts[0]].contiguous()
        return torch.stack([rows[lead] for lead in self._leads])

    def take_gradients(self, leaves: Mapping[str, Tensor], parameters: Sequence[Mapping[str, Tensor]]) -> None:
        """Sum the members'. They keep theirs until a step has succeeded, since one that is repeated may read them."""
        for name, leaf in leaves.items():
            gradients = [own[name].grad for own in parameters]
            if any(each is not None for each in gradients):
                rows = torch.stack([torch.zeros_like(leaf[0]) if each is None else each for each in gradients])
                leaf.grad = (
                    torch.stack([own.sum(0) for own in rows.split(self._counts)]) if self.any_followers else rows
                )

    def give_gradients(
        self, gradients: Mapping[str, Tensor | None], parameters: Sequence[Mapping[str, Tensor]], is_mean: bool
    ) -> None:
        """Every member gets its team's mean. A sum that is still accumulating goes to one of them."""
        for name, stack in gradients.items():
            of_teams = [None] * len(self._rows) if stack is None else stack.unbind()
            for rows, gradient in zip(self._rows, of_teams, strict=True):
                for row in rows:
                    parameters[row][name].grad = gradient if is_mean or row == rows.start else None

    def divide_by_size(self, stack: Tensor) -> None:
        if len(set(self._sizes)) == 1:
            stack.div_(self._sizes[0])
        else:
            for row, size in zip(stack, self._sizes, strict=True):
                row.div_(size)
