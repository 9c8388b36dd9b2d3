"""Calls a Trainer's callbacks in Lightning's place, to find out by running them which need a copy on every particle."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning_particles.fit.callbacks import Validated
from lightning_particles.fit.evaluated import START_HOOKS
from lightning_particles.fit.feed import world_of
from lightning_particles.fit.fit import Fit
from lightning_particles.fit.state import SwarmState
from lightning_particles.replica.callbacks import GRADIENT_HOOKS, WIDTH, UserCallback, hooks_to_watch
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.slots import placed
from lightning_particles.replica.state import State
from lightning_particles.replica.surroundings import reach
from lightning_particles.replica.trainer_proxy import CALLBACKS_OF_A_PARTICLE
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.callback_calls import called_by, profiled
from lightning_particles.runtime.lightning import VALIDATION_HOOKS, TrainerFn
from lightning_particles.swarm import copies
from lightning_particles.swarm.callback_setup import CallbackSetup
from lightning_particles.swarm.episode import Episode, WatchedCall
from lightning_particles.swarm.relay import Relay
from lightning_particles.swarm.views import TrainerView, module_view, own_logging
from lightning_particles.sync.frequency import holds_parts, point_at_main
from lightning_particles.sync.originals import Originals
from lightning_particles.sync.validation_edits import ValidationEdits

_CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")
# After these, Lightning asks the training loader for batches.
_BEFORE_LOADING = ("on_train_start", "on_train_epoch_start", "on_train_batch_end", "on_validation_end")


class Dispatcher:
    """For one run of a Trainer. It is the `Session` of the views that callbacks get.

    A callback costs nothing until it reaches for the model. From then on it may hold parts of it, so each of its
    calls finds the main models up to date, and is watched.
    """

    def __init__(self, swarm: Any, state: SwarmState, relay: Relay) -> None:
        self.swarm, self._state, self._relay, self._trainer = swarm, state, relay, swarm.trainer
        self.module_view, self.trainer_view = module_view(self), TrainerView(self)
        self.prefers_species = False
        self.setup = CallbackSetup()
        self._callbacks: dict[int, tuple[Any, UserCallback | None]] = {}
        self._keys: Counter[str] = Counter()
        self._uneven: dict[str, frozenset[str]] = {}  # the hooks of callbacks that only some ranks have
        self._called: set[tuple[str, str]] = set()
        self._mains: list[MainModel] = []
        self._optimizations: dict[MainModel, Optimization] = {}
        self._originals: Originals | None = None
        self._call: WatchedCall | None = None
        self._on_reach: Callable[[], None] | None = None
        self._ranks_wait = False
        self._episodes: dict[UserCallback, tuple[Episode, Any]] = {}  # of a validation, with the instance that runs
        self._edits: ValidationEdits | None = None
        self._on_close = ExitStack()
        self._on_close.enter_context(called_by(self._trainer, self._call_all))

    @property
    def _modules(self) -> list[Any]:
        return [each.module for each in self._mains]

    def close(self) -> None:
        for callback in self._users():
            CALLBACKS_OF_A_PARTICLE.discard(id(callback.original))
        self._on_close.close()
        self._callbacks, self._optimizations, self._episodes, self._mains = {}, {}, {}, []
        self.setup, self._originals = CallbackSetup(), None

    def begin_fit(self, fit: Fit) -> None:
        """Once the particles exist."""
        self._mains = [group.main for group in fit.groups]
        self._point_at_mains()
        fit.callbacks.conclude_validation = self._conclude_validation
        fit.islands.watched = bool(fit.world.maximum(bool(self._users())))  # any may ask for the best at any time
        even = [each for each in self._users() if each.key not in self._uneven]
        if any(group.space.settings or group.space.overridden for group in fit.groups):
            fit.callbacks.check_searched_settings(even)
        self.setup.give_copies(fit, even, self._state.saved if fit.feed.resumed else None)
        self._originals = Originals(self._mains) if even else None

    # What the views tell

    def note(self, use: Use) -> None:
        if self._call:
            self._call.note(use)

    def reach_model(self) -> None:
        self.note(Use.MODEL)
        on_reach, self._on_reach = self._on_reach, None
        if on_reach:
            on_reach()

    def meet_ranks(self) -> None:
        if self._ranks_wait:
            self.reach_model()

    def paused(self) -> AbstractContextManager[None]:
        return self._call.paused() if self._call else nullcontext()

    def modules_with(self, name: str) -> list[Any]:
        first = (self._relay.evaluated or self._relay.main_of(next(iter(self._state.sources)))).module
        if len(self._state.modules) == 1:
            return [first]
        return self._relay.owners(name) or [first, *(each for each in self._state.modules if each is not first)]

    def modules_to_set(self, name: str) -> list[Any]:
        """In a fit, the other models get copies of the callback."""
        return self.modules_with(name)[: 1 if self._call else None]

    # The calls

    def _call_all(self, hook: str, args: tuple[Any, ...], kwargs: dict[str, Any], callbacks: list[Any]) -> None:
        try:
            self._call_each(hook, args, kwargs, callbacks)
        finally:
            if hook == "on_exception":
                self.close()

    def _call_each(self, hook: str, args: tuple[Any, ...], kwargs: dict[str, Any], callbacks: list[Any]) -> None:
        fit = self._state.fit
        if hook == "setup":
            self._begin_run()
        elif hook == "on_load_checkpoint":
            self._drop_states_of_copies(args[0])
        elif fit:
            fit.sync.is_loading = False
        is_uneven = any(hook in each for each in self._uneven.values()) and not self._trainer.interrupted
        if fit and is_uneven:
            fit.sync.bring_up_to_date()
        for callback in callbacks:
            user = self._user(callback)
            with profiled(self._trainer, callback, hook):
                if user and hook in user.hooks and user.key not in self._uneven:
                    self._call_user(user, hook, (*args, *kwargs.values()))
                elif callable(function := getattr(callback, hook)):
                    function(self._trainer, self.swarm, *args, **kwargs)
        if fit and is_uneven and not self._relay.evaluated and hook not in _CHECKPOINT_HOOKS:
            fit.take_changes("always")
        if fit:
            fit.sync.is_loading = hook in _BEFORE_LOADING
        if hook in ("on_fit_end", "on_exception") and fit:
            self._bring_back(fit, with_leader=hook == "on_fit_end" and fit.started)

    def _call_user(self, callback: UserCallback, hook: str, args: tuple[Any, ...]) -> None:
        fit, is_fitting = self._state.fit, self._trainer.state.fn == TrainerFn.FITTING
        if hook in _CHECKPOINT_HOOKS:
            self._on_checkpoint(callback, hook, args[0])
        elif hook == "setup" and is_fitting:
            self._set_up(callback, args)
        elif fit is None or not is_fitting or hook in ("teardown", "on_exception"):
            if not is_fitting and not self._relay.evaluated:
                self._state.show_best()
            with self._as_current(None, None):
                self._invoke(callback, callback.original, hook, args)
        elif hook in GRADIENT_HOOKS:
            pass  # its copies have run in the step
        elif self._relay.evaluated:
            self._in_validation(fit, callback, hook, args)
        elif callback.home is not None:
            surroundings = callback.surroundings(with_data=True)
            fit.callbacks.run(
                callback, hook, copies.arguments_of_copies(fit, callback, hook, args), surroundings, silent=False
            )
        else:
            self._in_training(fit, callback, hook, args)
        if fit and self._originals and hook not in ("teardown", "on_exception", *_CHECKPOINT_HOOKS):
            self._originals.pass_on_edits(fit.sync)

    def _invoke(self, callback: UserCallback, instance: Any, hook: str, args: Sequence[Any]) -> None:
        self.prefers_species = callback.prefers_species
        with placed(((vars(instance), name), log) for name, log in own_logging(self)):
            try:
                getattr(instance, hook)(self.trainer_view, self.module_view, *args)
            except AttributeError as error:
                # It may mean the species by a name that the model has too, as in `pl_module.model.model`.
                module = self.modules_with("")[0]
                if self.prefers_species or not any(
                    error.obj is getattr(module, each, self) for each in self._state.sources
                ):
                    raise
                self.prefers_species = callback.prefers_species = True
                getattr(instance, hook)(self.trainer_view, self.module_view, *args)

    @contextmanager
    def _as_current(self, call: WatchedCall | None, on_reach: Callable[[], None] | None) -> Iterator[None]:
        """A callback may save a checkpoint, and so call others."""
        earlier = self._call, self._on_reach, self._ranks_wait
        self._call, self._on_reach, self._ranks_wait = call, on_reach, False
        try:
            yield
        finally:
            self._call, self._on_reach, self._ranks_wait = earlier

    def _watched(
        self,
        episode: Episode,
        instance: Any,
        hook: str,
        args: Sequence[Any],
        on_begin: Callable[[], None] | None = None,
    ) -> tuple[Use, bool]:
        """Return what the call did here, and whether any rank may have reached the model."""
        callback, fit, world = episode.callback, self._state.fit, world_of(self._trainer)
        call = WatchedCall(self._optimizations, has_gradients=not self._relay.evaluated)

        def begin() -> None:
            if self._ranks_wait:
                self._ranks_wait = False
                world.maximum(True)
            if fit:
                fit.sync.bring_up_to_date()
            if on_begin:
                on_begin()
            call.begin(self._mains, fit.groups if fit else ())

        # Only some ranks may reach for the model, and all are needed to bring it up to date. In the hooks of each
        # batch the others wait to be told at the end of their call. Anywhere else it is cheap to do that beforehand.
        is_rare = "batch" not in hook or (callback.key, hook) not in self._called
        self._called.add((callback.key, hook))
        if fit and (callback.holds_model or (world.size > 1 and is_rare)):
            fit.sync.bring_up_to_date()
        waits = bool(fit and world.size > 1 and fit.sync.is_stale)
        with self._as_current(call, begin):
            self._ranks_wait = waits
            try:
                if callback.holds_model or Use.MODEL in episode.use:
                    self._on_reach = None
                    begin()
                with call.watch:
                    self._invoke(callback, instance, hook, args)
            finally:
                use = call.end(metrics=not self._relay.evaluated)
            reached = call.has_begun or (world.size > 1 and not waits)
            if self._ranks_wait and fit and (reached := bool(world.maximum(False))):
                fit.sync.bring_up_to_date()
        for before in call.watch.before if fit else ():
            if name := before.reshaped():
                before.snapshot.restore()
                raise RuntimeError(
                    f"{callback.name}.{hook} added, removed or reshaped {name!r}, but the particles' storage is fixed "
                    "once a fit has begun; do that in the callback's setup, or to the model before the fit."
                )
        episode.note_call(hook, use, call.watch.places)
        return use, reached

    def _agree(self, episode: Episode) -> Use:
        """What the callback did on any rank."""
        if episode.use & (Use.MODEL | Use.COMPUTES | Use.EDITS):
            episode.note_what_it_kept(self._mains)
        use = episode.use
        for each in world_of(self._trainer).gather_objects(use):
            use |= each
        episode.callback.holds_model |= Use.MODEL in use
        return use

    def _set_up(self, callback: UserCallback, args: tuple[Any, ...]) -> None:
        main = self._relay.main_of(next(iter(self._state.sources)))
        before: list[State] = []
        episode = Episode(callback, with_data=False)
        self._watched(episode, callback.original, "setup", args, lambda: before.append(_read(main)))
        callback.use |= self._agree(episode)
        if callback.is_stock_editor or callback.use & (Use.EDITS | Use.KEEPS_WEIGHTS):
            state = episode.earlier_state(self._modules)
            self.setup.note(callback, state, main, before[0] if before else _read(main))

    def _in_training(self, fit: Fit, callback: UserCallback, hook: str, args: tuple[Any, ...]) -> None:
        if callback.holds_model:
            fit.take_changes("batch" if "batch" in hook else "epoch")  # those of the loader
        with_data = callback.holds_model or "batch" not in hook
        episode = Episode(callback, with_data)
        own, reached = self._watched(episode, callback.original, hook, args)
        use = self._agree(episode) if reached else Use.NOTHING
        if use & (Use.EDITS_ATTRIBUTES | Use.EDITS_TENSORS):
            fit.sync.drop_edits(tensors=Use.EDITS_TENSORS in own)
        copies.plan_copies(fit, episode, use, hook, self._modules)
        if callback.has_copies:
            arguments = copies.arguments_of_copies(fit, None, hook, args)
            data = None if with_data else callback.surroundings(with_data=True)  # it has only now reached the model
            fit.callbacks.run(callback, hook, arguments, episode.surroundings, silent=True)
            if data:
                data.undo()
            if len(fit.groups) > 1:  # a copy may have reached another species' main model
                fit.sync.drop_edits(tensors=Use.EDITS_TENSORS in callback.use)
            if callback.home is not None and Use.ADDS_HOOKS in callback.use:
                for group in fit.groups:
                    fit.callbacks.show(callback, group, group.leader)

    # A validation is one episode, since an edit at its start may be taken back at its end

    def _in_validation(self, fit: Fit, callback: UserCallback, hook: str, args: tuple[Any, ...]) -> None:
        main = self._relay.evaluated
        assert main is not None
        if callback.only_averages:
            return
        if self._edits is None or self._edits.main is not main:
            self._edits = ValidationEdits(main)
        if callback not in self._episodes:
            sync, instance = fit.sync.of(main), callback.original
            if callback.home is not None:
                instance = fit.callbacks.show(callback, sync.group, sync.shown_row)
            self._episodes[callback] = Episode(callback, with_data=True), instance
        episode, instance = self._episodes[callback]
        before: list[Any] = []
        read = partial(lambda edits: before.append(edits.read()), self._edits) if hook in VALIDATION_HOOKS else None
        use, _ = self._watched(episode, instance, hook, args, read)
        if hook in START_HOOKS and Use.EDITS_TENSORS in use:
            users = self._users()
            later = users if hook == START_HOOKS[0] else users[users.index(callback) :]
            fit.sync.of(main).refuse_edit_before_average(f"{callback.name}.{hook}", later)
            if callback.changes_scoring:
                fit.sync.of(main).show_tensors_again()  # they were scored with this edit made
        if use & (Use.EDITS_ATTRIBUTES | Use.EDITS_TENSORS):
            self._edits.note(callback, before[0] if before else None)

    def _conclude_validation(self) -> Validated:
        fit, edits, episodes = self._state.fit, self._edits, self._episodes
        self._edits, self._episodes = None, {}
        if edits is None or fit is None:
            return {}, False
        lasting = edits.close()
        for callback, (episode, _) in episodes.items():
            if callback not in lasting:
                episode.use &= ~(Use.EDITS_ATTRIBUTES | Use.ADDS_HOOKS)
            had_copies = callback.has_copies
            hook = min(each for each in callback.hooks if "validation" in each)
            copies.plan_copies(fit, episode, self._agree(episode), hook, self._modules)
            if callback.has_copies and not had_copies:
                fit.islands.note_change()
        others = [each for each in fit.sync if each.group.main is not edits.main]
        for group_sync in others if any(each.use & Use.EDITS for each in episodes) else ():
            group_sync.drop_edits(tensors=True)
        surroundings = {callback: episode.surroundings for callback, (episode, _) in episodes.items()}
        return surroundings, bool(fit.world.maximum(edits.are_mixed()))

    # The beginning, checkpoints and the end

    def _begin_run(self) -> None:
        self._relay.attach_proxies()
        self._mains = list(self._state.mains.values())
        own = {each.key: each.hooks for each in self._users()}
        if self._trainer.state.fn == TrainerFn.FITTING:
            told = world_of(self._trainer).gather_objects(own)
            self._uneven = {key: each[key] for each in told for key in each if not all(key in other for other in told)}
        self._point_at_mains()

    def _point_at_mains(self) -> None:
        for callback in self._users():
            edges = partial(reach, [callback.original, *callback.variables.helpers], WIDTH)
            for main in self._mains:
                for undo in point_at_main(edges(), main):
                    self._on_close.callback(undo)
                    callback.holds_model = True
            is_fitting = self._trainer.state.fn == TrainerFn.FITTING and callback.key not in self._uneven
            on_any_rank: Callable[[bool], Any] = world_of(self._trainer).maximum if is_fitting else bool
            callback.holds_model = bool(
                on_any_rank(callback.holds_model or holds_parts(edges(), [self.swarm, *self._modules]))
            )
            if on_any_rank(holds_parts(edges(), self._modules)):
                callback.use |= Use.MODEL

    def _drop_states_of_copies(self, checkpoint: dict[str, Any]) -> None:
        """One that ran on a particle gets its state back with that, which may be of another architecture."""
        stored = (self._state.saved or {}).get("callbacks", {}) if self._trainer.state.fn == TrainerFn.FITTING else {}
        for callback in self._users():
            if stored.get(callback.key, {}).get("on_particles"):
                checkpoint["callbacks"].pop(callback.original.state_key, None)

    def _on_checkpoint(self, callback: UserCallback, hook: str, checkpoint: dict[str, Any]) -> None:
        """The copies' entries are with their particles. The original must not put a model's weights for the swarm's."""
        fit, stored = self._state.fit, (self._state.saved or {}).get("callbacks", {})
        is_copied = (
            callback.has_copies
            or callback in self.setup
            or (hook.endswith("load_checkpoint") and callback.key in stored)
        )
        if is_copied and (callback.is_stock_editor or stored.get(callback.key, {}).get("on_particles")):
            return
        can_follow = fit is not None and not self._trainer.interrupted
        if fit and can_follow and (fit.world.size > 1 or callback.holds_model):
            fit.sync.bring_up_to_date()
        with self._as_current(None, fit.sync.bring_up_to_date if fit and can_follow else None):
            given = checkpoint | {"state_dict": self.modules_with("")[0].state_dict()} if is_copied else checkpoint
            self._invoke(callback, callback.original, hook, [given])
        checkpoint |= {key: value for key, value in given.items() if key != "state_dict" or not is_copied}

    def _bring_back(self, fit: Fit, with_leader: bool) -> None:
        for callback in fit.callbacks.copied:
            takes_leader = with_leader and Use.KEEPS_WEIGHTS in callback.use and not callback.only_averages
            island = fit.islands.leading if takes_leader else None
            fit.callbacks.bring_back(callback, (island.group, island.leading_row) if island else None)
        self.setup.reset_averages(self._mains[0].module)

    def _user(self, callback: Any) -> UserCallback | None:
        """None for one that needs no watching."""
        if id(callback) not in self._callbacks:
            user = None
            if hooks_to_watch(callback):
                self._keys[callback.state_key] += 1
                user = UserCallback(callback, f"{callback.state_key} {self._keys[callback.state_key]}", self.swarm)
                user.stands_for_the_model.append(self.module_view)
                user.lent = self._optimizations
            self._callbacks[id(callback)] = callback, user
        return self._callbacks[id(callback)][1]

    def _users(self) -> list[UserCallback]:
        return [user for each in self._trainer.callbacks if (user := self._user(each))]


def _read(main: MainModel) -> State:
    return State.read(main.module, {}, Optimization())
