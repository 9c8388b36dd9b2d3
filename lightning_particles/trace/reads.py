"""Watch the Python that a step runs, to learn which state it can have read and what else it did."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.population.keys import keyed
from lightning_particles.replica.attributes import same
from lightning_particles.replica.shared_objects import SharedObjects
from lightning_particles.replica.trainer_proxy import TrainerProxy
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.trace.guards import Guards
from lightning_particles.trace.names import Origin, origin
from lightning_particles.trace.origins import ValueReads
from lightning_particles.trace.tracer import Tracer
from lightning_particles.vmap.reasons import Refused

# Built-in modules whose functions meet the world outside the process's objects.
_OUTSIDE = frozenset({"time", "posix", "nt", "io", "_io", "_random", "_socket", "_contextvars", "_queue"})
_OUTSIDE_NAMES = frozenset({"print", "input", "now", "utcnow", "today", "eval", "exec", "globals"})
_EXPORTS = frozenset({"numpy", "__dlpack__"})
# Where the layers and functions are that people patch.
_LAYERS = ("torch.nn.", "torch.functional", "torch.distributions.")
_AROUND_KERNELS = ("lightning_particles.vmap.", "lightning_particles.trace.")
_PER_STEP = frozenset({"global_step", "total_batch_idx"})


@contextmanager
def following(guards: Guards, tracer: Tracer, entry: CodeType | None) -> Iterator[None]:
    """Put the block's kernels on the tracer, and its Python under the guards. `entry` is the user's, wherever it is."""
    earlier = sys.getprofile()
    # The collector's callbacks and finalizers would count as part of the step, and another thread would not.
    with torch.autograd.set_multithreading_enabled(False), tracer, ValueReads(tracer), paused_collector():
        sys.setprofile(_Reads(guards, tracer, entry).event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if earlier is None or callable(earlier):
                sys.setprofile(earlier)
            else:  # cProfile's object is no function, and installs itself.
                earlier.enable()


def check_undrawn(key: int, tracer: Tracer) -> None:
    """Refuse if Python's or NumPy's generator has moved since it was given this key."""
    states = random.getstate(), np.random.get_state()
    with keyed(key, torch.device("cpu")):
        if states[0] != random.getstate() or not same(states[1], np.random.get_state()):
            tracer.refuse("draws from Python's or NumPy's generator", "draw with torch")


class _Reads:
    """A profiler. Before each function runs, all that it names comes under the guards."""

    def __init__(self, guards: Guards, tracer: Tracer, entry: CodeType | None) -> None:
        self._guards = guards
        self._tracer = tracer
        self._entry = entry
        # Whether each open frame is the user's, or works for one that is. None for a layer that such a frame calls.
        self._watched: list[bool | None] = []
        # The depth of the frame in which work began that is no part of the step, or 0.
        self._aside = 0

    def event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._watched.append(self._enter(frame))
        elif event == "return" and self._watched:
            self._watched.pop()
            if self._aside > len(self._watched):
                self._aside, self._tracer.is_paused = 0, False
        elif event == "c_call" and not self._aside:
            self._built_in(argument, bool(self._watched and self._watched[-1]))

    def _enter(self, frame: FrameType) -> bool | None:
        code = frame.f_code
        module = frame.f_globals.get("__name__") or ""
        if self._aside or "importlib" in module or module == SharedObjects.__module__:
            self._aside, self._tracer.is_paused = self._aside or len(self._watched) + 1, True
            return False
        kind = Origin.USER if code is self._entry else origin(module)
        caller = self._watched[-1] if self._watched else False
        called = bool(caller)
        if kind is Origin.OURS:
            if not called or code.co_name == "log" or module.startswith(_AROUND_KERNELS):
                return False
            # Our proxies of the Trainer and its loader lead on to the user's objects.
            self._guards.name(code, frame.f_globals, kind)
            return module == TrainerProxy.__module__ or code.co_name == "__getattr__"
        if kind is Origin.TORCH:
            self._guards.name_in_torch(code)
            if called:
                self._guards.call_into_torch(module)
            if caller is not False and module.startswith(_LAYERS):
                self._guards.name_globals_in_torch(code, frame.f_globals)
                return None
        if kind is Origin.TORCH or (kind is not Origin.USER and not called):
            return False
        if kind is Origin.LIGHTNING and code.co_name in _PER_STEP:
            self._tracer.refuse(f"reads {code.co_name}, which changes in every step", "count steps in a buffer")
        self._guards.name(code, frame.f_globals, kind)
        return True

    def _built_in(self, function: Any, watched: bool) -> None:
        name = function.__name__
        owner = getattr(function, "__self__", None)
        if isinstance(owner, Tensor):
            if name == "tolist":
                self._tracer.expect(owner)
            elif name in _EXPORTS or (watched and name == "data_ptr"):
                self._tracer.refuse("takes a tensor out of torch, as .numpy() does", "compute with torch")
        elif watched or (name == "open" and any(self._watched)):
            homes = [owner.__name__] if isinstance(owner, ModuleType) else [c.__module__ for c in type(owner).__mro__]
            if name in _OUTSIDE_NAMES or not _OUTSIDE.isdisjoint(homes):
                self._tracer.refuse(f"calls {name}(), which a compiled step would not repeat", "do that in a hook")


class UnreadIndex:
    """Stands in for `batch_idx`. A step may pass it on, but any use is refused."""

    _refusal: Refused | None = None

    def check_unused(self) -> None:
        """The step may have caught the error."""
        if self._refusal:
            raise self._refusal

    def __getattribute__(self, name: str) -> Any:
        if name in ("_refusal", "_use", "check_unused"):
            return object.__getattribute__(self, name)
        return self._use()

    def _use(self, *args: Any, **kwargs: Any) -> Any:
        self._refusal = Refused("reads batch_idx, which changes in every step", "count steps in a buffer")
        raise copy.copy(self._refusal)  # a traceback would keep the step's tensors


_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
for _name in (
    *(side + name for name in _ARITHMETIC for side in ("", "r")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "round", "bool", "int", "float", "index"),
    *("hash", "str", "repr", "format"),
):
    setattr(UnreadIndex, f"__{_name}__", UnreadIndex._use)
