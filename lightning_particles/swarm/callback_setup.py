"""Callbacks that need copies from the beginning of a fit, because of their `setup`, their kind or a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_particles.fit import saved
from lightning_particles.fit.fit import Fit
from lightning_particles.population.roles import unconfigured
from lightning_particles.replica import attributes
from lightning_particles.replica.callbacks import GRADIENT_HOOKS, PackedState, UserCallback
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.state import State
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.patches import alone


@dataclass
class _SetUp:
    """`main` has had the callback's `setup`, which began with that `state`."""

    state: PackedState
    main: MainModel | None
    undo: State | None
    froze: set[str]


class CallbackSetup:
    """Lightning calls `setup` before there are particles, or the architectures of a search."""

    def __init__(self) -> None:
        self._set_up: dict[UserCallback, _SetUp] = {}

    def __contains__(self, callback: UserCallback) -> bool:
        return callback in self._set_up

    def note(self, callback: UserCallback, state: PackedState, main: MainModel, before: State) -> None:
        """Its `setup` has edited the main model, which was as `before`, or has kept a copy of the weights."""
        changed = attributes.changes(main.module, before.attributes)
        undo = State(attributes={path: before.attributes.get(path, ABSENT) for path in changed})
        froze = set(before.trainable or ()) & _frozen(main)
        self._set_up[callback] = _SetUp(state, main, None if Use.EDITS_TENSORS in callback.use else undo, froze)

    def take_back(self) -> None:
        """Before a search builds other models, which would take over the edits and then get them again."""
        for each in reversed(self._set_up.values()):
            if each.main and each.undo is not None:
                each.undo.write(each.main.module)
                for name in each.froze & _frozen(each.main):
                    each.main.module.get_parameter(name).requires_grad_(True)
                each.main = None

    def finish(self, mains: Sequence[MainModel]) -> None:
        """Run `setup` on the main models that have not had it, and leave room for unfreezing what it froze."""
        for main in mains:
            _share_held_callbacks(main)
        for callback, own in self._set_up.items():
            for main in mains:
                froze = own.froze
                if main is own.main:
                    callback.instance_for(main.module, is_home=True)
                else:
                    froze = set(main.table.names) - _frozen(main) | own.froze
                    main.module.trainer.species = main.name.partition("#")[0]
                    callback.adopt(callback.instance_for(main.module), own.state, main.module)
                    with callback.round(callback.surroundings(with_data=True), []), alone(main.module.trainer.real):
                        callback.call(main.module, "setup", ["fit"])
                    main.follow_structure()
                if callback.is_stock_editor or callback.hooks - {"setup", "teardown"}:
                    _keep_apart(main, _frozen(main) if callback.is_stock_editor else _frozen(main) & froze)

    def give_copies(self, fit: Fit, callbacks: Sequence[UserCallback], population: Mapping[str, Any] | None) -> None:
        """Once the particles exist. `population` is that of the checkpoint from which the fit resumes."""
        mains, stored = [group.main for group in fit.groups], (population or {}).get("callbacks", {})
        for callback in callbacks:
            facts, needs_gradients = stored.get(callback.key), not callback.hooks.isdisjoint(GRADIENT_HOOKS)
            if callback not in self and not facts and not (needs_gradients and fit.settings.gradient):
                continue
            if facts:
                callback.use |= Use(facts["use"])
                callback.copies_edit = facts["copies_edit"]
                callback.edits_as_rank_zero = facts.get("as_rank_zero", False)
            self._give(fit, callback, mains)
            if needs_gradients or callback.runs_on_particles(len(mains)) or (facts and facts["on_particles"]):
                fit.callbacks.move_to_particles(callback, copies_have_run=len(mains) > 1 and callback in self)
        if any(Use.ADDS_HOOKS in each.use for each in self._set_up):
            fit.callbacks.rebind()
        for group in fit.groups:
            for index, module in zip(group.particles.indices, group.particles.modules, strict=True):
                states = saved.whole(population, index).get("callbacks", {}) if population and stored else {}  # type: ignore[arg-type]
                for callback in fit.callbacks.copied:
                    if callback.key in states and callback.key in module.trainer.own_callbacks:
                        with alone(fit.trainer):
                            callback.load(module, states[callback.key])

    def _give(self, fit: Fit, callback: UserCallback, mains: Sequence[MainModel]) -> None:
        modules = [main.module for main in mains]
        if callback not in self:
            state = callback.pack(callback.original, modules)
            fit.callbacks.give(callback, lambda _: state)
            return
        states = {main: callback.pack(callback.instance_for(main.module), [main.module]) for main in mains}
        if self._set_up[callback].main not in mains:
            callback.adopt(callback.original, states[mains[0]], modules[0])
        for module in modules:
            callback.instance_for(module, is_home=True)
        fit.callbacks.give(callback, states.__getitem__)

    def reset_averages(self, module: Any) -> None:
        """After a fit the best weights are the averaged ones, and an earlier average must not replace them."""
        for callback, own in self._set_up.items():
            if callback.only_averages:
                callback.adopt(callback.original, own.state, module)


def _share_held_callbacks(main: MainModel) -> None:
    """An architecture was built with callbacks of its own, which no Trainer calls."""
    called, holders = main.module.trainer.callbacks, attributes.holders(main.module)
    for original in main.table.originals():
        for path, value in attributes.values(original).items():
            prefix, dot, key = path.rpartition(".")
            if any(value is each for each in called) and prefix + dot in holders:
                holders[prefix + dot][key] = value


def _frozen(main: MainModel) -> set[str]:
    return {name for name, each in main.module.named_parameters() if not each.requires_grad}


def _keep_apart(main: MainModel, names: set[str]) -> None:
    """A frozen weight is stored once for all particles, unless its config says otherwise."""
    for name, config in zip(main.table.names, main.table.configs, strict=True):
        given = main.table.given.get(name, {})
        if name in names and "clone" not in given:
            config.clone = True
            if unconfigured(config) or "operational" not in given:
                main.frozen_for_now.add(name)
