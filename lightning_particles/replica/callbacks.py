"""One of the user's callbacks, and the copies of it that particles run."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_particles.replica import attributes
from lightning_particles.replica.hooks import DetachedCopies, plain_checkpoint
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import pack, unpack
from lightning_particles.replica.parts import Parts
from lightning_particles.replica.slots import placed
from lightning_particles.replica.surroundings import Changes, Recorded, reach, repoint
from lightning_particles.replica.trainer_proxy import CALLBACKS_OF_A_PARTICLE
from lightning_particles.replica.uses import Use
from lightning_particles.replica.variables import Variables
from lightning_particles.runtime import graph, patches
from lightning_particles.runtime.callback_calls import loop_settings
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import TRAINER, Callback, callbacks
from lightning_particles.runtime.namespaces import CALLBACKS, DATA_MODULES, LOGGERS, both

GRADIENT_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_HOOKS = ("setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_")))
_STOCK_HOOKS = {getattr(kind, name) for kind in CALLBACKS for name in _HOOKS}
_LOGGING = ("log", "log_dict")
_SERVICES = (Dataset, DataLoader, *DATA_MODULES, *CALLBACKS, logging.Logger)
_OPTIMIZATION = ("optimizer", "group", "scheduler", "scheduler config")
WIDTH = 4096


def _stock(*names: str) -> tuple[type, ...]:
    """Not all are in Lightning 2.4."""
    return tuple(kind for name in names if hasattr(callbacks, name) for kind in both(getattr(callbacks, name)))


_AVERAGES = _stock("WeightAveraging")
_STOCK_EDITORS = (*_AVERAGES, *_stock("StochasticWeightAveraging", "BaseFinetuning"))
_RUNS_USER_CODE = (*_STOCK_EDITORS, *_stock("LambdaCallback"))
_STOCK_OBSERVERS = _stock("Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "LearningRateMonitor", "Timer")
# A callback's attributes as bytes, and the names of those that cannot be copied, such as open files.
PackedState = tuple[bytes, list[str]]


def hooks_to_watch(callback: Any) -> frozenset[str]:
    """Those that may do anything to the model. The others are empty, or Lightning's or ours and only observe."""
    found = set()
    for name in _HOOKS:
        function = getattr(hook := getattr(callback, name), "__func__", hook)
        is_known = _is_stock(function) and name not in vars(callback) and not isinstance(callback, _RUNS_USER_CODE)
        if callable(function) and not any(function is each for each in _STOCK_HOOKS) and not is_known:
            found.add(name)
    return frozenset(found)


