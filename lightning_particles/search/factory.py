"""Builds the user's model again, with other values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_particles.particles import copy_module
from lightning_particles.population.keys import keyed
from lightning_particles.population.storage import stand_ins
from lightning_particles.replica import attributes, items
from lightning_particles.replica.trainer_proxy import plain_copy, without_proxy
from lightning_particles.runtime import lightning
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search.distributions import is_number

T = TypeVar("T")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_EMPTY = inspect.Parameter.empty
OTHER_FORM = "pass as model the class, or a function that takes the searched names and returns the module"
Finish = Callable[[Any], None]


@dataclass(frozen=True)
class Recipe:
    """Values by path: for the constructor, and for attributes that are set afterwards. Checkpoints hold the fields."""

    arguments: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)


class _NoModule(TypeError):
    pass


class Constructor:
    """A class or function, and the arguments that it gets unless a search sets them.

    Args:
        whole: The argument that holds all the hyperparameters, if one does.
    """

    def __init__(self, function: Callable[..., Any], given: Mapping[str, Any], whole: str | None = None) -> None:
        parameters = inspect.signature(function).parameters
        named = {name: each.default for name, each in parameters.items() if each.kind in _NAMED}
        self.function = function
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.given = {name: value for name, value in given.items() if name in named or self.takes_any}
        self.arguments = named | self.given
        self._whole = whole
        self.name = getattr(function, "__name__", None) or getattr(function, "func", type(function)).__name__

    @classmethod
    def of(cls, module: Any) -> "Constructor":
        """From its saved hyperparameters. For an argument that is not among them, an attribute of that name serves."""
        whole = lightning.checkpoint_of(module, None).get(module.CHECKPOINT_HYPER_PARAMS_NAME)
        bare = cls(type(module), {})
        if whole not in bare.arguments:
            whole = None
        given = {whole: module.hparams} if whole else dict(module.hparams)
        for name, default in bare.arguments.items():
            value = vars(module).get(name, dict(module.named_children()).get(name, _EMPTY))
            if name not in given and value is not _EMPTY and (default is _EMPTY or type(value) is type(default)):
                given[name] = value
        return cls(type(module), given, whole)

    def values(self) -> dict[str, Any]:
        """Every argument, and all within it, by path."""
        found = (items.walk(name, value, attributes.is_record) for name, value in self.arguments.items())
        return {path: value for each in found for path, value, _ in each}

    def paths(self, name: str) -> list[str]:
        """The arguments, or items within them, that a searched name matches."""
        values = {path: value for path, value in self.values().items() if not isinstance(value, nn.Module)}
        return _matching(name.removeprefix("hparams."), values, ("", f"{self._whole}."))

    def accepted_paths(self, name: str) -> list[str]:
        """Like `paths`, but a name that matches none may still go into `**kwargs`."""
        paths = self.paths(name)
        if not paths and self.takes_any and name.isidentifier():
            return [name]
        return paths

    def arguments_for(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values of those searched names that it takes, by path."""
        return {path: value for name, value in values.items() for path in self.accepted_paths(name)}

    def __call__(self, values: Mapping[str, Any], into: Any = None) -> Any:
        """With `into`, that instance is initialised again."""
        # Copied as part of a module, the arguments share their data sets, and references to layers stay intact.
        holder = nn.Module()
        vars(holder)["given"] = self.given
        arguments = vars(copy_module(holder))["given"]
        for path, value in values.items():
            name, keys = items.split(path)
            old = arguments.get(name, self.arguments.get(name))
            arguments[name] = items.with_item(old, keys, value) if keys else _like(old, value)
        if into is None:
            module = self.function(**arguments)
        else:
            module = into
            vars(module).clear()
            type(module).__init__(module, **arguments)
        if not isinstance(module, MODULES):
            raise _NoModule(
                f"model must be a LightningModule, or a class or function that gives one, but {self.name} gave "
                f"{type(module).__name__}; wrap that in one that defines training_step and configure_optimizers."
            )
        return module


