"""Every attribute of another library that the package replaces. The whole process sees each, in all its threads.

For a block, and put back even if it raises:

`alone` and `without_process_group`, around user code when there are several ranks, so that it runs no collectives
    torch.distributed.is_initialized
`world_of_one`, while data loads on several ranks, so that nobody shards it
    torch.distributed.get_rank and get_world_size
`as_rank_zero`, around a call of one particle, so that only one of them prints and writes
    rank_zero_only.rank
`uncompiled`, under vmap, since compiled code is built for one particle
    torch._dynamo.eval_frame._stance
`dropout_replaced`, in steps and scoring, so that the loop and vmap drop the same units
    the eight dropout kernels of torch._VF, and torch.nn.functional.scaled_dot_product_attention
`checking_kernels_replaced`, in looped steps and scoring, so that a diverged particle trips no assert on a GPU
    torch._C._nn.binary_cross_entropy; multinomial and bernoulli of torch and Tensor; torch.poisson
`metric_kernels_replaced`, while a metric runs under vmap, where no shape or branch can depend on values
    Tensor.__setitem__ and torch.bincount
    torchmetrics' _multiclass_stat_scores_update, and normalize_logits_if_needed in four of its modules
`callback_calls_replaced`, while a Trainer runs a swarm, to watch its callbacks. Other Trainers are passed through
    the three functions of lightning.pytorch.trainer.call that call the hooks of callbacks
`without_output`, around code that a particle repeats, so that it writes nothing again. Other threads keep their files
    open, torch.save, the functions of os that remove and rename, logging.Logger.handle, sys.stdout and sys.stderr
`noting_attributes`, around a step that must not use certain attributes unseen
    those names, on the classes of the objects that have them
`with_fallback`, around a call of a callback's copy, which may have been written for the swarm
    __getattr__ of the model's class
`files_read_by`, while the command line is parsed, to check the files that a config names
    jsonargparse.Path.read_text
`rank_zero_logger_kept`, around the import of pytorch_lightning, which would redirect Lightning's lines
    lightning_utilities.core.rank_zero.log

For good:

`wrap_given_hyperparameters`, on import of the package, so that LightningCLI leaves a swarm's models their hparams
    hparams_mixin._given_hyperparameters, in both of Lightning's namespaces
`replace_value_parsing`, on import of the command line's parser, so that a quoted string stays a string
    jsonargparse._typehints.adapt_typehints and load_value

The replacements live with the code that needs them. Changes to a single object, such as one Trainer's loop, are not
listed here; those are in `lightning.py`.
"""

import builtins
import inspect
import io
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from lightning_utilities.core import rank_zero
from torch import Tensor

Function = Callable[..., Any]
Patch = tuple[Any, str, Any]
DROPOUT_KERNELS = (
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    *("dropout_", "feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_"),
)
CHECKING_KERNELS = (
    (torch._C._nn, "binary_cross_entropy"),
    *((owner, name) for owner in (torch, Tensor) for name in ("multinomial", "bernoulli")),
    (torch, "poisson"),
)
# The modules in which torchmetrics' classification metrics look up the helpers that are replaced.
_COUNTS_CLASSES = import_module("torchmetrics.classification.stat_scores")
_NORMALIZE_LOGITS = [
    import_module(f"torchmetrics.functional.classification.{name}")
    for name in ("stat_scores", "confusion_matrix", "precision_recall_curve", "hinge")
]
_ABSENT = object()
_REMOVING = ("remove", "unlink", "rmdir", "rename", "replace", "symlink", "link", "truncate")


@contextmanager
def _patched(*patches: Patch) -> Iterator[None]:
    """Set each `(owner, name, value)` for the block. An attribute that the owner only inherited is deleted again."""
    originals = []
    try:
        for owner, name, value in patches:
            original = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            originals.append((owner, name, original))
        yield
    finally:
        for owner, name, original in reversed(originals):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def never_distributed() -> bool:
    return False


def alone(trainer: Trainer) -> AbstractContextManager[None]:
    """Hide the process group from user code. A metric that synced would mix particles, and hang on uneven shards."""
    return without_process_group() if trainer.world_size > 1 else nullcontext()


def without_process_group() -> AbstractContextManager[None]:
    return _patched((torch.distributed, "is_initialized", never_distributed))


def world_of_one() -> AbstractContextManager[None]:
    """Make `torch.distributed` answer that this is rank 0 of 1."""
    return _patched(
        (torch.distributed, "get_rank", lambda group=None: 0),
        (torch.distributed, "get_world_size", lambda group=None: 1),
    )


def as_rank_zero(is_rank_zero: bool) -> AbstractContextManager[None]:
    """Make `rank_zero_only` functions run in the block, or not."""
    return _patched((rank_zero.rank_zero_only, "rank", 0 if is_rank_zero else 1))


def uncompiled() -> AbstractContextManager[None]:
    """`torch.compiler.set_stance("force_eager")`, at a small part of its cost."""
    from torch._dynamo import eval_frame

    return _patched((eval_frame, "_stance", eval_frame.DynamoStance("force_eager")))


def dropout_replaced(kernels: Mapping[str, Function], attention: Function) -> AbstractContextManager[None]:
    """`kernels` has one for each of `DROPOUT_KERNELS`, which `torch.nn.functional` looks up on every call."""
    patches = [(torch._VF, name, kernels[name]) for name in DROPOUT_KERNELS]
    return _patched(*patches, (F, "scaled_dot_product_attention", attention))


def checking_kernels_replaced(stand_ins: list[Patch]) -> AbstractContextManager[None]:
    """`stand_ins` has one for each of `CHECKING_KERNELS`."""
    return _patched(*stand_ins)


