"""A parameter group as Lightning and its own callbacks, such as `LearningRateMonitor`, see it."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from lightning_particles.search.values import RATES
from lightning_particles.steps.group import Group


class FollowedGroup(MutableMapping[str, Any]):
    """Shows the settings with which the followed particle steps, in place of those that the user wrote.

    Args:
        name: Takes the place of its own, if given.
    """

    def __init__(self, group: Group, param_group: dict[str, Any], name: str | None) -> None:
        self._group, self._param_group = group, param_group
        self._named = {"name": name} if name else {}

    def __getitem__(self, key: str) -> Any:
        if key in RATES:
            return self._param_group[key] * self._factor()
        searched = self._group.followed.used(self._group.shown.optimizers, self._param_group, 0)
        return (self._param_group | searched | self._named)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._param_group[key] = value / self._factor() if key in RATES else value

    def __delitem__(self, key: str) -> None:
        del self._param_group[key]

    def __contains__(self, key: object) -> bool:
        return key in self._param_group or key in self._named

    def __iter__(self) -> Iterator[str]:
        return iter(self._param_group | self._named)

    def __len__(self) -> int:
        return len(self._param_group | self._named)

    def _factor(self) -> float:
        columns = self._group.followed.columns(self._group.shown.optimizers, self._param_group)
        return columns.get("lr", [1.0])[0] or 1e-30
