"""A parameter group as Lightning and callbacks see it in a search."""

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from lightning_particles.search.values import RATES
from lightning_particles.steps.group import Stepper


class FollowedGroup(MutableMapping[str, Any]):
    """Shows the settings with which the followed particle steps, in place of those that the user wrote."""

    def __init__(self, stepper: Stepper, group: dict[str, Any]) -> None:
        self.stepper, self._group, self._rate_was_read = stepper, group, False

    def __getitem__(self, key: str) -> Any:
        if key in RATES:
            reader = sys._getframe(1).f_globals.get("__name__", "")
            self._rate_was_read |= not reader.startswith(("lightning.", "pytorch_lightning."))
            return self._group[key] * self._factor()
        return self.stepper.followed.used(self.stepper.shown.optimizers, self._group, 0).get(key, self._group[key])

    def __setitem__(self, key: str, value: Any) -> None:
        """A callback that reads rates answers in their terms. One that does not is a schedule of the written rate."""
        self._group[key] = value / self._factor() if key in RATES and self._rate_was_read else value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __contains__(self, key: object) -> bool:
        return key in self._group

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def _factor(self) -> float:
        return self.stepper.followed.columns(self.stepper.shown.optimizers, self._group).get("lr", [1.0])[0] or 1e-30
