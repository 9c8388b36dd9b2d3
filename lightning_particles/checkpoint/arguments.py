"""The arguments of the model's constructor: what a checkpoint keeps of them, and how a class gets them back."""

import inspect
import io
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.replica import attributes
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search.factory import Constructor

Values = dict[str, Any]
_EMPTY = inspect.Parameter.empty
_USE_AN_INSTANCE = "pass an instance that is built as the trained one was"


def describe(module: Any, start: Mapping[str, Any], objects: Mapping[str, Tensor | None]) -> dict[str, Any]:
    """What `save_hyperparameters` leaves open. `start` has the attributes before training, and `objects` the saved
    arguments that are not plain data.
    """
    defaults = Constructor(type(module), {}).arguments
    whole = vars(module).get("_hparams_name")
    unsaved = [name for name in defaults if name not in module.hparams and name != whole]
    namesakes = {}
    for name in unsaved:
        with suppress(KeyError, TypeError):
            if not attributes.same(value := attributes.plain(start[name]), defaults[name]):
                namesakes[name] = value
    return {
        "names": list(defaults),
        "required": [name for name in unsaved if defaults[name] is _EMPTY],
        "namesakes": namesakes,
        "unusual_objects": [
            name for name, each in objects.items() if _differs(module.hparams[name], each, defaults.get(name, _EMPTY))
        ],
        "layers": _layers(module) if unsaved or objects else {},
    }


class SavedArguments:
    """Those of one architecture's best.

    Args:
        own: What `stored_best` gave for it, beside the `plain` arguments.
        searched: The names whose values the search supplies.
    """

    def __init__(
        self, own: Mapping[str, Any], plain: Mapping[str, Any] | None, searched: Collection[str], trusted: bool
    ) -> None:
        self._own, self._about, self._searched = own, own.get("constructor", {}), searched
        objects = own.get("argument_objects", {})
        loaded = {key: from_bytes(data) for key, data in objects.items() if trusted and data is not None}
        self.values = dict(plain or {}) | loaded
        self.left_out = [key for key in objects if key not in loaded]
        self.names: list[str] = self._about.get("names", [])
        self.required: list[str] = self._about.get("required", [])
        # Those that were left out, and for which the class's default will not do.
        self.lost = [key for key in self._about.get("unusual_objects", ()) if key not in loaded]

    def bound_to(self, model: Any) -> Any:
        """A class with these arguments. An instance or a function stays as it is."""
        kind, own = (model.func, model.keywords) if isinstance(model, partial) and not model.args else (model, {})
        if not isinstance(kind, type):
            return model
        whole = self._own.get("hparams_name")
        saved = {whole: self.values} if whole in Constructor(kind, {}).arguments else self.values
        given = Constructor(kind, saved).given | own
        namesakes = self._about.get("namesakes", {})
        namesakes = {name: each for name, each in namesakes.items() if name not in (*given, *self._searched)}
        # An attribute may only share its name with an argument, so the class is built to see which it is.
        if namesakes := _lacking(kind, given, namesakes, otherwise=namesakes):
            if wrong := _lacking(kind, given | namesakes, namesakes, otherwise={}):
                raise ValueError(
                    f"The saved {kind.__name__} had {', '.join(f'{name}={each!r}' for name, each in wrong.items())}"
                    f", and save_hyperparameters did not keep the arguments behind that; {_USE_AN_INSTANCE}."
                )
            given |= namesakes
        return partial(kind, **given)

    def check(self, module: Any, model: Any) -> None:
        """`module` came from `model`, and holds the best. It must be the model that was saved."""
        name = type(module).__name__
        if isinstance(model, MODULES):
            kept = {key: each for key, each in self.values.items() if type(each) in (str, bool)}
            for key in (kept.keys() & module.hparams.keys()) - set(self._searched):
                if module.hparams[key] != kept[key]:
                    message = f"The saved {name} had {key}={kept[key]!r}, but yours has {module.hparams[key]!r}."
                    warnings.warn(message, stacklevel=4)
            return
        lost = [key for key in self.lost if key not in (*self._searched, *getattr(model, "keywords", ()))]
        remedy = _USE_AN_INSTANCE + (", or weights_only=False if you trust the file" if lost else "")
        now = _layers(module)
        for path, saved in self._about.get("layers", {}).items():
            if path in now and now[path] != saved:
                message = f"self.{path} was {saved} in the saved {name}, but is built as {now[path]}; {remedy}."
                if now[path].partition("(")[0] != saved.partition("(")[0]:
                    raise ValueError(message)
                warnings.warn(message, stacklevel=4)  # another version of PyTorch may print a layer otherwise
                return
        if lost and isinstance(getattr(model, "func", model), type):
            message = f"The arguments {lost} of {name} are not plain data, so it has their defaults; {remedy}."
            warnings.warn(message, stacklevel=4)


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(value: Any) -> Tensor | None:
    with suppress(Exception):  # as Lightning leaves out an argument that cannot be pickled
        torch.save(value, file := io.BytesIO())
        return as_tensor(file.getvalue())
    return None


def from_bytes(data: Tensor) -> Any:
    return torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=False)


def _lacking(kind: type, arguments: Values, expected: Values, otherwise: Values) -> Values:
    """The expected attributes that a model with these arguments lacks, or `otherwise` if it needs more arguments."""
    if not expected:
        return {}
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError:
        return otherwise
    with torch.random.fork_rng(devices=[]):
        module = Constructor(kind, arguments)({})
    return {name: each for name, each in expected.items() if not attributes.same(getattr(module, name, None), each)}


def _differs(value: Any, saved: Tensor | None, default: Any) -> bool:
    return value is not default and (saved is None or not attributes.same(saved, as_bytes(default)))


def _layers(module: nn.Module) -> dict[str, str]:
    """The layers without weights, since the state dict does not tell those apart."""
    return {
        path: f"{type(layer).__name__}({layer.extra_repr()})"
        for path, layer in module.named_modules()
        if path and type(layer).__module__.startswith("torch.nn.") and not [*layer.children(), *layer.parameters()]
    }
