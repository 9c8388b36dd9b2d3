"""Keeps the settings of the main model's optimizers, such as the rate, in step with those of the particles."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_particles.replica.optimizers import Optimization, edits
from lightning_particles.replica.state import same_deep

# The settings of all parameter groups, with the schedulers' state.
Schedule = dict[str, Any]


class OptimizerSync:
    """Lightning and callbacks see the main model's optimizers, which never step. All else goes through this class."""

    def __init__(self, main: Optimization) -> None:
        self._main = main
        self._settings = main.settings()
        self._schedule = self._schedule_of(main)

    def to_particles(self, optimizations: Iterable[Optimization]) -> None:
        """Pass on the settings that a callback or a validation hook has changed."""
        settings = self._main.settings()
        changes = edits(self._settings, settings)
        if any(changes):
            for optimization in optimizations:
                optimization.update(changes)
            self._settings = settings

    def to_main(self, optimization: Optimization) -> None:
        """Show one particle's settings."""
        self._main.update([_without_name(each) for each in optimization.settings()])
        self.ignore_edits()

    def ignore_edits(self) -> None:
        """The settings on display stay as they are, but do not reach the particles."""
        self._settings = self._main.settings()

    def name_groups(self, prefix: str) -> None:
        """`LearningRateMonitor` needs the names of all parameter groups to differ."""
        for position, group in enumerate(self._main.groups):
            group["name"] = f"{prefix}/{group.get('name', f'pg{position + 1}')}"
        self.ignore_edits()

    # A validation may also step a scheduler. Copying its state is too slow to do in every batch.

    def show_schedule(self, schedule: Schedule) -> None:
        self._main.load_schedule_state(_without_names(schedule))
        self.ignore_edits()
        self.note_schedule()

    def note_schedule(self) -> None:
        """Measure `changed_schedule` from here."""
        self._schedule = self._schedule_of(self._main)

    def changed_schedule(self) -> Schedule | None:
        schedule = self._schedule_of(self._main)
        return None if same_deep(schedule, self._schedule) else schedule

    def has_own_schedule(self, optimization: Optimization) -> bool:
        """Whether a particle's schedule differs from the one that was noted."""
        return not same_deep(self._schedule_of(optimization), self._schedule)

    @staticmethod
    def _schedule_of(optimization: Optimization) -> Schedule:
        return _without_names(optimization.schedule_state())


def _without_names(schedule: Schedule) -> Schedule:
    return schedule | {"settings": [_without_name(each) for each in schedule["settings"]]}


def _without_name(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "name"}
