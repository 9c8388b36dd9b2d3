"""Searched values that are texts, although YAML reads `no`, `010` and `1:30` as False, 8 and 90."""

import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

from jsonargparse import Namespace

from lightning_particles.cli import documents
from lightning_particles.runtime.parsing import Quoted


def keep_texts(swarm: Namespace, lists: Sequence[list[str]]) -> None:
    """Give the choices of an argument that takes text their spelling back. `lists` are all that the config had."""
    models = swarm.model.values() if isinstance(swarm.model, dict) else [swarm.model]
    signatures = [
        inspect.signature(pkgutil.resolve_name(each.class_path)) for each in models if isinstance(each, Namespace)
    ]
    for name, given in (swarm.search or {}).items():
        values = given.get("init_args", Namespace()).get("values") if isinstance(given, Namespace) else given
        arguments = [each.parameters[name] for each in signatures if name in each.parameters]
        if not isinstance(values, list) or not arguments or not all(map(_takes_text, arguments)):
            continue
        texts = next((each for each in reversed(lists) if _are_spellings(each, values)), [])
        is_typed = all(each.annotation is not each.empty for each in arguments)
        for place, text in enumerate(texts):
            is_plain = text.lower() == str(values[place]).lower()
            if not isinstance(values[place], str | None) and (is_typed or not is_plain):
                values[place] = Quoted(text)


def _takes_text(argument: inspect.Parameter) -> bool:
    if argument.annotation is argument.empty:
        return isinstance(argument.default, str)
    return argument.annotation in (str, str | None, "str", "str | None")


def _are_spellings(texts: list[str], values: list[Any]) -> bool:
    if len(texts) != len(values):
        return False
    pairs = zip(texts, values, strict=True)
    return all(text == each if isinstance(each, str) else documents.scalar(text) == each for text, each in pairs)
