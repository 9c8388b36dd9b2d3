"""Whose code a function is, and the names that it uses."""

import dis
import sys
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import chain
from types import CodeType
from typing import Any


class Origin(Enum):
    """Whose code something is. PyTorch's is trusted to read nothing but its arguments."""

    USER = auto()
    STANDARD = auto()
    LIGHTNING = auto()
    TORCH = auto()
    OURS = auto()


@cache
def origin(module: str) -> Origin:
    package = module.partition(".")[0]
    if package in ("torch", "torchmetrics", "numpy", "typing", "abc") and ".tensorboard" not in module:
        return Origin.TORCH
    if package == "lightning_particles" and ".demos" not in module:
        return Origin.OURS
    if package in ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"):
        return Origin.LIGHTNING
    return Origin.STANDARD if package in sys.stdlib_module_names else Origin.USER


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> set[str]:
    constants = chain.from_iterable(each if isinstance(each, tuple) else [each] for each in code.co_consts)
    return {*code.co_names, *(each for each in constants if isinstance(each, str))}


@lru_cache(maxsize=4096)
def lookups(code: CodeType) -> list[list[Any]]:
    """Each use of a global, import or class pattern: the operation, the name, and the attributes then taken from it."""
    found: list[list[Any]] = []
    continues = False
    for each in dis.get_instructions(code):
        if continues and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].append(each.argval)
            continue
        continues = each.opname.endswith("_GLOBAL") or each.opname in ("IMPORT_NAME", "MATCH_CLASS")
        if continues:
            found.append([each.opname, each.argval])
    return found


def importable(name: str, namespace: dict[str, Any]) -> list[str]:
    """The modules that an import of this name can mean, be it absolute or relative."""
    parts = str(namespace.get("__name__")).split(".")
    return [name, name.partition(".")[0], *(".".join([*parts[:end], name]).rstrip(".") for end in range(1, len(parts)))]
