"""Ranges as users write them: a `Distribution`, a list, or a config's `{low: ..., high: ..., log: ...}`."""

import inspect
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import EnumType
from typing import Any, NotRequired, TypedDict

from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search.distributions import Choice, IntUniform, LogUniform, Uniform
from lightning_particles.search.factory import Constructor, attribute_values


class Ends(TypedDict):
    low: int | float
    high: int | float
    log: NotRequired[bool]


def search_of(search: Any, models: Iterable[Any]) -> Any:
    """With a `Distribution` for each name. Anything that is no search stays, for `Settings` to refuse."""
    if not isinstance(search, Mapping):
        return search
    return {name: _range(name, each, list(models)) for name, each in search.items()}


def type_of(name: str, model: Any) -> Any:
    """The annotation of a searched argument of a model, class or function, or else the type of its value."""
    constructor = Constructor.of(model) if isinstance(model, MODULES) else Constructor(model, {})
    function = constructor.function.__init__ if inspect.isclass(constructor.function) else constructor.function
    with suppress(Exception):  # an annotation may name what was never imported
        return typing.get_type_hints(getattr(function, "func", function))[name.removeprefix("hparams.")]
    values = [constructor.values()[path] for path in constructor.paths(name)]
    if not values and isinstance(model, MODULES):
        values = [each for path, each in attribute_values(model).items() if path == name]
    return type(values[0]) if values and values[0] is not inspect.Parameter.empty else None


def members(annotation: Any) -> tuple[Any, ...]:
    """Those of a union, or the annotation itself."""
    is_union = typing.get_origin(annotation) in (typing.Union, type(int | str))
    return typing.get_args(annotation) if is_union else (annotation,)


def _range(name: str, written: Any, models: list[Any]) -> Any:
    if isinstance(written, list | EnumType):
        return Choice(written)  # type: ignore[arg-type]
    if not isinstance(written, Mapping) or written.keys() - {"log"} != {"low", "high"}:
        return written
    low, high, log = written["low"], written["high"], written.get("log", False)
    if not isinstance(log, bool):
        raise TypeError(f"search[{name!r}] has log={log!r}; use true or false.")
    kinds = {each for model in models for each in members(type_of(name, model))}
    if type(low) is type(high) is int and int in kinds and float not in kinds:
        return IntUniform(low, high, log)
    return (LogUniform if log else Uniform)(low, high)
