"""What the command line needs of the private parts of jsonargparse and LightningCLI. Only it imports this."""

import inspect
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import jsonargparse
from jsonargparse import _typehints
from lightning.pytorch import __version__, cli

from lightning_particles.runtime import patches

_adapt = _typehints.adapt_typehints
_load = _typehints.load_value


class Quoted(str):
    """A string that was written in quotes, and would mean something else without them."""


class PlainCLI(cli.LightningCLI):
    """It parses with `parser_class`, and leaves the modules' hyperparameters alone. Only late 2.5 has such options."""

    def __init__(self, *args: Any, parser_class: type[cli.LightningArgumentParser], **options: Any) -> None:
        if "load_from_checkpoint_support" in inspect.signature(super().__init__).parameters:
            options |= {"parser_class": parser_class, "load_from_checkpoint_support": False}
        else:
            self.parser_class = parser_class
            # Older versions have no options for these, so their methods are overridden on this object alone.
            vars(self).update(_add_instantiators=lambda: None, init_parser=self._own_parser)
        super().__init__(*args, **options)

    def _own_parser(self, **options: Any) -> cli.LightningArgumentParser:
        parser = self.parser_class(dump_header=[f"lightning.pytorch=={__version__}"], **options)
        parser.add_argument("-c", "--config", action="config", help="Path to a configuration file.")
        return parser


def keep_quoted_strings() -> None:
    """jsonargparse reads each string as YAML again wherever the type allows more than `str`. Exempt `Quoted`."""
    patches.replace_value_parsing(_adapt_unless_quoted, _load_unless_quoted)


def _adapt_unless_quoted(value: Any, hint: Any, *args: Any, **options: Any) -> Any:
    building = options.get("instantiate_classes")
    if building and isinstance(value, jsonargparse.Namespace) and "dict_kwargs" in value:
        value["dict_kwargs"] = _plain(value["dict_kwargs"])
    if not isinstance(value, Quoted):
        value = _adapt(value, hint, *args, **options)
    elif not _takes(hint, value):
        value = _adapt(str(value), hint, *args, **options)
    return _plain(value) if building else value


def _load_unless_quoted(value: str, *args: Any, **options: Any) -> Any:
    return value if isinstance(value, Quoted) else _load(value, *args, **options)


def _takes(hint: Any, text: str) -> bool:
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_takes(member, text) for member in members)
    if origin is Annotated:
        return members[0] is not str and _takes(members[0], text)  # a constraint on a str is still checked
    if origin is Literal:
        return text in members
    return hint is str or _typehints.accepts_any_value(hint)


def _plain(value: Any) -> Any:
    """The user's classes get a real `str`, which their checkpoints can hold."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(_plain, value))
    return str(value) if isinstance(value, Quoted) else value
