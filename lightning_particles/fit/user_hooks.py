"""Runs the user's training hooks on the particles, and deals with what any of the user's code leaves behind."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.islands import Islands
from lightning_particles.fit.signals import Signals
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.runtime.lightning import overrides
from lightning_particles.steps.group import Group
from lightning_particles.steps.logs import TrainingLog


class UserHooks:
    """Unless it only reads, a method is collective."""

    def __init__(
        self, groups: Sequence[Group], islands: Islands, feed: Feed, log: TrainingLog, signals: Signals
    ) -> None:
        self._groups, self._islands, self._feed, self._log, self._signals = groups, islands, feed, log, signals

    def overridden(self, *hooks: str) -> bool:
        return any(overrides(group.main.module, hook) for group in self._groups for hook in hooks)

    def call(self, hook: str) -> None:
        if self.overridden(hook):
            for group in self._groups:
                group.call(hook, self.moment())
            self.finish(hook)

    def call_on_batch(self, hook: str, batches: Sequence[Batches], batch_idx: int) -> tuple[list[Any], list[Batches]]:
        """Return the answers, and each group's batches as the hook left them."""
        answers, edited = [], []
        for group, own in zip(self._groups, batches, strict=True):
            given, own = group.call_on_batch(hook, self.moment(), own, batch_idx)
            answers += given
            edited.append(own)
        self.finish(hook)
        return answers, edited

    def take_logs(self, group: Group, row: int, hook: str) -> None:
        particles = group.particles
        self._log.add(particles.proxies[row].take_entries(), particles.modules, stepwise="batch" in hook)

    def finish(self, purpose: str, changes_particles: bool = True) -> Tensor | None:
        """After the user's code has run on the particles: log what it logged, and return the mean loss, if any."""
        if changes_particles:
            self._islands.note_change()
        has_events = self._signals.waiting or any(group.particles.events for group in self._groups)
        loss, any_rank_has_events = self._log.flush(has_events)
        if any_rank_has_events:
            self._signals.agree()
            self._islands.take_events(self._groups, self._feed.resumed)
        for group in self._groups:
            # Sending all weights in every batch would double the traffic, and those batches are watched for edits.
            group.sync_replicas(all_weights=purpose != "step" and "batch" not in purpose)
        self.reseed(purpose)
        return loss

    def reseed(self, purpose: str) -> None:
        """Leave a random state that is the same on every rank, for whatever Lightning runs next."""
        feed = self._feed
        seed_all(derive(feed.seed, "after", purpose, feed.position.total), feed.world.device)

    def moment(self) -> tuple[int, int]:
        return self._feed.trainer.current_epoch, self._feed.position.batch
