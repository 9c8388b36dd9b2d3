"""The files of one command line: each `--config`, and the sections that they name."""

import re
from typing import Any

import jsonargparse
import yaml
from yaml.reader import Reader, ReaderError

from lightning_particles.cli import documents, limits
from lightning_particles.cli.errors import ConfigError, warn


class _FileText(str):
    name: str


class Files:
    """They share the limits, since files that name each other can multiply as aliases do."""

    def __init__(self) -> None:
        self._count = 0
        self._bytes = 0
        self._warned: set[str] = set()
        self.lists: list[list[str]] = []

    def read(self, path: jsonargparse.Path) -> str:
        with path.open("rb") as stream:
            data = stream.read(limits.CONFIG_BYTES + 1)
        if self._bytes + len(data) > limits.CONFIG_BYTES:
            raise ConfigError(
                f"{path} takes the config past {limits.CONFIG_BYTES:,} bytes; "
                "keep data in a file that your classes read."
            )
        if self._count == limits.CONFIG_FILES:
            raise ConfigError(f"{path} takes the config past {limits.CONFIG_FILES} files; merge some of them.")
        try:
            text = _FileText(Reader(data).prefix(len(data)).strip("\ufeff\0"))
        except ReaderError as error:
            raise ConfigError(f"{path} is not UTF-8 text, at position {error.position}; save it as UTF-8.") from error
        self._count += 1
        self._bytes += len(data)
        text.name = str(path)
        return text

    def load(self, text: str, path: str = "") -> Any:
        """jsonargparse calls this for files and for values, and gives `path` for a whole config."""
        name = getattr(text, "name", "The value")
        try:
            value, empty = documents.load(str(text), name, self.lists)
        except yaml.MarkedYAMLError as error:
            if not isinstance(text, _FileText):
                raise  # so the value is a plain string
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = "; indent with spaces, not tabs" if "\n\t" in text else ""
            # The parser stumbles at that character or on the line after it.
            near = error.problem_mark.line if error.problem_mark else 0
            for number, own in list(enumerate(text.split("\n"), 1))[max(0, near - 1) : near + 1]:
                if space := documents.odd_space(own.partition("#")[0]):
                    hint += f"; line {number} has {space}, which may stand for an ordinary space"
            raise ConfigError(f"{name}{line} is not valid YAML: {error.problem}{hint}.") from error
        for number, own in enumerate(text.split("\n"), 1) if isinstance(text, _FileText) else ():
            if (found := re.match(r"\s*(- +)?[\w.]+:(\s)", own)) and (space := documents.odd_space(found[2])):
                raise ConfigError(f"{name}, line {number} has {space}; replace it with an ordinary space.")
        if path and not isinstance(value, dict):
            raise ConfigError(f"{name} holds no keys; a config has sections such as 'model:' and 'trainer:'.")
        if places := [place for place in empty if place not in self._warned]:
            self._warned.update(places)
            for place in places[:10]:
                warn(f"{place} has no value, and is read as null; write null, or remove it to keep the default.")
        return value
