"""Runs the particles' own copies of the callbacks that edit the model, or may."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from lightning_particles.fit.evaluated import throw_away
from lightning_particles.fit.searched_settings import SearchedSettings
from lightning_particles.fit.user_hooks import UserHooks
from lightning_particles.replica import attributes
from lightning_particles.replica.callbacks import GRADIENT_HOOKS, PackedState, UserCallback
from lightning_particles.replica.layer_hooks import hooks_of, kind_of_code, kind_of_hooks
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.packing import Packed
from lightning_particles.replica.slots import NOTHING, placed
from lightning_particles.replica.state import State
from lightning_particles.replica.surroundings import Recorded
from lightning_particles.replica.trainer_proxy import CALLBACKS_OF_A_PARTICLE
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.callback_calls import skips_backward
from lightning_particles.runtime.lightning import VALIDATION_BATCH_HOOKS, VALIDATION_HOOKS, rank_zero_warn
from lightning_particles.runtime.patches import alone
from lightning_particles.steps.group import Group
from lightning_particles.sync.repeating import Batches
from lightning_particles.sync.sync import Sync
from lightning_particles.sync.watch import Watch

_BACKWARD = ("backward", "optimizer_zero_grad", "zero_grad", *GRADIENT_HOOKS[:3])
# Gives a hook's arguments after the module, for a particle of a group.
Arguments = Callable[[Group, int], Sequence[Any]]
# The callbacks of a validation with their surroundings before it, and whether the particles must repeat all of it.
Validated = tuple[Mapping[UserCallback, Recorded], bool]


class ParticleCallbacks:
    """Unless it only reads, a method is collective.

    Attributes:
        copied: The callbacks that have copies, in the Trainer's order.
        conclude_validation: Says what the callbacks did in the validation that has just ended.
    """

    def __init__(self, groups: Sequence[Group], sync: Sync, hooks: UserHooks) -> None:
        self._groups, self._sync, self._hooks = groups, sync, hooks
        self._trainer, self._world = groups[0].particles.trainer, groups[0].world
        self._mains = [group.main.module for group in groups]
        self.copied: list[UserCallback] = []
        self.conclude_validation: Callable[[], Validated] = lambda: ({}, False)
        self._checks: list[SearchedSettings] = []
        self._failed: set[UserCallback] = set()
        self._was_validated = False  # since the last step
        for group in groups:
            group.main.copied_callbacks = self.copied

    # Making and moving copies

    def give(self, callback: UserCallback, state_for: Callable[[MainModel], PackedState]) -> None:
        """Every particle gets a copy with the state that suits its main model."""
        callback.has_copies = True
        self.copied.append(callback)
        order = [id(each) for each in self._trainer.callbacks]
        self.copied.sort(key=lambda each: order.index(id(each.original)) if id(each.original) in order else 0)
        for group in self._groups:
            state, particles = state_for(group.main), group.particles
            for row in particles.leads if callback.only_averages else range(len(particles)):
                callback.adopt(callback.instance_for(particles.modules[row]), state, particles.modules[row])
            group.main.module.trainer.own_callbacks.setdefault(callback.key, callback.original)

    def take_away(self, callback: UserCallback) -> None:
        """With one team left, the original sees all that a copy would."""
        callback.has_copies = False
        self.copied.remove(callback)
        for module in (each for group in self._groups for each in (group.main.module, *group.particles.modules)):
            module.trainer.own_callbacks.pop(callback.key, None)

    def check_searched_settings(self, callbacks: Iterable[UserCallback]) -> None:
        """From here on, in every call of their copies."""
        for callback in callbacks:
            self._checks.append(check := SearchedSettings(callback, self._groups))
            callback.around_call = check.around_call

    def rebind(self) -> None:
        """New particles have the main model's hooks and functions, which may use the main model's callbacks."""
        for group in self._groups:
            code = _code_of(group.main.module)
            for module in group.particles.modules:
                code.write(module)

    def move_to_particles(self, callback: UserCallback, copies_have_run: bool) -> None:
        """From here on the original is the copy of this rank's first particle."""
        group = next(each for each in self._groups if len(each.particles))
        module = group.particles.modules[0]
        if copies_have_run:
            callback.adopt(callback.original, callback.pack(callback.instance_for(module), [module]), module)
        else:
            callback.move(self._mains, module)
        callback.home, callback.was_on_particles = group.particles.indices[0], True
        callback.instance_for(module, is_home=True)
        CALLBACKS_OF_A_PARTICLE.add(id(callback.original))
        for main in self._mains:
            if main.trainer.own_callbacks.get(callback.key) is callback.original or callback.only_averages:
                main.trainer.own_callbacks.pop(callback.key, None)
            if not callback.only_averages:
                callback.instance_for(main)

    def show(self, callback: UserCallback, group: Group, row: int) -> Any:
        """Give the main model's copy the state of one team's, and return it."""
        state = group.ask(row, lambda module, _: callback.pack(module.trainer.own_callbacks[callback.key], [module]))
        instance = callback.instance_for(group.main.module)
        callback.adopt(instance, state, group.main.module, only_shown=True)
        vars(instance).update({key: vars(callback.original)[key] for key in state[1] if key in vars(callback.original)})
        return instance

    def bring_back(self, callback: UserCallback, leader: tuple[Group, int] | None) -> None:
        """The original leaves its particle for a main model, with the leader's state if that is given."""
        if callback.home is None:
            return
        group = next(each for each in self._groups if len(each.particles))
        home = group.particles.modules[0]
        state, code = callback.pack(callback.original, [home]), _code_of(home)
        del home.trainer.own_callbacks[callback.key]
        callback.adopt(callback.instance_for(home), state, home)  # a checkpoint may still be saved
        code.write(home)
        if leader:
            module = leader[0].main.module
            callback.adopt(callback.original, callback.pack(self.show(callback, *leader), [module]), module)
        else:
            callback.move([home], group.main.module)
        CALLBACKS_OF_A_PARTICLE.discard(id(callback.original))
        callback.home = None

    def release_trained(self) -> None:
        """The rule may move the weights that began frozen, once a callback has put them to training."""
        for group in self._groups:
            table, waiting = group.main.table, group.main.frozen_for_now
            if waiting:
                trained = group.ask(group.leader, lambda module, optimization: optimization.trained_names(module))
                for name in waiting & trained:
                    vars(table.configs[table.names.index(name)]).pop("operational", None)
                waiting -= trained

    # Running them

    def run(self, callback: UserCallback, hook: str, arguments: Arguments, before: Recorded, silent: bool) -> None:
        """Run one hook of every copy.

        Args:
            before: The callback's surroundings as the hook found them.
            silent: Whether the original has acted already, on a main model.
        """
        self._try_new_edits(callback, [hook], arguments, before)
        looks = not callback.copies_edit and bool("batch" not in hook or callback.use & Use.EDITS)
        found = Use.NOTHING
        with self._round(callback, before):
            for group in self._groups:
                with self._editing(group, callback, hook):
                    for row in self._rows(group, callback):
                        found |= self._call(group, row, callback, hook, arguments(group, row), silent, looks)
            saves = callback.take_saves()
        self._conclude([callback], hook, found, looks)
        for args, kwargs in saves:
            self._trainer.save_checkpoint(*args, **kwargs)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around a gradient step: the copies' hooks on gradients run in it, each before the model's own."""
        callbacks = [each for each in self.copied if not each.hooks.isdisjoint(GRADIENT_HOOKS)]
        with ExitStack() as stack:
            for each in callbacks:
                stack.enter_context(self._round(each, each.surroundings(with_data=False)))
            for group in self._groups if callbacks else ():
                hook = min(callbacks[0].hooks.intersection(GRADIENT_HOOKS))
                reason = f"{callbacks[0].name}.{hook} needs each particle's gradients; the model's own {hook} would not"
                group.execution.loop(reason, quietly=self._world.rank > 0)
                for index, module in zip(group.particles.indices, group.particles.modules, strict=True):
                    stack.enter_context(_before_own_hooks(module, callbacks, GRADIENT_HOOKS, index))
            if self.copied and skips_backward(self._trainer):
                for group in self._groups:
                    group.execution.loop_for_one_step()
                    for module in group.particles.modules if self._was_validated else ():
                        module.zero_grad()  # as Lightning does before a validation
                    slots = ((vars(module), name) for module in group.particles.modules for name in _BACKWARD)
                    stack.enter_context(placed((slot, _do_nothing) for slot in slots))
            self._was_validated = False
            yield
        if callbacks:
            self._raise_refusals()

    @contextmanager
    def after_validation(self, batches: Batches | None) -> Iterator[list[Any]]:
        """The copies run their hooks of a validation. The block adds the syncs whose particles repeat it for the model.

        Only a copy that follows the batches, by its hooks or by those on layers, needs the validation itself.
        Held-out rows must not reach a particle, so under folds there are no `batches`.
        """
        surroundings, is_mixed = self.conclude_validation()
        self._was_validated = True
        callbacks = [each for each in self.copied if each in surroundings]
        for each in [
            each for each in callbacks if batches is None and not each.hooks.isdisjoint(VALIDATION_BATCH_HOOKS)
        ]:
            callbacks.remove(each)
            each.expected_edit = each.new_edits = None
            rank_zero_warn(f"{each.name} follows the held-out batches, so its edits in a validation are discarded.")
        follows = any(
            each.use & Use.ADDS_HOOKS or not each.hooks.isdisjoint(VALIDATION_BATCH_HOOKS) for each in callbacks
        )
        repeated, found = [], Use.NOTHING
        looks = not all(each.copies_edit for each in callbacks)
        for each in callbacks:
            self._try_new_edits(each, VALIDATION_HOOKS, lambda group, row: [], surroundings[each])
        # An average is swapped in only for the sake of other code that runs.
        acting = [each for each in self.copied if each in callbacks or each.only_averages]
        with ExitStack() as stack:
            for each in acting:
                before = each.surroundings(with_data=False) if each.only_averages else surroundings[each]
                stack.enter_context(self._round(each, before))
            for group_sync in self._sync:
                around = partial(self._around_validation, group_sync.group, acting)
                stack.enter_context(placed([((vars(group_sync), "around_validation"), around)]))
            for group_sync in self._sync if batches and (follows or is_mixed) else ():
                assert batches is not None
                group_sync.repeat_validation(batches, f"{' and '.join(each.name for each in callbacks)} takes part")
                repeated.append(group_sync)
            yield repeated
            for group in (each.group for each in self._sync if callbacks and each not in repeated):
                for hook in VALIDATION_HOOKS:
                    for callback in (each for each in acting if hook in each.hooks):
                        with self._editing(group, callback, hook), _in_eval_mode(group):
                            for row in self._rows(group, callback):
                                found |= self._call(
                                    group, row, callback, hook, [], True, looks and callback in callbacks
                                )
        for each in callbacks if repeated else ():  # a whole validation is not watched
            each.copies_edit |= bool(each.use & Use.EDITS)
        if callbacks:
            self._conclude(callbacks, "validation", found, looks)

    @contextmanager
    def _around_validation(self, group: Group, callbacks: Sequence[UserCallback], row: int) -> Iterator[None]:
        """A follower borrows its team's average."""
        particles = group.particles
        module, lead = particles.modules[row], particles.modules[particles.leads[particles.team_of[row]]]
        borrowed = [each for each in callbacks if each.key not in module.trainer.own_callbacks]
        for each in borrowed:
            each.adopt(each.instance_for(module), each.pack(each.instance_for(lead), [lead]), module)
        with _before_own_hooks(module, callbacks, (*VALIDATION_HOOKS, *VALIDATION_BATCH_HOOKS)):
            yield
        for each in borrowed:
            del module.trainer.own_callbacks[each.key]

    def _try_new_edits(
        self, callback: UserCallback, hooks: Sequence[str], arguments: Arguments, before: Recorded
    ) -> None:
        """Before the copies make an edit for the first time, try whether only rank zero makes it."""
        wanted, callback.new_edits = callback.new_edits, None
        if wanted is None:
            return

        def edited(group: Group, row: int, as_rank_zero: bool) -> set[str]:
            callback.edits_as_rank_zero, places = as_rank_zero, set[str]()
            with throw_away(group, row, [callback], hooks == VALIDATION_HOOKS) as module, self._round(callback, before):
                for hook in filter(callback.hooks.__contains__, hooks):
                    (watch := Watch()).begin([module])
                    with suppress(Exception), watch:  # an error will show in the real call
                        callback.call(module, hook, arguments(group, row))
                    watch.findings()
                    places |= watch.places
            return places

        is_guarded = False
        for group in self._groups:
            group.collect()
            for row in group.particles.leads:
                if wanted and not is_guarded:  # the weights of one team may not call for an edit
                    wanted -= (made := edited(group, row, False))
                    is_guarded = bool(wanted and edited(group, row, True) - made)
        callback.edits_as_rank_zero = bool(self._world.maximum(is_guarded))

    def _raise_refusals(self) -> None:
        own = [each.refusal for each in self._checks if each.refusal]
        may_refuse = any(group.space.overridden for group in self._groups)
        for refusals in self._world.gather_objects(own) if may_refuse else ():
            if refusals:
                raise RuntimeError(refusals[0])

    def _call(
        self, group: Group, row: int, callback: UserCallback, hook: str, given: Sequence[Any], silent: bool, looks: bool
    ) -> Use:
        particles, module, watch = group.particles, group.particles.modules[row], Watch()
        is_observer = callback.home is None and not callback.use & Use.EDITS
        particles.seed_particle(row, callback.key, hook, *self._hooks.moment())
        if looks:
            watch.begin([module])
        keeps_up = "validation" not in hook and ("batch" in hook or "epoch" in hook)
        with particles.isolated_call(row, hook, watch_weights=keeps_up), watch if looks else nullcontext():
            try:
                callback.call(module, hook, given, silent or particles.indices[row] != callback.home, logs=not silent)
            except Exception as error:
                if not is_observer:
                    raise
                self._warn_of_failure(callback, hook, error)
        self._hooks.take_logs(group, row, hook)
        return watch.findings()

    def _conclude(self, callbacks: Sequence[UserCallback], hook: str, found: Use, looked: bool) -> None:
        self._raise_refusals()
        for each in self._world.gather_objects(found) if looked else ():
            found |= each
        for callback in callbacks:
            callback.use |= found & (Use.EDITS | Use.ADDS_HOOKS)
            callback.copies_edit |= bool(found & Use.EDITS)
            expected, callback.expected_edit = callback.expected_edit, None
            if expected and not callback.copies_edit:
                raise RuntimeError(
                    f"{callback.name}.{expected} edited the model, but its copies edited no particle. Make the edit "
                    "through pl_module, and do not let it depend on what only the original has, such as a logger."
                )
        edits = any(each.copies_edit for each in callbacks)
        self._hooks.finish(hook, changes_particles=edits)
        if edits:
            self.release_trained()
            self._sync.follow("batch" if "batch" in hook else "epoch")

    def _round(self, callback: UserCallback, before: Recorded) -> AbstractContextManager[None]:
        home = [each.particles.modules[0] for each in self._groups if callback.home in each.particles.indices]
        return callback.round(before, [*self._mains, *home])

    @staticmethod
    def _rows(group: Group, callback: UserCallback) -> Iterable[int]:
        return group.particles.leads if callback.only_averages else group.particles.in_order()

    @contextmanager
    def _editing(self, group: Group, callback: UserCallback, hook: str) -> Iterator[None]:
        """The particles' own errors stay in their isolated calls, so any other is about an edit that cannot be made."""
        particles, main = group.particles, group.main.module
        checks_frozen = particles.frozen and "batch" not in hook and "validation" not in hook
        averages = checks_frozen and callback.use & Use.KEEPS_WEIGHTS
        frozen = {name: main.get_parameter(name).detach().clone() for name in particles.frozen} if averages else {}
        try:
            with group.as_particles(), alone(self._trainer):
                yield
            for name, before in frozen.items():  # the average of a constant differs from it by rounding
                if torch.allclose(main.get_parameter(name), before, rtol=1e-3):
                    main.get_parameter(name).data.copy_(before)
            if checks_frozen:
                particles.check_storage()
            if group.together and len(particles) and _uses_a_callback(particles.modules[0]):
                group.execution.loop(f"{callback.name} has given the model code that uses it", self._world.rank > 0)
        except RuntimeError as error:
            text = str(error).replace("The model ", "It ", 1)
            raise RuntimeError(f"{callback.name}.{hook} cannot act on every particle. {text}") from None

    def _warn_of_failure(self, callback: UserCallback, hook: str, error: Exception) -> None:
        if callback not in self._failed:
            self._failed.add(callback)
            warnings.warn(
                f"{callback.name}.{hook} was tried on every particle, in case that it edits some, and raised "
                f"{error!r}. If it only observes, you can ignore this.",
                stacklevel=1,
            )


