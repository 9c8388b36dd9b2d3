"""A parameter group as Lightning and callbacks see it in a search."""

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from lightning_particles.search.values import RATES
from lightning_particles.steps.group import Group


class FollowedGroup(MutableMapping[str, Any]):
    """Shows the settings with which the followed particle steps, in place of those that the user wrote."""

    def __init__(self, group: Group, param_group: dict[str, Any]) -> None:
        self.group, self._param_group, self._rate_was_read = group, param_group, False

    def __getitem__(self, key: str) -> Any:
        if key in RATES:
            reader = sys._getframe(1).f_globals.get("__name__", "")
            self._rate_was_read |= not reader.startswith(("lightning.", "pytorch_lightning."))
            return self._param_group[key] * self._factor()
        return self.group.followed.used(self.group.shown.optimizers, self._param_group, 0).get(
            key, self._param_group[key]
        )

    def __setitem__(self, key: str, value: Any) -> None:
        """A callback that reads rates answers in their terms. One that does not is a schedule of the written rate."""
        self._param_group[key] = value / self._factor() if key in RATES and self._rate_was_read else value

    def __delitem__(self, key: str) -> None:
        del self._param_group[key]

    def __contains__(self, key: object) -> bool:
        return key in self._param_group

    def __iter__(self) -> Iterator[str]:
        return iter(self._param_group)

    def __len__(self) -> int:
        return len(self._param_group)

    def _factor(self) -> float:
        return self.group.followed.columns(self.group.shown.optimizers, self._param_group).get("lr", [1.0])[0] or 1e-30
