"""The main models of a fit, kept in step with their particles as often as somebody can tell."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from torch.utils.data import get_worker_info

from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.state import State
from lightning_particles.replica.surroundings import reach
from lightning_particles.runtime.lightning import overrides
from lightning_particles.steps.group import Group
from lightning_particles.sync.frequency import LOADER_WIDTH, SyncFrequency, find_frequency, point_at_main
from lightning_particles.sync.group_sync import GroupSync
from lightning_particles.sync.repeating import Batches

When = Literal["batch", "epoch", "always"]
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")


class Sync(list[GroupSync]):
    """One for each group. Every method that changes anything is collective.

    Attributes:
        is_loading: Whether whoever now asks the swarm for a member of the model is the training loader.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        super().__init__(GroupSync(each) for each in groups)
        self._trainer, self._world = groups[0].particles.trainer, groups[0].world
        self.is_loading = False
        self._frequency_for: object = None
        self._learned = SyncFrequency()
        self._undo: list[Callable[[], None]] = []

    def of(self, main: MainModel) -> GroupSync:
        return next(each for each in self if each.group.main is main)

    @property
    def first_is_needed(self) -> bool:
        """Whether the data may depend on the first main model, which makes it, or somebody was given its parts."""
        reloads = self._trainer.reload_dataloaders_every_n_epochs
        return bool(self[0].frequency.each_batch or reloads or self._undo)

    def find_frequency(self, keyed_loader: Any) -> None:
        """Once for each loader, and again after the model has edited its shared objects."""
        trainer = self._trainer
        key = keyed_loader, [each.group.shared_object_edits for each in self]
        if key != self._frequency_for:
            self._frequency_for, loader = key, getattr(keyed_loader, "loader", None)
            for group_sync in self:
                main = group_sync.group.main
                self._undo += point_at_main(reach([loader, trainer.datamodule], LOADER_WIDTH), main)
                group_sync.frequency = find_frequency(trainer, main, loader, self._world) | self._learned

    def has_learned(self, frequency: SyncFrequency) -> bool:
        return self._learned | frequency == self._learned

    def learn(self, frequency: SyncFrequency) -> None:
        """The loader or a transfer hook is about to use the main model. All ranks run the same ones."""
        if not self.has_learned(frequency) and get_worker_info() is None:
            self._learned |= frequency
            for group_sync in self:
                group_sync.frequency |= frequency
            self.bring_up_to_date()

    @property
    def is_stale(self) -> bool:
        return any(each.is_stale for each in self)

    def bring_up_to_date(self) -> None:
        for group_sync in self:
            if group_sync.is_stale:
                group_sync.follow()

    def drop_edits(self, tensors: bool) -> None:
        for group_sync in self:
            group_sync.drop_edits(tensors)

    def follow(self, when: When) -> None:
        """The particles have changed. Bring the main models up to date, if the loader can tell at such a point."""
        for group_sync in self:
            if _is_seen(group_sync, when) or group_sync.frequency.reads_weights:
                group_sync.follow()
            elif group_sync.frequency.each_batch and self._attributes_may_change(group_sync.group):
                group_sync.follow(weights=False)
            else:
                group_sync.is_stale = True

    def take_changes(self, when: When) -> bool:
        """Pass on what anyone may have done to the main models by such a point. Return whether they did anything."""
        changed = [group_sync.take_changes() for group_sync in self if _is_seen(group_sync, when)]
        return any(changed)

    def take_validation(self, main: MainModel, siblings: Collection[str], batches: Batches) -> list[GroupSync]:
        """Pass on what a validation did. Return the groups whose particles had to run it themselves."""
        validated = self.of(main)
        was_repeated, common = validated.take_validation(batches, bool(siblings))
        repeated = [validated] if was_repeated else []
        for group_sync in (each for each in self if each is not validated):
            is_sibling = group_sync.group.name in siblings
            if group_sync.catch_up(batches, has_to=is_sibling and was_repeated):
                repeated.append(group_sync)
            if is_sibling:  # only attributes suit every architecture
                group_sync.write(State(attributes=common.attributes))
        return repeated

    def close(self) -> None:
        self.clear()
        while self._undo:
            self._undo.pop()()

    def _attributes_may_change(self, group: Group) -> bool:
        """A vectorized step changes none, but a hook of every batch may."""
        modules = [each.group.main.module for each in self]
        if not group.together or any(each.copies_edit for each in group.main.copied_callbacks):
            return True
        return any(overrides(module, hook) for module in modules for hook in _BATCH_HOOKS)


def _is_seen(group_sync: GroupSync, when: When) -> bool:
    return when == "always" or (group_sync.frequency.acts if when == "batch" else group_sync.frequency.each_epoch)
