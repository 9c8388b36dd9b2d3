"""A fit that goes on with wider ranges. Its particles keep their values, which then lie at other positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit import saved
from lightning_particles.fit.fit import Fit
from lightning_particles.fit.result import Bests
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import decode
from lightning_particles.population.candidate import Candidate
from lightning_particles.rules.view import SEARCH, UNSCALED
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search.distributions import Choice, Distribution
from lightning_particles.search.history import signature
from lightning_particles.search.starts import position_for
from lightning_particles.steps.group import Group

# The entries of a rule's state that are positions.
_POSITIONS = (UNSCALED, f"best/{SEARCH}")


def widened(fit: Fit, earlier: Saved) -> Saved:
    """The population with this rank's particles at their new positions. The islands' bests are moved too."""
    ranges = decode(earlier.get("search")) or {}
    particles, groups = dict(earlier["particles"]), dict(earlier["species"])
    for group in fit.groups:
        new = group.space.search
        old: dict[str, Any] = {name: ranges.get(name) for name in new}
        if old == new or group.name not in groups or groups[group.name].get("ranges") != signature(old):
            continue
        if narrowed := [name for name in new if not _holds(new[name], old[name])]:
            if fit.feed.resumed:
                rank_zero_warn(
                    f"search[{narrowed[0]!r}] no longer holds all of the checkpoint's {old[narrowed[0]]}, so the "
                    "particles get new values, and best_schedule starts again. A range may only be widened."
                )
            continue
        move = _Move(group, old)
        here = [index for index in group.particles.indices if index in particles]
        particles |= {index: move.particle(saved.whole(earlier, index)) for index in here}
        groups[group.name] = groups[group.name] | {"ranges": group.space.signature}
        for result in fit.results_of(group):
            result.bests, result.published = move.bests(result.bests), move.bests(result.published)
    return earlier | {"particles": particles, "species": groups}


class _Move:
    def __init__(self, group: Group, old: Mapping[str, Any]) -> None:
        self._old, self._space = old, group.space

    def particle(self, state: Saved) -> Saved:
        moved = {key: each for key, each in state.items() if key != "team"}
        moved["tensors"] = self._tensors(state["tensors"], [SEARCH])
        moved["rule"] = self._tensors(state["rule"], _POSITIONS)
        return self._tensors(moved, ["trail"])

    def bests(self, bests: Bests) -> Bests:
        return Bests(*(each and self._candidate(each) for each in (bests.best, bests.leader, bests.override)))

    def _candidate(self, candidate: Candidate) -> Candidate:
        if not candidate.trail or candidate.trail["ranges"] != signature(self._old):
            return candidate
        trail = self._tensors(candidate.trail, ["positions"]) | {"ranges": self._space.signature}
        return replace(candidate, tensors=self._tensors(candidate.tensors, [SEARCH]), trail=trail)

    def _tensors(self, table: Mapping[str, Any], keys: Any) -> dict[str, Any]:
        return dict(table) | {key: self._positions(table[key]) for key in keys if key in table}

    def _positions(self, positions: Tensor) -> Tensor:
        """The last dimension counts the names."""
        columns = []
        for column, (name, new) in zip(positions.unbind(-1), self._space.search.items(), strict=True):
            old, own = self._old[name], column.nan_to_num(0.5).clamp(0, 1).flatten().tolist()
            moved = own if old == new else [position_for(new, old.at(each)) for each in own]
            columns.append(column.new_tensor(moved).view_as(column))
        return torch.stack(columns, -1)


def _holds(new: Distribution, old: Any) -> bool:
    if not isinstance(old, Distribution) or (isinstance(new, Choice) and not isinstance(old, Choice)):
        return False
    return all(map(new.holds, old.plain if isinstance(old, Choice) else (old.at(0), old.at(1))))
