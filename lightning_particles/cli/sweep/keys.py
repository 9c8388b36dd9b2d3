"""Dotted keys into a config of plain data, spelt as on the command line."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_particles.cli.errors import UsageError


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config with these keys set.

    >>> with_values({"rule": {"class_path": "PSO"}}, {"rule.social": 0.5})
    {'rule': {'class_path': 'PSO', 'init_args': {'social': 0.5}}}
    """
    changed = copy.deepcopy(dict(config))
    for key in sorted(values, key=len):  # a section before the keys inside it
        holder, name = _locate(changed, key)
        holder[name] = copy.deepcopy(values[key])
    return changed


def value_at(config: Mapping[str, Any], key: str) -> Any:
    holder, name = _locate(copy.deepcopy(config), key)
    return holder[name] if isinstance(holder, list) else holder.get(name)


def flat(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield from flat(value, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), config


def _locate(node: Any, key: str) -> tuple[Any, Any]:
    """The dict or list that holds the key, and its name there. Missing sections are made on the way."""
    parts = key.split(".")
    parent = ""
    while True:
        name: Any
        if isinstance(node, list):
            if not parts[0].isdecimal() or int(parts[0]) >= len(node):
                raise UsageError(f"{parent} is a list of {len(node)}; use an index from 0 in place of {parts[0]!r}.")
            name, parts = int(parts[0]), parts[1:]
        else:
            if "class_path" in node and parts[0] not in ("class_path", "init_args", "dict_kwargs"):
                node = node.setdefault("init_args", {})
            # Names of parameters and attributes have dots of their own.
            known = (count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in node)
            count = max(len(parts) - 1, 1) if parent == "param_config" else next(known, 1)
            name, parts = ".".join(parts[:count]), parts[count:]
        if not parts:
            return node, name
        child = node[name] if isinstance(node, list) else node.get(name)
        if not isinstance(child, dict | list):
            child = node[name] = {"class_path": child} if isinstance(child, str) else {}
        node, parent = child, str(name)
