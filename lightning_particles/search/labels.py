"""Texts that stand for the classes, functions and enum members among a search's choices.

Inside the package and in checkpoints a value is always plain data. The object is put back where a model is built, and
where the user asks for values.
"""

import re
import sys
from enum import Enum
from functools import partial, reduce
from typing import Any

from torch import nn, optim

_LABEL = re.compile(r"<python ([\w.]+):(.+)>")
_HARMLESS_CLASSES = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler)
_HARMLESS_FUNCTIONS = ("torch.nn.functional", "torch._C._nn", "torch.nn.init")
# What the choices of this process have stood for, by label.
_GIVEN: dict[str, list[Any]] = {}


def label(value: Any, number: int = 1) -> str:
    """`number` tells apart the objects of one `Choice` that have the same name, as lambdas do."""
    inner = value.func if isinstance(value, partial) else value
    owner = type(value) if isinstance(value, Enum) else inner
    name = getattr(owner, "__qualname__", None) or owner.__name__
    if owner.__module__ == "torch":  # its operators are methods of a private class
        name = owner.__name__
    if isinstance(value, Enum):
        name += f".{value.name}"
    elif isinstance(value, partial):
        arguments = [*map(repr, value.args), *(f"{key}={each!r}" for key, each in value.keywords.items())]
        name += re.sub(r" at 0x\w+", "", f"({', '.join(arguments)})")
    return f"<python {owner.__module__}:{name}{f' #{number}' if number > 1 else ''}>"


def has_label(value: Any) -> bool:
    inner = value.func if isinstance(value, partial) else value
    is_named = callable(inner) and hasattr(inner, "__name__") and isinstance(getattr(inner, "__module__", None), str)
    return isinstance(value, Enum) or is_named


def is_label(value: Any) -> bool:
    return isinstance(value, str) and _LABEL.fullmatch(value) is not None


def short(value: Any) -> Any:
    """A label as people would say it, such as `ReLU`. Any other value stays."""
    return value[1:-1].partition(":")[2].rpartition("<locals>.")[2] if is_label(value) else value


def as_in_a_config(value: Any) -> Any:
    """A label as an import path, or as the name of an enum's member. Any other value stays."""
    if not is_label(value):
        return value
    is_member = any(isinstance(each, Enum) for each in _GIVEN.get(value, ()))
    return short(value).rpartition(".")[2] if is_member else value[1:-1].removeprefix("python ").replace(":", ".", 1)


def remember(text: str, value: Any) -> None:
    known = _GIVEN.setdefault(text, [])
    if not any(each is value for each in known):
        known.append(value)


def found_again(text: str, model: Any) -> Any:
    """The object, for a label that comes from a checkpoint without its search. `model` is what will get it.

    A file must not choose any function that it likes. So this imports nothing, and gives only layers, optimizers,
    schedulers, enum members, PyTorch's own activations, and what the model's own file defines.
    """
    if len(known := _GIVEN.get(text, [])) == 1:
        return known[0]
    module, _, name = text[1:-1].removeprefix("python ").partition(":")
    found = reduce(lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module))
    if has_label(found) and label(found) == text:
        is_class = isinstance(found, type) and issubclass(found, _HARMLESS_CLASSES)
        is_activation = module == "torch" and hasattr(nn.functional, name)
        homes = (*_HARMLESS_FUNCTIONS, getattr(getattr(model, "func", model), "__module__", None))
        if isinstance(found, Enum) or is_class or is_activation or module in homes:
            return found
    raise ValueError(
        f"The checkpoint's search chose {short(text)} from {module}, which a checkpoint holds only by name. Use "
        "SwarmModule.load_from_checkpoint(path, model=..., search=...) with the search that had it."
    )
