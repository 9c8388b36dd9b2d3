"""The faces of a fit, kept in step with their particles as often as somebody can tell."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from lightning_particles.fit.feed import Supply
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.replica.main_model import Face
from lightning_particles.runtime.lightning import overrides
from lightning_particles.steps.group import Stepper
from lightning_particles.sync.frequency import find_readers, point_at_face
from lightning_particles.sync.group_sync import Mirror

When = Literal["batch", "epoch", "always"]
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")


class Mirrors(list[Mirror]):
    """One for each group. Every method that changes anything is collective."""

    def __init__(self, steppers: Sequence[Stepper], supply: Supply) -> None:
        super().__init__(map(Mirror, steppers))
        self._supply = supply
        self._readers_of: object = None
        self._undo: list[Callable[[], None]] = []

    def of(self, face: Face) -> Mirror:
        return next(each for each in self if each.stepper.group.face is face)

    def overridden(self, *hooks: str) -> bool:
        return any(overrides(each.stepper.group.face.module, hook) for each in self for hook in hooks)

    @property
    def first_is_needed(self) -> bool:
        """Whether the data, which the first face makes, may depend on its state, or somebody was given its parts."""
        reloads = self._supply.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return bool(self[0].readers.each_batch or reloads or self._undo)

    def find_readers(self) -> None:
        """Once for each loader, and again after the model has edited its surroundings."""
        supply, trainer = self._supply, self._supply.trainer
        key = supply.feed, [each.stepper.surroundings_edited for each in self]
        if key != self._readers_of:
            self._readers_of, loader = key, getattr(supply.feed, "loader", None)
            roots: list[Any] = [loader, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
            for mirror in self:
                self._undo += point_at_face(roots, face := mirror.stepper.group.face)
                mirror.readers = find_readers(trainer, face, loader, supply.world)

    def follow(self, when: When) -> None:
        """Bring the faces up to date, if anyone can tell at such a point."""
        for mirror in self:
            if _is_seen(mirror, when):
                mirror.follow()
            elif mirror.readers.each_batch and (not mirror.stepper.together or self.overridden(*_BATCH_HOOKS)):
                mirror.follow(weights=False)

    def take_changes(self, when: When) -> bool:
        """Pass on what anyone may have done to the faces by such a point. Return whether they did anything."""
        return sum(mirror.take_changes() for mirror in self if _is_seen(mirror, when)) > 0

    def take_validation(
        self, face: Face, siblings: Sequence[str], batches: Callable[[], Iterable[FitnessBatch]]
    ) -> Iterator[Mirror]:
        """Pass on what validating a face did, to its species' other shapes too. Yield those that had to repeat it."""
        changes = self.of(face).validation_changes() if siblings else None
        for mirror in self:
            if changes and mirror.stepper.name in siblings:
                yield from [mirror] * mirror.take_from_sibling(changes, batches)
            elif mirror.stepper.name == face.name:
                yield from [mirror] * mirror.take_validation(batches)
            else:
                mirror.take_changes()

    def close(self) -> None:
        self.clear()
        while self._undo:
            self._undo.pop()()


def _is_seen(mirror: Mirror, when: When) -> bool:
    return when == "always" or (mirror.readers.acts if when == "batch" else mirror.readers.each_epoch)
