"""Watches one of the user's callbacks run on the main models, for one hook or for a whole validation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_particles.replica.callbacks import WIDTH, PackedState, UserCallback
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.optimizer_copies import WatchedState, copy_for, structure_of
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.parts import Parts
from lightning_particles.replica.slots import placed
from lightning_particles.replica.surroundings import Changes, reach
from lightning_particles.replica.uses import Use
from lightning_particles.runtime import graph
from lightning_particles.runtime.lightning import TRAINER
from lightning_particles.runtime.trees import map_tensors
from lightning_particles.steps.group import Group
from lightning_particles.sync.watch import Watch


class Episode:
    """It can put the callback back as it was, so that copies of it can make the same calls.

    Attributes:
        use: What it has done, on this rank.
        places: What it has edited there for the first time in that hook.
        surroundings: As they were at the start.
    """

    def __init__(self, callback: UserCallback, with_data: bool) -> None:
        self.callback, self.use = callback, Use.NOTHING
        self.places: set[str] = set()
        self._own = callback.own_state() if callback.home is None else None
        self.surroundings = callback.surroundings(with_data)

    def note_call(self, hook: str, use: Use, places: set[str]) -> None:
        known = self.callback.edited.setdefault(hook, set())
        self.places |= places - known
        self.use |= use | (Use.EDITS_ANEW if places - known else Use.NOTHING)
        known |= places

    def note_what_it_kept(self, mains: Sequence[MainModel]) -> None:
        modules = [each.module for each in mains]
        if self._own:
            self._own.apply(changes := self._own.undo())
            if changes:
                self.use |= Use.KEEPS_NUMBERS if Use.COMPUTES in self.use else Use.NOTHING
                self.use |= Use.KEEPS_WEIGHTS if _holds_weights(changes, modules) else Use.NOTHING
        self.surroundings.apply(changes := self.surroundings.undo())
        if changes:
            self.use |= Use.NUMBERS_OUTSIDE if Use.COMPUTES in self.use and _holds_numbers(changes) else Use.NOTHING
            self.use |= Use.HANDLES_OUTSIDE if any(type(each) is RemovableHandle for each in _new(changes)) else 0

    def earlier_state(self, modules: Sequence[Any], stay: bool = False) -> PackedState:
        """The callback's state at the start. With `stay`, it keeps that state."""
        assert self._own is not None
        changes = self._own.undo()
        state = self.callback.pack(self.callback.original, modules)
        if not stay:
            self._own.apply(changes)
        return state


def _new(changes: Changes) -> Iterator[Any]:
    return (value for _, _, value in reach(changes.new_values(), WIDTH, with_code=False))


def _holds_numbers(changes: Changes) -> bool:
    held = [*changes.new_values(), *_new(changes)]
    held += [child for each in held for _, child in graph.items(each)]
    return any(issubclass(type(each), float | np.ndarray | np.floating | Tensor | nn.Module) for each in held)


def _holds_weights(changes: Changes, modules: Sequence[Any]) -> bool:
    """Whether it has something with the shape of a weight that is not that weight, or a module with such."""
    held = [each for each in _new(changes) if issubclass(type(each), Tensor | nn.Module)]
    if not held:
        return False
    shapes = {each.shape for module in modules for each in module.parameters()} - {()}
    tables = [Parts(module) for module in modules]
    layers = (each for each in held if issubclass(type(each), nn.Module) and type(each).__name__ != "ModuleView")
    tensors = [*(each for each in held if isinstance(each, Tensor)), *(p for each in layers for p in each.parameters())]
    return any(each.shape in shapes and all(table.name_of(each) is None for table in tables) for each in tensors)


class WatchedCall:
    """One call of a hook. The watch begins when the callback first reaches for the model.

    The callback finds optimizers of its own there, which show the real rates and whose edits go nowhere.

    Args:
        optimizations: Those optimizers by main model, kept from call to call since the callback may hold them.
        has_gradients: Whether the particles' gradients are what a plain model would have at this point.
    """

    def __init__(self, optimizations: dict[MainModel, Optimization], has_gradients: bool) -> None:
        self._optimizations, self._groups = optimizations, list[Group]()
        self.watch = Watch(self._lend_gradients if has_gradients else None)
        self.has_begun = False
        self._stack = ExitStack()

    def begin(self, mains: Sequence[MainModel], groups: Iterable[Group]) -> None:
        self.has_begun = True
        for group in groups:
            own = self._optimization_for(group)
            self._groups.append(group)
            self._stack.enter_context(placed([((vars(vars(group.main.module)[TRAINER]), "optimization"), own)]))
        self.watch.begin([each.module for each in mains])

    def note(self, use: Use) -> None:
        self.watch.use |= use

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the swarm's own work in the middle of the call."""
        shown = (((vars(vars(each.main.module)[TRAINER]), "optimization"), each.shown) for each in self._groups)
        with self.watch.paused(), placed(shown):
            yield

    def end(self, metrics: bool) -> Use:
        with self._stack:
            use = self.watch.findings(metrics)
        for group in self._groups:
            for optimizer in self._optimizations[group.main].optimizers:
                use |= Use.NOTHING if isinstance(optimizer.state, WatchedState) else Use.TRAINING_STATE
                optimizer.state = WatchedState()
            if Use.TRAINING_STATE in use:
                group.main.module.zero_grad()
        return use

    def _optimization_for(self, group: Group) -> Optimization:
        shown, own = group.shown, self._optimizations.get(group.main)
        if own is None or structure_of(own) != structure_of(shown):
            own = self._optimizations[group.main] = copy_for(group.main.module, shown)
        else:
            own.load_schedule_state(shown.schedule_state())
        if group.followed.settings:
            own.update([group.followed.used(shown.optimizers, each, 0) for each in shown.groups])
        for position, optimizer in enumerate(own.optimizers):
            optimizer.state = WatchedState(partial(self._lend_state, group, position))
        return own

    # This call gets copies from a particle of this rank. Later ones run on the particles.

    def _lend_state(self, group: Group, position: int) -> None:
        self.note(Use.TRAINING_STATE)
        with self.paused():
            for own, theirs in self._parameters(group):
                if state := group.particles.optimizations[0].optimizers[position].state.get(theirs):
                    self._optimizations[group.main].optimizers[position].state[own] = map_tensors(Tensor.clone, state)

    def _lend_gradients(self) -> None:
        self.note(Use.TRAINING_STATE)
        with self.paused():
            for own, theirs in (pair for group in self._groups for pair in self._parameters(group)):
                if theirs.grad is not None:
                    own.grad = theirs.grad.to(own, copy=True)

    @staticmethod
    def _parameters(group: Group) -> list[tuple[Any, Any]]:
        group.execution.release()
        theirs = dict(group.particles.modules[0].named_parameters()) if len(group.particles) else {}
        return [(each, theirs[name]) for name, each in group.main.module.named_parameters() if name in theirs]