def _before_own_hooks(
    module: Any, callbacks: Sequence[UserCallback], hooks: Iterable[str], index: int | None = None
) -> AbstractContextManager[None]:
    """In the block these hooks of a particle first call its copies. With its `index`, they are not all silent."""

    def joined(hook: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with placed(originals):  # a callback may copy the model
                for each in (each for each in callbacks if hook in each.hooks):
                    each.call(module, hook, args, silent=index is None or index != each.home, logs=index is not None)
            return own(*args)

        return call

    used = [hook for hook in hooks if any(hook in each.hooks for each in callbacks)]
    originals = [((vars(module), hook), vars(module).get(hook, NOTHING)) for hook in used]
    return placed([((vars(module), hook), joined(hook, getattr(module, hook))) for hook in used])


@contextmanager
def _in_eval_mode(group: Group) -> Iterator[None]:
    """As around a validation, after which Lightning puts the modes back."""
    modes = [(layer, layer.training) for module in group.particles.modules for layer in module.modules()]
    with placed(((vars(layer), "training"), False) for layer, _ in modes), torch.no_grad():
        yield


def _code_of(module: Any) -> State:
    """Written to a module, this binds the hooks and functions that use a callback to that module's copy of it."""
    changes = attributes.changes(module, {}).items()
    return State(attributes={path: each for path, each in changes if isinstance(each, Packed) and each.kind is None})


def _uses_a_callback(module: Any) -> bool:
    """Under vmap only the first particle's copy would run."""
    functions = (each for each in attributes.values(module).values() if callable(each))
    return None in (*map(kind_of_hooks, hooks_of(module).values()), *map(kind_of_code, functions))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
