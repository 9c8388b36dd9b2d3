"""What the user's callbacks get as `pl_module` and `trainer`: the real ones, with a main model in the swarm's place."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from lightning_particles.replica.trainer_proxy import plain_copy
from lightning_particles.replica.uses import Use
from lightning_particles.runtime import lightning
from lightning_particles.runtime.namespaces import MODULES

# These members of a module are about the run, and say nothing of its state.
_OF_THE_RUN = frozenset({"device", "dtype", "current_epoch", "global_step", "global_rank", "local_rank", "on_gpu"})
_OUTPUTS = frozenset({"log", "log_dict", "print", "logger", "loggers"})
_OPTIMIZATION = ("optimizers", "lr_scheduler_configs")
_COLLECTIVE = ("barrier", "broadcast", "all_gather", "reduce", "reduce_boolean_decision")


class Session(Protocol):
    """Is told of all that a callback does through the views."""

    swarm: Any
    module_view: Any
    trainer_view: Any
    prefers_species: bool

    def note(self, use: Use) -> None: ...

    def reach_model(self) -> None:
        """Comes before any use of a main model, which is then brought up to date and watched."""

    def meet_ranks(self) -> None:
        """Comes before any collective of the callback's."""

    def paused(self) -> AbstractContextManager[None]: ...

    def modules_with(self, name: str) -> list[Any]:
        """The main models' modules that have such a member, or else all. The one that answers comes first."""

    def modules_to_set(self, name: str) -> list[Any]: ...


class _View:
    def __init__(self, session: Session) -> None:
        object.__getattribute__(self, "__dict__")["session"] = session


def _session(view: Any) -> Session:
    return object.__getattribute__(view, "__dict__")["session"]


def _same(value: Any) -> Any:
    return value