class ModelFactory:
    """Builds models like one species' model, with other values of the searched names.

    Args:
        constructor: The class or function that the user passed. None if they passed an instance.
        finish: Runs the hooks in which a new module may build its layers.

    Attributes:
        constructor: None if the model cannot be built again, for which `obstacle` gives the reason.
    """

    def __init__(self, module: Any, constructor: Constructor | None, finish: Finish, key: int) -> None:
        self.module = module
        self.is_instance = constructor is None
        self._finish = finish
        self.key = key
        self.constructor: Constructor | None = constructor or Constructor.of(module)
        self.obstacle = ""

    def argument_paths(self, name: str) -> list[str]:
        if self.constructor is None:
            return []
        return self.constructor.paths(name) if self.is_instance else self.constructor.accepted_paths(name)

    def attribute_paths(self, name: str, module: Any = None) -> list[str]:
        return _matching(name, attribute_values(module or self.module), ("", "hparams.", f"{lightning.HPARAMS}."))

    def current(self, name: str) -> Any:
        """The name's value in the model, or None if it has none or several."""
        arguments = self.constructor.values() if self.constructor else {}
        values = attribute_values(self.module)
        found = [arguments[path] for path in self.argument_paths(name) if path in arguments]
        found = found or [values[path] for path in self.attribute_paths(name)]
        value = common_value(found)
        return None if value is _EMPTY else value

    def make(self, values: Mapping[str, Any]) -> tuple[Any, Recipe]:
        """A module with these values of searched names. If none is an argument, it shares the model's tensors."""
        paths = {name: self.argument_paths(name) for name in values}
        recipe = Recipe({path: values[name] for name in values for path in paths[name]})
        module = self.build(recipe)
        for name, value in values.items():
            if not paths[name] or is_glob(name):
                recipe.attributes.update(dict.fromkeys(self.attribute_paths(name, module), value))
        attributes.assign(module, recipe.attributes, module.device)
        return module, recipe

    def build(self, recipe: Recipe) -> Any:
        module = self.construct(recipe.arguments) if recipe.arguments else self.light_copy()
        attributes.assign(module, recipe.attributes, module.device)
        return module

    def light_copy(self) -> Any:
        return plain_copy(self.module, stand_ins(self.module, {}))

    def construct(self, arguments: Mapping[str, Any], key: int | None = None) -> Any:
        """The same key gives the same random weights."""
        assert self.constructor is not None
        model, device = self.module, self.module.device
        with keyed(self.key if key is None else key, device), without_proxy(model), torch.inference_mode(False):
            module = self.constructor(arguments)
            # A function may put one backbone into every module that it returns.
            if not inspect.isclass(self.constructor.function):
                module = plain_copy(module)
            self._finish(module)
        return module.to(device) if module.dtype == model.dtype else module.to(device, model.dtype)


def built_by(
    constructor: Constructor, values: Mapping[str, Any], explain: Callable[[Exception], Exception] | None = None
) -> Any:
    """The module for these values of searched names, of which the constructor gets those that it takes."""
    arguments = constructor.arguments_for(values)
    needed = [name for name, value in constructor.arguments.items() if value is _EMPTY and name not in arguments]
    if needed:
        raise TypeError(
            f"model is {constructor.name}, which needs {needed[0]!r}; search that name, give it a default, or pass "
            f"functools.partial({constructor.name}, {needed[0]}=...)."
        )
    try:
        return constructor(arguments)
    except Exception as error:
        if explain and arguments and not isinstance(error, _NoModule):
            raise explain(error) from error
        raise


def attribute_values(module: Any) -> dict[str, Any]:
    """Every attribute, and all within it, by path."""
    values = attributes.without_modes(attributes.values(module))
    found = (items.walk(path, value, attributes.is_record) for path, value in values.items())
    return {path: value for each in found for path, value, _ in each}


def common_value(values: Sequence[T]) -> T | None:
    """The value that all of these have. None if they differ, or if there is none."""
    if values and all(attributes.same(each, values[0]) for each in values):
        return values[0]
    return None


def is_glob(name: str) -> bool:
    return any(sign in name for sign in "*?")


def _matching(name: str, values: Mapping[str, Any], prefixes: tuple[str, ...]) -> list[str]:
    """A glob matches single values alone, so that it does not replace a layer or the container of its matches."""
    patterns = [prefix + name for prefix in prefixes]
    if not is_glob(name):
        return [path for path in values if items.dotted(path) in patterns]
    single = (path for path, value in values.items() if is_number(value) or isinstance(value, str) or value is _EMPTY)
    return [path for path in single if any(fnmatchcase(items.dotted(path), pattern) for pattern in patterns)]


def _like(old: Any, value: Any) -> Any:
    """`Choice` holds lists as tuples, and the model may add another list to its argument."""
    return list(value) if isinstance(old, list) and isinstance(value, tuple) else value
