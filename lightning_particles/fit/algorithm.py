"""The algorithm: gradient steps, and a swarm step after every few of them. Every rank calls every method."""

from collections.abc import Sequence

from lightning_particles.data.batches import Batches
from lightning_particles.fit import exchange, history
from lightning_particles.fit.islands import Islands
from lightning_particles.fit.joining import join
from lightning_particles.fit.report import Reporter
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import Settings
from lightning_particles.rules.view import Clock
from lightning_particles.steps.group import Group


class Algorithm:
    """`fit/fit.py` calls it from Lightning's hooks, and keeps the main models and the user's hooks in step with it."""

    def __init__(
        self,
        groups: Sequence[Group],
        islands: Islands,
        results: Sequence[IslandResult],
        reporter: Reporter,
        settings: Settings,
    ) -> None:
        self._groups, self._islands, self._reporter, self._settings = groups, islands, reporter, settings
        self._results = results

    def train_batch(self, batches: Sequence[Batches], batch_idx: int, will_update: bool) -> None:
        for group, own in zip(self._groups, batches, strict=True):
            group.compute_gradients(own, batch_idx, will_update)
            if will_update:
                group.reduce_gradients(batch_idx)
                group.update()
            group.particles.keep_in_bounds()

    def after_batch(self, clock: Clock) -> bool:
        """Return whether the particles may have moved."""
        averaged = [island.between_steps(clock) for island in self._islands]
        is_due = clock.passed(clock.pace.interval)
        if is_due:
            self.swarm_step()
        self.schedule_values(clock)
        return is_due or any(averaged)

    def swarm_step(self) -> None:
        self._islands.accept(self._islands.score(), scheduled=True)
        history.record(self._results, self._islands[0].moves + 1)
        self._reporter.log_scoring()
        self._reporter.tell("on_before_move")
        for island in self._islands:
            island.restart_dead()
            island.move()
        exchange.share_parents(self._islands)
        self._apply_values()
        # A gradient fit validates the leader that it just found. Without gradients, the move itself is the progress.
        if not self._settings.gradient:
            self._islands.note_change()
        self._reporter.tell("on_after_move")
        for island in self._islands:
            island.drop_candidates()
        survivors = {island: rows for island in self._islands if (rows := island.survivors())}
        if survivors:
            join(self._islands, survivors)
            self._apply_values()
            self._reporter.tell("on_regrouped")

    def schedule_values(self, clock: Clock) -> None:
        changed = [island.schedule(clock) for island in self._islands]
        if any(changed):
            self._apply_values()

    def _apply_values(self) -> None:
        for group in self._groups:
            group.apply_bounds_and_values()
            group.particles.record_values()
