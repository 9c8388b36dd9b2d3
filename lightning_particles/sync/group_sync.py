"""Keeps a main model and its particles in step.

Particles run training. All else runs once, on the main model. It holds the leader's whole state, and what changes on
it reaches every particle. Only rank 0's changes count, so nothing here depends on the number of ranks.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_particles.population.candidate import Candidate
from lightning_particles.population.memory import return_free_pages
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.replica import attributes, layer_hooks
from lightning_particles.replica.metrics import MetricStates, read_metrics
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT, Packed
from lightning_particles.replica.state import State, same_deep
from lightning_particles.replica.uses import StepEdits, Use
from lightning_particles.runtime.lightning import VALIDATION_BATCH_HOOKS, VALIDATION_HOOKS, overrides, rank_zero_warn
from lightning_particles.runtime.patches import uncompiled
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.edits import WeightEdits
from lightning_particles.steps.group import Group
from lightning_particles.steps.particles import Particles
from lightning_particles.sync.frequency import SyncFrequency
from lightning_particles.sync.repeating import Batches, validate_each

_TRAINABLE, _SCHEDULE = "requires_grad", "optimizers"


class GroupSync:
    """Unless it says otherwise, a method is collective.

    Attributes:
        is_stale: Whether the particles have changed since the main model was shown one.
        shown_row: The team that it was shown.
        around_validation: Wraps the validation of the particle in a row.
    """

    def __init__(self, group: Group) -> None:
        self.group, self._main, self._world = group, group.main, group.world
        # Of the running validation: a weight that a hook wrote to without changing it, and a hook that saw values.
        self._idle_edit: str | None = None
        self._deciding_hook: str | None = None
        self.frequency = SyncFrequency()
        self.is_stale, self.shown_row = False, 0
        self.around_validation: Callable[[int], AbstractContextManager[None]] = lambda row: nullcontext()
        self._shown: Callable[[], Candidate | None] = lambda: None
        self._said: set[str] = set()
        named = named_tensors(self._main.module)
        self._mark({name for name, _ in named if name not in self._particles.frozen})

    @property
    def _particles(self) -> Particles:
        return self.group.particles

    def follow(self, weights: bool = True) -> None:
        """Show the followed particle as it is now or, if that is dead, the first that lives."""
        group, row = self.group, self.group.leader
        group.collect()
        alive = self._world.gather_rows(self._particles.healthy(), group.shard)
        row = row if alive[row] else int(alive.argmax())
        self._show(row, group.fetch(row) if weights else {}, {}, with_modes=True)
        self.is_stale = not weights

    def show(self, leader: Candidate, row: int) -> None:
        """A leader that the rule proposed takes all but its tensors and searched values from the best particle."""
        self._show(row, leader.tensors, {path: leader.attributes[path] for path in self._particles.searched.attributes})
        self.is_stale, self._shown = False, weakref.ref(leader)

    def show_tensors_again(self) -> None:
        """Those of the leader that `show` was given. This needs no collective."""
        if leader := self._shown():
            State(leader.tensors).write(self._main.module)

    def rest_on(self, best: Candidate | None) -> None:
        """Before a gradient step, which needs the memory, unless the loader uses the main model. No collective."""
        if best is not None and self.frequency == SyncFrequency():
            self._main.rest_on(best.tensors)
            self.is_stale = True
        if not self.group.together:
            return_free_pages(self._main.module)

    def drop_edits(self, tensors: bool) -> None:
        """What was done to the main model reaches no particle, and goes when it next follows. No collective."""
        self.group.optimizer_sync.ignore_edits()
        self._mark(self._main.changes().tensors if tensors else {})
        self.is_stale = True

    def take_changes(self) -> bool:
        """Pass on what callbacks or the loader did to the main model. Return whether they did anything."""
        changes = self._changes(with_schedule=False)
        if changes and (name := self._conflict(changes)) and (changes.tensors or not self.frequency.acts):
            self._refuse("A loader, or a callback that only some ranks have,", name)
        return self._pass_on(changes)

    @contextmanager
    def watching_hook(self, hook: str) -> Iterator[None]:
        """Around a hook of validation. A clamp that leaves the leader's weights alone may bind in another team."""
        module, before = self._main.module, dict[str, Tensor]()

        def note_edit(name: str) -> None:
            if name not in before:
                before[name] = checksums(module, [name])

        watch = WeightEdits(module, note_edit, notes_values=True)
        # A compiled model would compile again under the watch.
        with watch, uncompiled(), self.group.optimizer_sync.watching_custom_state():
            yield
        if watch.saw_values:
            self._deciding_hook = hook
        for name, checksum in before.items():
            if checksums(module, [name]).equal(checksum):
                self._idle_edit = name
            elif hook == "on_validation_start":
                self.refuse_edit_before_average(f"The model's {hook}", self._main.copied_callbacks)

    def refuse_edit_before_average(self, editor: str, later_callbacks: Iterable[Any]) -> None:
        """In a validation the main model holds the average from the start. No collective."""
        for each in later_callbacks:
            if each.only_averages:
                raise RuntimeError(
                    f"{editor} edits the weights before {each.name} swaps its average in, but the swarm scores and "
                    "validates the average alone; make that edit in on_train_epoch_end."
                )

    def take_validation(self, batches: Batches, has_siblings: bool) -> tuple[bool, State]:
        """Pass on what a validation of the main model did.

        Return whether the particles had to run it themselves, and the changes that they were given in any case.
        """
        changes = self._changes(with_schedule=True)
        if name := self._conflict(changes) if changes else None:
            return True, self.repeat_validation(batches, f"that changes its own {name!r}", may_fail=False)
        if reason := self._reason_to_repeat(changes, has_siblings):
            return True, self.repeat_validation(batches, reason)
        self._idle_edit = self._deciding_hook = None
        self._pass_on(changes)
        return False, changes

    def catch_up(self, batches: Batches, has_to: bool) -> bool:
        """After another group's validation. Return whether these particles ran one too, since it may edit them."""
        edits = self._world.maximum(int(self.group.validation_step))
        validates = overrides(self._main.module, "validation_step")
        if has_to or (validates and (self._has_hooks or self.group.records or edits != StepEdits.NONE)):
            self.group.optimizer_sync.note_schedule()  # only training has stepped this group's schedulers
            self.repeat_validation(batches, "that may edit it")
            return True
        self.take_changes()
        return False

    def repeat_validation(self, batches: Batches, reason: str, may_fail: bool = True) -> State:
        """No particle is rank zero then, so what only the main model has changed is passed on, and returned."""
        changes, earlier, particles = self._changes(with_schedule=True), self._main.baseline, self._particles
        schedule = self.group.optimizer_sync.noted_schedule
        self._idle_edit = self._deciding_hook = None
        self.drop_edits(tensors=True)
        with self.group.as_particles():
            changed = validate_each(self.group, batches, self.around_validation, may_fail)
            self.group.records.update(
                changes.tensors, [_SCHEDULE] if changes.schedule else [], *self._world.gather_objects(changed)
            )
        made = {*self._main.table.names}
        if self._copies_edit_optimizers:
            made.add(_SCHEDULE)
        for module, optimization in zip(particles.modules, particles.optimizations, strict=True):
            own = earlier.difference(module)
            made.update(own.tensors, own.attributes, [_TRAINABLE] * (own.trainable is not None))
            made.update([] if same_deep(optimization.schedule_state(), schedule) else [_SCHEDULE])
        made = made.union(*self._world.gather_objects(made))
        left = State(
            {name: each for name, each in changes.tensors.items() if name not in made},
            {path: each for path, each in changes.attributes.items() if path not in made},
            trainable=None if _TRAINABLE in made else changes.trainable,
            schedule=None if _SCHEDULE in made else changes.schedule,
        )
        self.write(left)
        if not particles.trainer.sanity_checking and self._is_new("validation"):
            console.info(f"Each particle of {self._main.name!r} repeats the validation, since {reason}.")
        return left

    def discard_validation(self) -> State:
        """Undo what a validation did to the main model, and return that. Only resets and the schedule are passed on."""
        changes, start = self._changes(with_schedule=True), self._main.start()
        resets = {path: each for path, each in changes.attributes.items() if _is_reset(each, start.get(path, ABSENT))}
        emptied = {path: each for path, each in changes.metrics.items() if not each}
        kept = replace(changes, tensors={}, attributes=resets, metrics=emptied)
        if name := kept.schedule and self._conflict(kept):
            self._refuse("Under folds, a validation", name)
        self._pass_on(kept)
        if changes:
            self._mark(changes.tensors)
            self.follow()
        return replace(
            changes,
            attributes={path: each for path, each in changes.attributes.items() if path not in resets},
            metrics={path: each for path, each in changes.metrics.items() if each},
        )

    def lacks_code(self) -> bool:
        """Whether validation makes functions, layers or hooks, which no checkpoint holds."""
        live = attributes.entries(self._main.module)
        paths = {*self._main.changes().attributes, *self.group.records}
        for callback in self._main.copied_callbacks:
            paths.update(*(edited for hook, edited in callback.edited.items() if "validation" in hook))
        return bool(self._world.maximum(any(callable(live.get(path)) or layer_hooks.is_hooks(path) for path in paths)))

    def _show(
        self, row: int, tensors: Mapping[str, Tensor], searched: Mapping[str, Any], with_modes: bool = False
    ) -> None:
        def read(module: Any, optimization: Optimization) -> State:
            self.group.flush_metrics()
            state = State.read(module, main.start(), optimization)
            if not optimization.is_custom or len(optimization.groups) != len(main.optimization.groups):
                return state
            return replace(state, optimizers=on_cpu([each.state_dict() for each in optimization.optimizers], copy=True))

        main = self._main
        state = self.group.ask(row, read)
        if with_modes:
            whole = {**main.start(), **state.attributes}
            State(attributes={path: whole[path] for path in whole if path.endswith("training")}).write(main.module)
        self.shown_row = row
        main.show(replace(state, tensors=tensors, attributes=state.attributes | searched, schedule=None))
        self.group.optimizer_sync.show_schedule(state.schedule)
        for path, value in state.attributes.items():
            lost = isinstance(value, Packed) and value.data is None and isinstance(value.kind, tuple)
            lost &= not path.endswith(layer_hooks.GRADIENT)
            if lost and not attributes.same(value, main.baseline.attributes.get(path)) and self._is_new(path):
                rank_zero_warn(
                    f"Training set self.{path} to a function that holds something which cannot be pickled, so "
                    "validation and best_module() do not get it; set it in __init__ or setup, or use a method instead."
                )

    @property
    def _has_hooks(self) -> bool:
        return any(overrides(self._main.module, hook) for hook in (*VALIDATION_HOOKS, *VALIDATION_BATCH_HOOKS))

    @property
    def _copies_edit_optimizers(self) -> bool:
        """In a validation. The main model's lack those edits, so the model may take one back unseen."""
        editors = (each for each in self._main.copied_callbacks if Use.EDITS_OPTIMIZERS in each.use)
        return any("validation" in hook for each in editors for hook in each.hooks)

    def _reason_to_repeat(self, changes: State, has_siblings: bool) -> str | None:
        """Why a validation of another team might not do what that of the leader did."""
        group, copied = self.group, self._main.copied_callbacks
        has_teams = group.shard.total > 1
        # The copies of callbacks must find the model's edits in the order of a plain fit.
        has_copies = any("validation" in hook for each in copied if not each.only_averages for hook in each.hooks)
        names = sorted({*changes.tensors, *self._moved(changes)}) or sorted(group.records)
        if names and (has_teams or has_siblings or has_copies):
            return f"that changes its own {names[0]!r}"
        if replace(changes, attributes={}, metrics={}) and (has_siblings or has_copies):
            return f"that changes its own {_SCHEDULE if changes.schedule else _TRAINABLE!r}"
        if not (has_teams or has_siblings or copied):
            return None
        reason = None
        if self._idle_edit:
            reason = f"that writes to its own {self._idle_edit!r}"
        elif self._has_hooks and self._copies_edit_optimizers:
            reason = "a callback edits its optimizer there"
        elif has_teams and self._deciding_hook:
            reason = f"{self._deciding_hook} takes values from tensors, and may decide by them"
        elif has_teams and group.validation_step == StepEdits.OWN:
            reason = "validation_step may leave values in the model"
        elif has_teams and self._has_hooks and self._teams_differ():
            reason = "its hooks may use an attribute or a setting in which the particles differ"
        return next(filter(None, self._world.gather_objects(reason)), None)

    def _teams_differ(self) -> bool:
        """On this rank, from the leader, in more than tensors and metrics."""
        particles, leader = self._particles, replace(self._main.baseline, tensors={})
        for row in particles.leads:
            if replace(leader.difference(particles.modules[row]), metrics={}):
                return True
        optimizations = (particles.optimizations[row] for row in ([] if self.group.together else particles.leads))
        return any(map(self.group.optimizer_sync.needs_own_edit, optimizations))

    def _mark(self, tensors: Collection[str]) -> None:
        self._main.mark(tensors)
        self.group.optimizer_sync.note_schedule()

    def _changes(self, with_schedule: bool) -> State:
        own = self._main.changes()
        if with_schedule:
            own = replace(own, schedule=self.group.optimizer_sync.changed_schedule())
        changes = self._world.share_object(own, 0)
        if self._world.rank > 0:
            # What this rank's main model did by itself is undone when it is next shown a particle.
            changes.write(self._main.module, self._main.optimization)
        return changes

    def _moved(self, changes: State) -> set[str]:
        """The attributes that were changed, and not merely reset."""
        start = self._main.start()
        return {path for path, value in changes.attributes.items() if not _is_reset(value, start.get(path, ABSENT))}

    def _conflict(self, changes: State) -> str | None:
        """Something that changed on the main model and in which the particles differ. A reset suits them all."""
        main, stacked = self._main, self._particles.storage.stacked
        if weights := [name for name in changes.tensors if name in main.table.names]:
            return weights[0]
        earlier, moved = main.baseline, self._moved(changes)
        found = [name for name in changes.tensors if (stacked[name] != earlier.tensors[name].to(stacked[name])).any()]
        particles = self._particles
        are_alike = self.group.together and not moved & (self.group.space.holders | particles.differing)
        for row in range(min(1, len(particles)) if are_alike else len(particles)):
            if moved:
                found += moved & attributes.changes(particles.modules[row], earlier.attributes).keys()
            if changes.schedule and self.group.optimizer_sync.needs_own_edit(particles.optimizations[row]):
                found.append(_SCHEDULE)
        return min((name for each in self._world.gather_objects(found) for name in each), default=None)

    def _pass_on(self, changes: State) -> bool:
        common = replace(changes, metrics=self._common_metrics(changes.metrics)) if changes.metrics else changes
        self.write(common)
        if changes or self._world.rank > 0:
            self._mark(changes.tensors)
        return bool(common)

    def write(self, state: State) -> None:
        if state:
            with self.group.as_particles():
                for module, optimization in zip(self._particles.modules, self._particles.optimizations, strict=True):
                    state.write(module, optimization)

    def _common_metrics(self, changed: MetricStates) -> MetricStates:
        """A metric that training feeds too keeps each particle's own counts, unless it was reset."""
        self.group.flush_metrics()
        earlier, fed = self._main.baseline.metrics, set()
        if any(changed.values()):
            for own in map(read_metrics, self._particles.modules):
                fed |= {path for path, new in changed.items() if new and not same_deep(own[path], earlier[path])}
        fed = fed.union(*self._world.gather_objects(fed))
        return {path: new for path, new in changed.items() if path not in fed}

    def _refuse(self, who: str, name: str) -> None:
        raise RuntimeError(
            f"{who} changed {name!r} on the model, but each particle has its own, and there is no telling how the "
            "others should change; make that edit in a hook of the model, which every particle runs."
        )

    def _is_new(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new and self._world.rank == 0


def _is_reset(value: Any, start: Any) -> bool:
    return attributes.same(value, start) or value is None or (isinstance(value, list | dict | set) and not value)
