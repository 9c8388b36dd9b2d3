"""Keeps the main model's optimizers and schedulers in step with those of the particles."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from operator import is_not
from typing import Any

from lightning_particles.replica.optimizer_copies import WatchedState, copy_for, identity_of, structure_of
from lightning_particles.replica.optimizers import Optimization, edits
from lightning_particles.replica.state import same_deep
from lightning_particles.runtime.patches import noting_attributes

# The settings of all parameter groups, with the schedulers' state.
Schedule = dict[str, Any]


class OptimizerSync:
    """Lightning and validation see the main model's optimizers, which never step. All else goes through this class.

    Attributes:
        was_restructured: Whether a hook has added parameter groups, or put in other kinds of optimizer or scheduler.
        on_restructure: Is called after that.
    """

    def __init__(self, main: Optimization) -> None:
        self._main = main
        self._settings, self._structure = main.settings(), structure_of(main)
        self.was_restructured = False
        self.on_restructure: Callable[[], None] = lambda: None
        self.note_schedule()

    def to_particles(self, optimizations: Iterable[Optimization]) -> None:
        """Pass on the settings that a validation hook has changed."""
        settings = self._main.settings()
        changes = edits(self._settings, settings)
        if any(changes):
            for optimization in optimizations:
                optimization.update(changes)
            self._settings = settings

    def to_main(self, optimization: Optimization) -> None:
        """Show one particle's settings."""
        if (structure := structure_of(optimization)) != self._structure:
            vars(self._main).update(vars(copy_for(self._main.module, optimization)))
            self._structure, self.was_restructured = structure, True
            self.note_schedule()
            self.on_restructure()
        self._main.update(optimization.settings())
        self.ignore_edits()

    def ignore_edits(self) -> None:
        """The settings on display stay as they are, but do not reach the particles."""
        self._settings = self._main.settings()

    # A validation may also step a scheduler. Copying its state is too slow to do in every batch.

    def show_schedule(self, schedule: Schedule) -> None:
        # A rank without a particle of the group has not seen a callback put in another kind of scheduler.
        pairs = zip(self._main.schedule_state()["schedulers"], schedule["schedulers"], strict=False)
        schedulers = [new if own.keys() <= new.keys() else own for own, new in pairs]
        self._main.load_schedule_state(schedule | {"schedulers": schedulers})
        self.ignore_edits()
        self.note_schedule()

    def note_schedule(self) -> None:
        """Measure `changed_schedule` from here."""
        self.noted_schedule, self._used_state = self._main.schedule_state(), False
        if not self._main.is_custom:
            for optimizer in self._main.optimizers:
                optimizer.state = WatchedState(lambda: setattr(self, "_used_state", True))
        self._objects = self._noted_objects()

    def watching_custom_state(self) -> AbstractContextManager[None]:
        """A custom optimizer has a particle's real state in a validation, so no `WatchedState` tells of its use."""
        places = [(each, "state") for each in self._main.optimizers if self._main.is_custom]
        return noting_attributes(places, lambda _: setattr(self, "_used_state", True))

    def changed_schedule(self) -> Schedule | None:
        schedule = self._main.schedule_state()
        return schedule if self._went_beyond_settings() or not same_deep(schedule, self.noted_schedule) else None

    def needs_own_edit(self, optimization: Optimization) -> bool:
        """Whether the main model's schedule would not do for a particle, which has another or needs more than that."""
        return self._went_beyond_settings() or not same_deep(optimization.schedule_state(), self.noted_schedule)

    def _went_beyond_settings(self) -> bool:
        now = self._noted_objects()
        return self._used_state or len(now) != len(self._objects) or any(map(is_not, now, self._objects))

    def _noted_objects(self) -> list[Any]:
        return [*identity_of(self._main), *self._main.groups, *(each.state for each in self._main.optimizers)]