def _is_stock(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(FRAMEWORKS)


class UserCallback:
    """It begins as an observer, which runs once. From when it `has_copies`, each particle also runs a silent copy.

    Attributes:
        use: All that it has been seen to do, on any rank.
        holds_model: Whether it may have a part of a main model, through which it could read or edit that at any time.
        copies_edit: Whether a copy has been seen to edit its particle.
        expected_edit: The hook in which the original has just made an edit that the copies must make too.
        edited: The names of all that the original has edited, by hook.
        new_edits: Those that its latest call has added on this rank. None if it has added none on any.
        edits_as_rank_zero: Whether it makes some edit only as rank zero, so that its copies have to count as that.
        prefers_species: Whether `pl_module.model` means the species to it, although the model has such a member.
        home: If not None, it runs on the particles alone. The original is then the copy of the particle with this
            index, which is the rank's first, and is not silenced.
        only_averages: Whether it is a plain `WeightAveraging`. One copy serves a team, and since the scoring gives
            the averaged weights, no validation needs it.
        lent: The optimizers that the original is given in place of each main model's, and may hold.
        around_call: Wraps a call of a module's copy, given the hook and its arguments.
        changes_scoring: Whether it put in other weights for the latest scoring.
    """

    def __init__(self, original: Any, key: str, swarm: Any) -> None:
        self.original, self.key, self.name = original, key, type(original).__name__
        self.hooks = hooks_to_watch(original)
        self.variables = Variables(
            type(original), [each for each in vars(original).values() if isinstance(each, FunctionType)], original
        )
        self.is_stock_editor = isinstance(original, _STOCK_EDITORS)
        self.extends_an_observer = isinstance(original, _STOCK_OBSERVERS)
        is_stock = all(_is_stock(getattr(original, name)) for name in self.hooks)
        self.only_averages = isinstance(original, _AVERAGES) and is_stock
        self.use = Use.NOTHING
        self.holds_model = self.has_copies = self.copies_edit = self.changes_scoring = self.prefers_species = False
        self.home: int | None = None
        self.was_on_particles = False
        self.edited: dict[str, set[str]] = {}
        self.new_edits: set[str] | None = None
        self.edits_as_rank_zero = False
        self.around_call: Callable[[Any, str, Any], AbstractContextManager[Any]] = lambda *_: nullcontext()
        self.expected_edit: str | None = None
        self.stands_for_the_model: list[Any] = [swarm]
        self.lent: Mapping[Any, Optimization] = {}
        self._swarm = swarm
        held = (value for _, _, value in reach([original], WIDTH, with_code=False))
        self._services = [each for each in held if isinstance(each, _SERVICES) and each is not original]
        self._round: _Round | None = None

    def needs_copies(self, use: Use, has_teams: bool, models_differ: Callable[[], bool]) -> bool:
        """Given one call on the leader: whether it edits, or might have edited another team or do so later.

        Args:
            models_differ: Whether the teams may differ in more than their tensors.
        """
        if use & (Use.EDITS | Use.TRAINING_STATE):
            return True
        if self.extends_an_observer or not has_teams or Use.SWARM in self.use:
            return False
        if use & (Use.KEEPS_WEIGHTS | Use.KEEPS_NUMBERS):
            return True
        if Use.MODEL in self.use and models_differ():
            return True
        return Use.SEES_VALUES in use and bool(use & (Use.MODEL | Use.COMPUTES))

    @property
    def has_only_observed(self) -> bool:
        return self.home is None and not self.copies_edit and not self.use & (Use.EDITS | Use.KEEPS_WEIGHTS)

    def runs_on_particles(self, groups: int) -> bool:
        """Whether a main model, which trains nothing and changes with the leader, is of no use to the original."""
        has_own_weights = Use.KEEPS_WEIGHTS in self.use and (Use.EDITS_TENSORS in self.use or groups > 1)
        return self.is_stock_editor or has_own_weights or bool(self.use & (Use.TRAINING_STATE | Use.ADDS_HOOKS))

    def state_dict(self) -> dict[str, Any]:
        return {
            "use": int(self.use),
            "copies_edit": self.copies_edit,
            "on_particles": self.was_on_particles,
            "as_rank_zero": self.edits_as_rank_zero,
        }

    # Moving its state

    def pack(self, instance: Any, modules: Sequence[Any]) -> PackedState:
        """What it holds of these modules will stand for the same parts of the module that gets it."""
        name_of = self._namer(instance, modules)
        state = {key: value for key, value in vars(instance).items() if key not in _LOGGING}
        if (data := pack(state, name_of, services=True)) is not None:
            return data, []
        left = [key for key, value in state.items() if pack(value, name_of, services=True) is None]
        return pack({key: state[key] for key in state if key not in left}, name_of, services=True) or b"", left

    def adopt(
        self, instance: Any, state: PackedState, module: Any, keep: Iterable[str] = (), only_shown: bool = False
    ) -> None:
        """Give an instance that state, for that module. Its containers stay the objects that others may hold.

        Args:
            only_shown: Whether the module is a main model. On a rank without its particles, that lacks the parameter
                groups and schedulers that they have added.
        """
        parts, own = Parts(module, _helpers), vars(instance)

        def part(name: Any) -> Any:
            if name == ("self",):
                return instance
            if name[:1] == ("service",):
                return self._services[name[1]]
            if only_shown and name[:1] and name[0] in _OPTIMIZATION and name not in parts.by_name:
                return _Ignores()
            return parts.named(name)

        try:
            values = unpack(state[0], part, module.device)
        except KeyError as error:
            raise RuntimeError(
                f"The callback {self.name} holds {error} of one model, which another architecture or species lacks; "
                "look that up on pl_module in each hook."
            ) from None
        for key in own.keys() - {*values, *state[1], *keep, *_LOGGING}:
            del own[key]
        helpers = parts.by_name.values()
        for key in values.keys() - keep:
            shared = instance is self.original and not any(values[key] is each for each in helpers)
            own[key] = _refilled(own.get(key), values[key]) if shared else values[key]
        own.update({key: _Ignores() for key in state[1] if key not in own})

    def move(self, modules: Sequence[Any], module: Any) -> None:
        """Let the original hold the parts of that module in place of those of these."""
        found: list[Any] = []
        name_of = self._namer(self.original, modules)

        def noting(item: Any) -> Any:
            name = name_of(item)
            if name is not None and name[:1] not in (("service",), ("self",)):
                found.append(name)
            return name

        keep = []
        for key, value in vars(self.original).items():
            found.clear()
            pack(value, noting, services=True)
            keep += [] if found else [key]
        self.adopt(self.original, self.pack(self.original, modules), module, keep)

    def instance_for(self, module: Any, is_home: bool = False) -> Any:
        """The module's own copy. A new one is empty."""
        own = vars(module)[TRAINER].own_callbacks
        if is_home or self.key not in own:
            own[self.key] = self.original if is_home else object.__new__(type(self.original))
        return own[self.key]

    def _namer(self, instance: Any, modules: Sequence[Any]) -> Callable[[Any], Any]:
        known: dict[int, Any] = {id(each): ("service", place) for place, each in enumerate(self._services)}
        known |= {id(each): "" for each in self.stands_for_the_model} | {id(instance): ("self",)}
        known |= {id(each): name for own in self.lent.values() for name, each in _parts_of(own).items()}
        tables = [Parts(module, _helpers) for module in modules]

        def name_of(item: Any) -> Any:
            if isinstance(item, (*LOGGERS, _Ignores)):
                raise TypeError("only the original writes")
            names = (known.get(id(item)), *(each.name_of(item) for each in tables))
            return next((name for name in names if name is not None), None)

        return name_of

    # Running its copies

    def own_state(self) -> Recorded:
        cells = {place: graph.cell_contents(each) for place, each in enumerate(self.variables.own)}  # type: ignore[arg-type]
        return Recorded({"self": self.original, **cells}, self.variables.own, self._swarm)

    def surroundings(self, with_data: bool) -> Recorded:
        """All that its copies share, and could change."""
        roots: dict[Any, Any] = {(place, key): each for place, (_, key, each) in enumerate(self.variables.edges())}
        scopes, trainer = self.variables.scopes, self._swarm.trainer
        if with_data:
            loader = trainer.train_dataloader
            roots |= {"datamodule": trainer.datamodule, "train_dataloader": getattr(loader, "loader", loader)}
            others = [each for each in trainer.callbacks if each is not self.original and not _is_stock(type(each))]
            roots |= {("held", place): each for place, each in enumerate([*self._services, *others])}
        # After a validation the copies of all callbacks run in turns, and one must not undo what another has done.
        in_turns = trainer.validating or trainer.sanity_checking or not with_data
        roots = {
            key: each
            for key, each in roots.items()
            if not isinstance(each, CALLBACKS) or not (in_turns or id(each) in CALLBACKS_OF_A_PARTICLE)
        }
        return Recorded(roots, [*scopes, *loop_settings(trainer)], self._swarm)

    @contextmanager
    def round(self, before: Recorded, modules: Sequence[Any]) -> Iterator[None]:
        """Each copy that runs in the block finds the surroundings as `before`. Only the original's edits stay.

        Where the surroundings hold parts of these modules, a copy finds its own module's.
        """
        earlier, self._round = self._round, _Round(before, before.undo())
        edges = self.variables.edges()
        edges += reach((value for _, _, value in edges), WIDTH, with_code=False)
        names: dict[int, Any] = {id(each): "" for each in self.stands_for_the_model}
        if any(not isinstance(value, (*graph.SCALARS, FunctionType)) for _, _, value in edges):
            for module in modules:
                names |= Parts(module, _helpers).names
        self._round.names = names
        self._round.edges = [each for each in edges if id(getattr(each[2], "__self__", each[2])) in names]
        try:
            yield
        finally:
            before.apply(self._round.lasting)
            self._round = earlier

    def call(self, module: Any, hook: str, arguments: Sequence[Any], silent: bool = True, logs: bool = False) -> None:
        """Run a hook of the module's own copy. With `logs`, even a silent one logs. Call this inside a `round`."""
        proxy, own = vars(module)[TRAINER], self._round
        instance = proxy.own_callbacks[self.key]
        assert own is not None
        with self.around_call(module, hook, arguments), ExitStack() as stack:
            own.before.apply(own.edits.get(id(module), Changes()))
            stack.callback(self._close_call, id(module), hook, silent)
            if own.edges:
                parts = Parts(module, _helpers).by_name
                for undo in repoint(own.edges, lambda part: parts.get(own.names.get(id(part))))[0]:
                    stack.callback(undo)
            if not logs:
                stack.enter_context(placed([((vars(proxy), "publish"), lambda entry: None)]))
            if silent:
                stack.enter_context(proxy.silenced(is_rank_zero=self.edits_as_rank_zero))
                stack.enter_context(patches.as_rank_zero(self.edits_as_rank_zero))
                stack.enter_context(patches.without_output())
            saves = own.saves.append if not silent else lambda request: None
            slots = {"_in_call": False, "save_checkpoint": lambda *args, **kwargs: saves((args, kwargs))}
            stack.enter_context(placed(((vars(proxy), key), value) for key, value in slots.items()))
            stack.enter_context(placed(((vars(instance), key), getattr(module, key)) for key in _LOGGING))
            stack.enter_context(patches.with_fallback(module, partial(self._swarm_member, module)))
            stack.enter_context(DetachedCopies())
            try:
                clipping = proxy.gradient_clip_val
                getattr(instance, hook)(proxy, module, *arguments)
                # That edit is about to be undone.
                if hook in GRADIENT_HOOKS and proxy.gradient_clip_val is not clipping:
                    proxy.strategy.next_clipping = proxy.gradient_clip_val
            except Exception as error:
                if self._is_for_another_species(error, module):
                    return
                error.add_note(f"Raised by {self.name}.{hook}, of which each particle runs a copy.")
                raise

    def take_saves(self) -> list[Any]:
        """The arguments with which the original has called `trainer.save_checkpoint` in this round."""
        assert self._round is not None
        return self._round.saves

    def _close_call(self, key: int, hook: str, silent: bool) -> None:
        own = self._round
        assert own is not None
        own.edits[key] = own.before.undo()
        if not silent:
            own.lasting = own.edits[key]
        elif own.before.stuck:
            raise RuntimeError(
                f"{self.name}.{hook} edits both the model and large data in place, which each particle's copy of it "
                "would do again; edit the data in a callback of its own."
            )

    def _swarm_member(self, module: Any, name: str) -> Any:
        """For a callback that was written for the swarm."""
        if name in self._swarm.species:
            return module if name == self._species_of(module) else getattr(self._swarm, name)
        if name.startswith("_") or not hasattr(type(self._swarm), name):
            raise AttributeError(name)
        return getattr(self._swarm, name)

    def _species_of(self, module: Any) -> str:
        return vars(module)[TRAINER].species or next(iter(self._swarm.species))

    def _is_for_another_species(self, error: Exception, module: Any) -> bool:
        if not isinstance(error, AttributeError) or error.obj is not module:
            return False
        others = (getattr(self._swarm, each) for each in self._swarm.species if each != self._species_of(module))
        return any(hasattr(each, str(error.name)) for each in others)

    # Checkpoints

    def checkpoint_of(self, module: Any) -> dict[str, Any]:
        """What the module's copy would put into the checkpoint of a plain fit."""
        proxy, entries = vars(module)[TRAINER], {}
        if "on_save_checkpoint" in self.hooks:
            given = plain_checkpoint(module, proxy.optimization)
            before = dict(given)
            with self.round(self.surroundings(with_data=False), []):
                self.call(module, "on_save_checkpoint", [given])
            entries = {key: value for key, value in given.items() if before.get(key) is not value}
        return {"state": proxy.own_callbacks[self.key].state_dict(), "entries": entries}

    def load(self, module: Any, saved: Mapping[str, Any]) -> None:
        proxy = vars(module)[TRAINER]
        with DetachedCopies():
            saved = deepcopy(saved)
        if "on_load_checkpoint" in self.hooks:
            with self.round(self.surroundings(with_data=False), []):
                self.call(
                    module, "on_load_checkpoint", [plain_checkpoint(module, proxy.optimization) | saved["entries"]]
                )
        if saved["state"]:
            proxy.own_callbacks[self.key].load_state_dict(saved["state"])


class _Round:
    def __init__(self, before: Recorded, lasting: Changes) -> None:
        self.before, self.lasting = before, lasting
        self.edits: dict[int, Changes] = {}  # what each module's copy has done so far
        self.names: dict[int, Any] = {}
        self.edges: list[graph.Edge] = []
        self.saves: list[Any] = []


class _Ignores:
    """What a silent copy has in place of a logger, a writer or a file."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass


def read_copies(copied: Iterable[UserCallback], module: Any) -> dict[str, Any]:
    """What a team's lead adds to its state: plain data for a checkpoint, and all for another team of this fit."""
    own = vars(module)[TRAINER].own_callbacks
    if not own:
        return {}
    return {
        "callbacks": {each.key: each.checkpoint_of(module) for each in copied},
        "callback_objects": {each.key: each.pack(own[each.key], [module]) for each in copied},
    }


@contextmanager
def taking_over(
    copied: Iterable[UserCallback], module: Any, index: int, is_lead: bool, states: Mapping[str, PackedState]
) -> Iterator[None]:
    """Around the writing of a particle, whose hooks need its copies, while those hold its other parts."""
    taken = {}
    for each in copied:
        if each.only_averages and not is_lead:
            vars(module)[TRAINER].own_callbacks.pop(each.key, None)
        elif each.key in states:
            taken[each] = each.instance_for(module, index == each.home)
    yield
    for each, instance in taken.items():
        each.adopt(instance, states[each.key], module)


def _helpers(module: Any) -> dict[Any, Any]:
    proxy = vars(module).get(TRAINER)
    return attributes.helpers(module) | (_parts_of(proxy.optimization) if proxy else {})


def _parts_of(optimization: Optimization) -> dict[Any, Any]:
    schedulers = [each.scheduler for each in optimization.schedulers]
    lists: tuple[list[Any], ...] = optimization.optimizers, optimization.groups, schedulers, optimization.schedulers
    return {
        (kind, place): each for kind, own in zip(_OPTIMIZATION, lists, strict=True) for place, each in enumerate(own)
    }


def _refilled(old: Any, new: Any) -> Any:
    """The old container or function with the new one's content, if it can take that, or else the new one."""
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, list | dict | set | deque):
        attributes.refill(old, new)
        return old
    if isinstance(old, FunctionType) and old.__code__ == new.__code__:
        for (cell, _, own), (_, _, other) in zip(graph.closure(old), graph.closure(new), strict=False):
            cell.cell_contents = _refilled(own, other)
        return old
    return new
