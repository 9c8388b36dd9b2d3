"""YAML, from a file or the command line: of bounded size, with one meaning, and with its quotes kept."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any

import jsonargparse
import yaml

from lightning_particles.cli import limits
from lightning_particles.cli.errors import ConfigError
from lightning_particles.runtime.parsing import Quoted

# It differs from PyYAML's own in that 1e-3 is a number.
_construct = jsonargparse.get_loader("yaml")


def load(text: str, name: str, lists: list[list[str]] | None = None) -> tuple[Any, list[str]]:
    """The value, and where it has keys or items with nothing after them. `name` is for messages.

    `lists` gets the items of each list as they are spelled.
    """
    survey = _Survey(text, name)
    if lists is not None:
        lists += survey.lists
    try:
        value = _construct(text)
    except ValueError as error:  # as for `!!int x`, or a number of thousands of digits
        raise ConfigError(f"{name} has a value that cannot be read: {error}") from error
    if not isinstance(value, dict | list):
        return value, []
    return _marked(value, set(filter(_has_two_readings, survey.quoted))), survey.empty


def scalar(text: str) -> Any:
    """What this means without quotes."""
    return _construct(text) if _has_two_readings(text) else text


def odd_space(text: str) -> str | None:
    """The name of the first character that looks like a space, and is none to YAML."""
    odd = (each for each in text if each != " " and unicodedata.category(each) == "Zs")
    return next((f"the character U+{ord(each):04X} ({unicodedata.name(each).lower()})" for each in odd), None)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


@dataclass
class _Section:
    """A list or mapping that is being read, with the totals from before it."""

    anchor: str | None
    values: int
    characters: int
    lines: dict[str, int] | None  # of a mapping's keys
    height: int = 0
    children: int = 0
    key: str = ""
    items: list[str] = field(default_factory=list)


class _Survey:
    """One pass over the parser's events, which stops at a limit before anything is built or any alias is expanded."""

    def __init__(self, text: str, name: str) -> None:
        self.quoted: set[str] = set()
        self.empty: list[str] = []
        self.lists: list[list[str]] = []
        self._name = name
        self._values = 0
        self._characters = 0
        self._open: list[_Section] = []
        self._anchored: dict[str | None, tuple[int, int, int]] = {}  # values, characters, height
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            if isinstance(event, yaml.NodeEvent):
                self._enter(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                section = self._open.pop()
                if section.items:
                    self.lists.append(section.items)
                size = self._values - section.values, self._characters - section.characters, section.height + 1
                self._anchored[section.anchor] = size
                self._grow(0, 0, section.height + 1)

    def _enter(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if self._open:
            self._place(event, self._open[-1], line)
        if isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in self._open):
                raise ConfigError(f"{self._name}, line {line}: *{event.anchor} is inside the value that it stands for.")
            self._grow(*self._anchored.get(event.anchor, (1, 0, 0)))
        elif isinstance(event, yaml.ScalarEvent):
            if event.style or event.tag:
                self.quoted.add(event.value)
            size = 1, len(event.value), 0
            self._anchored[event.anchor] = size
            self._grow(*size)
        else:
            lines: dict[str, int] | None = {} if isinstance(event, yaml.MappingStartEvent) else None
            self._open.append(_Section(event.anchor, self._values, self._characters, lines))
            self._grow(1, 0, 0)

    def _place(self, event: Any, section: _Section, line: int) -> None:
        section.children += 1
        if not isinstance(event, yaml.ScalarEvent):
            return
        if section.lines is None:
            section.items.append(event.value)
        if section.lines is not None and section.children % 2:
            section.key = key = event.value
            if not event.style and (space := odd_space(key[:1] + key[-1:])):
                raise ConfigError(f"{self._name}, line {line} has {space}; replace it with an ordinary space.")
            # YAML lets the later of two equal keys win, so a second `trainer:` would silently drop the first.
            if key in section.lines and key != "<<":
                raise ConfigError(
                    f"{self._name} has the key {key!r} on lines {section.lines[key]} and {line}; merge the two."
                )
            section.lines[key] = line
            self._grow(0, 0, key.count("."))  # `a.b: 1` is short for `a: {b: 1}`
        elif not (event.value or event.style or event.tag):
            what = "an item" if section.lines is None else repr(section.key)
            self.empty.append(f"{self._name}, line {(section.lines or {}).get(section.key, line)}: {what}")

    def _grow(self, values: int, characters: int, height: int) -> None:
        self._values += values
        self._characters += characters
        if self._open:
            self._open[-1].height = max(self._open[-1].height, height)
        if len(self._open) + height > limits.CONFIG_DEPTH:
            raise ConfigError(f"{self._name} is nested more than {limits.CONFIG_DEPTH} levels deep; flatten it.")
        if self._values > limits.CONFIG_VALUES or self._characters > limits.CONFIG_BYTES:
            raise ConfigError(
                f"{self._name} has more than {limits.CONFIG_VALUES:,} values or {limits.CONFIG_BYTES:,} characters, "
                "counting each use of an alias; keep data in a file that your classes read."
            )


def _has_two_readings(text: str) -> bool:
    """Whether the parser would take this string for something else, were it not in quotes."""
    try:
        float(text)
    except ValueError:
        try:
            _Survey(text, "")
            return not isinstance(_construct(text), str)
        except (yaml.YAMLError, ValueError) as error:
            return isinstance(error, ValueError)
    return True


def _marked(value: Any, quoted: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item, quoted) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, quoted) for item in value]
    return Quoted(value) if isinstance(value, str) and value in quoted else value


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    text = str(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "'" if _has_two_readings(text) else None)


class _Dumper(yaml.SafeDumper):
    """PyYAML's own writes the string '1e-3' without quotes."""


_Dumper.add_representer(str, _represent_string)
_Dumper.add_representer(Quoted, _represent_string)
yaml.SafeDumper.add_representer(Quoted, _represent_string)  # for --print_config=comments
