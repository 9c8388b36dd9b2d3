"""The classes, functions and enum members that the lists of `model.search` name."""

import pkgutil
import typing
from collections.abc import Callable
from enum import EnumType
from typing import Any

from jsonargparse import Namespace

from lightning_particles.cli.errors import UsageError
from lightning_particles.search.written import members, type_of


def with_objects(search: Any, start: Any, model: Any) -> dict[str, Any]:
    """`search` and `start`, with the classes, functions and enum members that their texts name."""
    if not isinstance(search, dict):
        return {}
    kinds = {name: _kinds(name, model) for name in search}
    lists = {name: each for name, each in search.items() if isinstance(each, list)}
    lists = {name: [_object(name, value, kinds[name]) for value in each] for name, each in lists.items()}
    if start:
        start = [{name: _object(name, value, kinds.get(name, set())) for name, value in each.items()} for each in start]
    return {"search": search | lists, "start": start}


def _object(name: str, value: Any, kinds: set[Any]) -> Any:
    if not isinstance(value, str) or str in kinds:
        return value
    for kind in kinds:
        if isinstance(kind, EnumType):
            known: dict[str, Any] = dict(kind.__members__)
            if value not in known:
                raise UsageError(f"model.search[{name!r}] has {value!r}; use one of {list(known)}.")
            return known[value]
    if not any((typing.get_origin(kind) or kind) in (type, Callable, type(_object)) for kind in kinds):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"model.search[{name!r}] has {value!r}, which cannot be imported: {error}") from error


def _kinds(name: str, model: Any) -> set[Any]:
    """The types that an argument takes, in a model's config or in those of several species."""
    if isinstance(model, dict):
        return {kind for each in model.values() for kind in _kinds(name, each)}
    if not isinstance(model, Namespace) or "class_path" not in model:
        return set()
    return set(members(type_of(name, pkgutil.resolve_name(model.class_path)))) - {None}