class _ModuleView(_View):
    """It is an instance of both the model's class and `SwarmModule`. Where both have a name, the model's counts."""

    def __getattribute__(self, name: str) -> Any:
        session = _session(self)
        swarm = session.swarm
        kind: type = type(swarm)
        if name in _OF_THE_RUN or name == lightning.CURRENT_HOOK:
            return getattr(swarm, name)
        if name == "trainer":
            return session.trainer_view
        if name in _OUTPUTS:
            return _logging(session, getattr(swarm, name)) if name in ("log", "log_dict") else getattr(swarm, name)
        if name in ("__deepcopy__", "__reduce_ex__", "state_dict"):
            return object.__getattribute__(self, name)
        if name == "__class__":
            return type(session.modules_with(name)[0])
        is_species = name in swarm.species
        if name == "all_gather" or name in _swarms_own(kind) or is_species:
            has_own = name != "all_gather" and hasattr(session.modules_with(name)[0], name)
            if not has_own or session.prefers_species:
                return _of_the_swarm(session, name, is_species)
        session.reach_model()
        module = session.modules_with(name)[0]
        if name == "hparams" and not module.hparams:
            return swarm.hparams
        return getattr(module if hasattr(module, name) or not hasattr(swarm, name) else swarm, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(_session(self).modules_with(name)[0], name)  # for its error

    def __setattr__(self, name: str, value: Any) -> None:
        _session(self).reach_model()
        for module in _session(self).modules_to_set(name):
            setattr(module, name, value)

    def __delattr__(self, name: str) -> None:
        _session(self).reach_model()
        for module in _session(self).modules_to_set(name):
            delattr(module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _model(self)(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(_model(self))

    def __eq__(self, other: object) -> bool:
        session = _session(self)
        return other is self or other is session.swarm or other is session.modules_with("")[0]

    def __hash__(self) -> int:
        return hash(_session(self).swarm)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = _model(self)
        with _session(self).paused():
            return plain_copy(module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (_ModuleView.__deepcopy__(self, {}),)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = _model(self).state_dict(*args, **kwargs)
        return state if args or "destination" in kwargs else _StateDict(state, _session(self))


class _StateDict(OrderedDict[str, Any]):
    """The model's. For `<species>.<key>` it answers with the swarm's."""

    def __init__(self, state: Any = (), session: Session | None = None) -> None:
        super().__init__(state)
        vars(self).update(getattr(state, "__dict__", {}), session=session)

    def __missing__(self, key: str) -> Any:
        if (session := vars(self)["session"]) is None or key.partition(".")[0] not in session.swarm.species:
            raise KeyError(key)
        with session.paused():
            return session.swarm.state_dict()[key]

    def __reduce__(self) -> Any:
        return (
            OrderedDict,
            (),
            {key: each for key, each in vars(self).items() if key != "session"},
            None,
            iter(self.items()),
        )


def _model(view: Any) -> Any:
    _session(view).reach_model()
    return _session(view).modules_with("")[0]


def _of_the_swarm(session: Session, name: str, is_species: bool) -> Any:
    if is_species:
        session.reach_model()
        return getattr(session.swarm, name)
    session.note(Use.SWARM)
    if name == "all_gather":
        session.meet_ranks()
    with session.paused():
        member = getattr(session.swarm, name)
    return _unwatched(session, member) if callable(member) else member


def _unwatched(session: Session, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with session.paused():
            return function(*args, **kwargs)

    return call


def _logging(session: Session, log: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("sync_dist"):
            session.meet_ranks()
        with session.paused():
            return log(*args, **kwargs)

    return call


@cache
def _swarms_own(kind: Any) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if not any(hasattr(each, name) for each in MODULES))


def module_view(session: Session) -> Any:
    kind: type = type(session.swarm)
    return _view_class(kind)(session)


def own_logging(session: Session) -> Iterable[tuple[str, Any]]:
    """What Lightning gives a callback as its own `log` and `log_dict`."""
    return ((name, _logging(session, getattr(session.swarm, name))) for name in ("log", "log_dict"))


@cache
def _view_class(swarm: type) -> type:
    return type("ModuleView", (_ModuleView, swarm), {})


class _PassesOn(_View):
    """All but the model and its optimizers is the real object's."""

    def _real(self) -> Any:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real())

    def __getattr__(self, name: str) -> Any:
        if name in ("lightning_module", "model"):
            return _session(self).module_view
        if name in _OPTIMIZATION:
            return getattr(_model(self).trainer if self._has_optimizers() else self._real(), name)
        return getattr(self._real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_model(self).trainer if name in _OPTIMIZATION and self._has_optimizers() else self._real(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._real(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self._real(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real()

    def __hash__(self) -> int:
        return hash(self._real())

    def _has_optimizers(self) -> bool:
        return vars(_session(self).modules_with("")[0]).get(lightning.TRAINER) is not None


class TrainerView(_PassesOn):
    @property
    def real(self) -> Any:
        return _session(self).swarm.trainer

    def _real(self) -> Any:
        return self.real

    def __getattr__(self, name: str) -> Any:
        session = _session(self)
        if name == "strategy":
            return _StrategyView(session)
        if name in ("log_dir", "save_checkpoint", "estimated_stepping_batches"):
            session.meet_ranks()
        member = super().__getattr__(name)
        return _unwatched(session, member) if name == "save_checkpoint" else member


class _StrategyView(_PassesOn):
    def _real(self) -> Any:
        return _session(self).swarm.trainer.strategy

    def __getattr__(self, name: str) -> Any:
        if name in _COLLECTIVE:
            _session(self).meet_ranks()
        return super().__getattr__(name)

    def setup_optimizers(self, trainer: Any) -> None:
        _model(self).trainer.strategy.setup_optimizers(trainer)


class Spy:
    """Stands in for `self` in one of a module's hooks, and tells when that first uses the module's state."""

    def __init__(self, module: Any, on_use: Callable[[], None]) -> None:
        object.__getattribute__(self, "__dict__").update(module=module, on_use=on_use)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name not in _OF_THE_RUN and name not in ("__class__", "trainer", "training"):
            own["on_use"]()
        return getattr(own["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        Spy.__getattribute__(self, "__setattr__")(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Spy.__getattribute__(self, "__call__")(*args, **kwargs)