def metric_kernels_replaced(
    setitem: Function, normalize_logits: Function, count_classes: Function, bincount: Function | None
) -> AbstractContextManager[None]:
    """`count_classes` and `bincount` get the function that they replace as their first argument."""
    counter = partial(count_classes, _COUNTS_CLASSES._multiclass_stat_scores_update)
    patches: list[Patch] = [(Tensor, "__setitem__", setitem)]
    patches.append((_COUNTS_CLASSES, "_multiclass_stat_scores_update", counter))
    patches += [(module, "normalize_logits_if_needed", normalize_logits) for module in _NORMALIZE_LOGITS]
    if bincount is not None:
        patches.append((torch, "bincount", partial(bincount, torch.bincount)))
    return _patched(*patches)


def callback_calls_replaced(package: str, replacements: Mapping[str, Function]) -> AbstractContextManager[None]:
    """Each gets the function that it replaces as its first argument."""
    calls = import_module(f"{package}.trainer.call")
    return _patched(*((calls, name, partial(new, getattr(calls, name))) for name, new in replacements.items()))


@contextmanager
def without_output() -> Iterator[None]:
    """A file that the block writes is a temporary one, which it finds again under the same name."""
    real_open, real_save, thread = builtins.open, torch.save, threading.get_ident()
    written: dict[str | bytes, str] = {}

    def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or "opener" in kwargs:
            return real_open(file, mode, *args, **kwargs)
        path = os.path.abspath(file)
        if path not in written and not set(mode).isdisjoint("wax+"):
            descriptor, written[path] = tempfile.mkstemp()
            os.close(descriptor)
        return real_open(written.get(path, file), mode.replace("x", "w"), *args, **kwargs)

    def saving(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike):
            real_save(value, f, *args, **kwargs)

    def in_this_thread(owner: Any, name: str, new: Function = lambda *args, **kwargs: None) -> Patch:
        real = getattr(owner, name)
        return owner, name, lambda *args, **kwargs: (new if threading.get_ident() == thread else real)(*args, **kwargs)

    files = [in_this_thread(owner, "open", opening) for owner in (builtins, io)]
    files += [in_this_thread(torch, "save", saving), *(in_this_thread(os, name) for name in _REMOVING)]
    lines = in_this_thread(logging.Logger, "handle"), (sys, "stdout", io.StringIO()), (sys, "stderr", io.StringIO())
    try:
        with _patched(*files, *lines):
            yield
    finally:
        for path in written.values():
            os.remove(path)


class _Noted:
    """Stands for a name on a class, and tells when some of its instances use it."""

    def __init__(self, kind: type, name: str, owners: list[Any], note: Callable[[str], object]) -> None:
        self._name, self._owners, self._note = name, owners, note
        self._inherited: Any = inspect.getattr_static(kind, name, _ABSENT)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        self._tell(instance)
        if instance is not None and self._name in vars(instance) and not hasattr(self._inherited, "__set__"):
            return vars(instance)[self._name]
        if self._inherited is _ABSENT:
            raise AttributeError(self._name)
        return self._inherited.__get__(instance, kind) if hasattr(self._inherited, "__get__") else self._inherited

    def __set__(self, instance: Any, value: Any) -> None:
        self._tell(instance)
        if hasattr(self._inherited, "__set__"):
            self._inherited.__set__(instance, value)
        else:
            vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        self._tell(instance)
        if vars(instance).pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)

    def _tell(self, instance: Any) -> None:
        if any(instance is each for each in self._owners):
            self._note(self._name)


def noting_attributes(places: Iterable[tuple[Any, str]], note: Callable[[str], object]) -> AbstractContextManager[None]:
    """`note` gets the name before one of these objects' attributes is read, set or deleted."""
    owners: dict[tuple[type, str], list[Any]] = {}
    for owner, name in places:
        owners.setdefault((type(owner), name), []).append(owner)
    return _patched(*((kind, name, _Noted(kind, name, own, note)) for (kind, name), own in owners.items()))


def with_fallback(module: Any, find: Callable[[str], Any]) -> AbstractContextManager[None]:
    """`find` gives the members that this one module lacks, or raises AttributeError too."""
    own = type(module).__getattr__

    def member(self: Any, name: str) -> Any:
        try:
            return own(self, name)
        except AttributeError:
            if self is module:
                with suppress(AttributeError):
                    return find(name)
            raise

    return _patched((type(module), "__getattr__", member))


def files_read_by(read: Callable[[Any], str]) -> AbstractContextManager[None]:
    """jsonargparse has no hook for the files that a config names, and reads them whole."""
    import jsonargparse  # an optional dependency

    return _patched((jsonargparse.Path, "read_text", read))


def rank_zero_logger_kept() -> AbstractContextManager[None]:
    """On import, each of Lightning's namespaces sends the lines of both to its own logger, past a user's level."""
    return _patched((rank_zero, "log", rank_zero.log))


def wrap_given_hyperparameters(package: ModuleType, wrap: Callable[[ContextVar[Any]], Any]) -> None:
    """Wrap the variable through which LightningCLI hands a config to the modules that it builds. Permanent."""
    mixin = package.core.mixins.hparams_mixin
    given = getattr(mixin, "_given_hyperparameters", None)
    if isinstance(given, ContextVar):
        mixin._given_hyperparameters = wrap(given)


def replace_value_parsing(adapt: Function, load: Function) -> None:
    """Replace how jsonargparse fits a value to a type, and how it reads a string as YAML. Permanent."""
    from jsonargparse import _typehints  # an optional dependency

    _typehints.adapt_typehints = adapt
    _typehints.load_value = load
