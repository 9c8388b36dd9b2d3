"""Builds the user's model again, with other values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_particles.particles import copy_module
from lightning_particles.population.keys import keyed
from lightning_particles.population.storage import stand_ins
from lightning_particles.replica import attributes, items
from lightning_particles.replica.trainer_proxy import plain_copy, without_proxy
from lightning_particles.runtime import lightning
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search.distributions import Choice, as_object, has_objects, is_number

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
            arguments[name] = _with_argument(old, keys, as_object(value, self.function))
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
        search: Has the objects that labels stand for.
        given: The arguments, by path, with which a class or function gave `module`.

    Attributes:
        constructor: None if the model cannot be built again, for which `obstacle` gives the reason.
        aliases: For a searched name that the model has under another one, that one.
    """

    def __init__(
        self,
        module: Any,
        constructor: Constructor | None,
        finish: Finish,
        key: int,
        search: Mapping[str, Any] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.given = dict(given or {})
        self.module = module
        self.is_instance = constructor is None
        self._finish = finish
        self.key = key
        self.constructor: Constructor | None = constructor or Constructor.of(module)
        self.obstacle = ""
        self.aliases: dict[str, str] = {}
        self._choices = {name: each for name, each in (search or {}).items() if isinstance(each, Choice)}

    def argument_paths(self, name: str) -> list[str]:
        if self.constructor is None:
            return []
        name = self.aliases.get(name, name)
        return self.constructor.paths(name) if self.is_instance else self.constructor.accepted_paths(name)

    def attribute_paths(self, name: str, module: Any = None) -> list[str]:
        name, prefixes = self.aliases.get(name, name), ("", "hparams.", f"{lightning.HPARAMS}.")
        return _matching(name, attribute_values(module or self.module), prefixes)

    def has_argument(self, name: str) -> bool:
        """Whether the constructor names it, and the value that the model got for it is known."""
        constructor = self.constructor
        if constructor is None or not (paths := constructor.paths(name)):
            return False
        return not self.is_instance or all(items.split(path)[0] in constructor.given for path in paths)

    def argument_behind(self, name: str) -> str | None:
        """The item of an argument that the model keeps as this attribute, as in `self.depth = config["depth"]`."""
        values = self.constructor.values() if self.constructor and name.isidentifier() else {}
        found = [path for path in values if items.split(path)[1][-1:] == [name]]
        own = [attribute_values(self.module)[path] for path in self.attribute_paths(name)] if found else []
        is_copy = len(found) == 1 and own and attributes.same(own[0], values[found[0]])
        return items.dotted(found[0]) if is_copy else None

    def own_values(self, name: str) -> list[Any]:
        """The different values that the name has in the model or, for a class or function, by default."""
        arguments = self.constructor.values() if self.constructor else {}
        values = attribute_values(self.module)
        found = [arguments[path] for path in self.argument_paths(name) if path in arguments]
        if self.is_instance or not self.argument_paths(name):
            found = found or [values[path] for path in self.attribute_paths(name)]
        found = [each for each in found if each is not _EMPTY]
        return found[:1] if all(attributes.same(each, found[0]) for each in found) else found

    def current(self, name: str) -> Any:
        """The name's value in the model, or None if it has none or several."""
        values = self.own_values(name)
        return values[0] if len(values) == 1 else None

    def built_with(self, name: str) -> Any:
        """For a class or function: the value of this argument in `module`."""
        given = [self.given[path] for path in self.argument_paths(name) if path in self.given]
        return given[0] if given else self.current(name)

    def make(self, values: Mapping[str, Any]) -> tuple[Any, Recipe]:
        """A module with these values of searched names. If none is an argument, it shares the model's tensors."""
        paths = {name: self.argument_paths(name) for name in values}
        recipe = Recipe({path: values[name] for name in values for path in paths[name]})
        module = self.build(recipe)
        for name, value in values.items():
            if not paths[name] or is_glob(name):
                recipe.attributes.update(dict.fromkeys(self.attribute_paths(name, module), value))
        set_values(module, self._objects(recipe.attributes))
        return module, recipe

    def build(self, recipe: Recipe) -> Any:
        module = self.construct(recipe.arguments) if recipe.arguments else self.light_copy()
        set_values(module, self._objects(recipe.attributes))
        return module

    def light_copy(self, module: Any = None) -> Any:
        """It shares the tensors of the model, or of that module."""
        module = self.module if module is None else module
        return plain_copy(module, stand_ins(module, {}))

    def construct(self, arguments: Mapping[str, Any], key: int | None = None) -> Any:
        """The same key gives the same random weights."""
        assert self.constructor is not None
        model, device = self.module, self.module.device
        with keyed(self.key if key is None else key, device), without_proxy(model), torch.inference_mode(False):
            module = self.constructor(self._objects(arguments))
            # A function may put one backbone into every module that it returns.
            if not inspect.isclass(self.constructor.function):
                module = plain_copy(module)
            self._finish(module)
        return module.to(device) if module.dtype == model.dtype else module.to(device, model.dtype)

    def _objects(self, values: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(values)
        for name, choice in self._choices.items():
            if has_objects(choice.values):
                paths = found.keys() & {*self.argument_paths(name), *self.attribute_paths(name)}
                found |= {path: choice.given(values[path]) for path in paths}
        return found


def set_values(module: Any, values: Mapping[str, Any]) -> None:
    """Set attributes by path, and fill buffers by name. A buffer is replaced, since another module may share it."""
    buffers, plain = dict(module.named_buffers()), {}
    for path, value in values.items():
        base, keys = items.split(path)
        prefix, dot, key = base.rpartition(".")
        if path in buffers:
            filled = torch.as_tensor(value).to(buffers[path]).expand_as(buffers[path]).clone()
            setattr(module.get_submodule(prefix), key, filled)
        elif not keys and has_objects(value := as_object(value, type(module))):
            attributes.holders(module)[prefix + dot][key] = value
        else:
            plain[path] = as_object(value, type(module))
    attributes.assign(module, plain, module.device)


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
    """Every attribute, and all within it, by path. A buffer counts if it holds one real number."""
    values = attributes.without_modes(attributes.values(module))
    buffers: dict[str, Tensor] = dict(module.named_buffers())
    values |= {name: float(each) for name, each in buffers.items() if each.numel() == 1 and each.is_floating_point()}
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


def _with_argument(old: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        # A checkpoint of format 2 holds lists as tuples, and the model may add another list to its argument.
        return list(value) if isinstance(old, list) and isinstance(value, tuple) else value
    inner = {str(key): part for key, part in items.parts_of(old).items()}
    if keys[0] not in inner:
        return old
    new = items.with_item(old, keys[:1], _with_argument(inner[keys[0]], keys[1:], value))
    if is_dataclass(new) and hasattr(new, "__post_init__") and not all(each.init for each in fields(new)):
        return replace(new)  # type: ignore[type-var]  # so that it computes those fields again
    return new
