"""The lists of `model.search` and `sweep.space`, whose items mean what suits the argument that they are for."""

import pkgutil
import typing
from collections.abc import Callable, Iterator
from enum import EnumType
from typing import Any

import yaml
from jsonargparse import Namespace

from lightning_particles.cli import documents
from lightning_particles.cli.errors import UsageError
from lightning_particles.runtime.parsing import Quoted
from lightning_particles.search.written import members, type_of


class Spellings:
    """How the lists of a command line were written. YAML reads `no` as false, `010` as 8 and `1:30` as 90."""

    def __init__(self) -> None:
        self._lists: dict[tuple[str | None, str], list[str]] = {}

    def note(self, text: str) -> None:
        """For a document that has been loaded, and so is within the limits."""
        if "[" not in text and "-" not in text:
            return
        for key, node in _lists(None, yaml.compose(text, Loader=yaml.CSafeLoader), set()):
            if all(isinstance(each, yaml.ScalarNode) for each in node.value):
                values = documents.load(yaml.serialize(node), "A list")[0]
                self._lists[key, repr(values)] = [each.value for each in node.value]

    def restore(self, config: Namespace) -> None:
        """Make text of the items of each list that is for a `str` argument."""
        search, space = config.get("model.search") or {}, config.get("sweep.space") or {}
        for name, values in search.items():
            kinds = _kinds(name, config.get("model.model"))
            if isinstance(values, list) and _takes_only_text(kinds):
                search[name] = self._as_text(name, values, type(None) in kinds)
                texts = dict(zip(map(repr, values), search[name], strict=True))
                for start in (each for each in config.get("model.start") or () if name in each):
                    start[name] = texts.get(repr(start[name]), start[name])
        for key, values in space.items():
            name = str(key).rpartition(".")[2]
            kinds = _kinds(name, config.get(str(key).removesuffix(f".init_args.{name}")))
            if isinstance(values, list) and _takes_only_text(kinds):
                space[key] = self._as_text(key, values, type(None) in kinds)

    def _as_text(self, key: str, values: list[Any], takes_none: bool) -> list[Any]:
        # A flag's list has no key.
        texts = self._lists.get((key, repr(values))) or self._lists.get((None, repr(values))) or values
        return [
            value if isinstance(value, str | list | dict) or (value is None and takes_none) else Quoted(text)
            for value, text in zip(values, texts, strict=True)
        ]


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


def _takes_only_text(kinds: set[Any]) -> bool:
    def is_text(kind: Any) -> bool:
        is_literal = typing.get_origin(kind) is typing.Literal
        return kind is str or isinstance(kind, EnumType) or (is_literal and all(map(_is_str, typing.get_args(kind))))

    return bool(kinds - {type(None)}) and all(map(is_text, kinds - {type(None)}))


def _is_str(value: Any) -> bool:
    return isinstance(value, str)


def _lists(key: str | None, node: yaml.Node | None, seen: set[int]) -> Iterator[tuple[str | None, yaml.Node]]:
    if isinstance(node, yaml.SequenceNode):
        yield key, node
    elif isinstance(node, yaml.MappingNode) and id(node) not in seen:
        seen.add(id(node))
        for name, value in node.value:
            yield from _lists(str(name.value).removeprefix("model.search.").removeprefix("search."), value, seen)
