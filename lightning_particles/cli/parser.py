"""Lightning's argument parser, with tolerant reading of files and short errors."""

import os
from typing import Any, NoReturn

import jsonargparse
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.files import read_config
from lightning_particles.cli.messages import with_suggestion
from lightning_particles.rules import SwarmRule
from lightning_particles.search.distributions import Distribution


class ConfigParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Otherwise a dataclass in a type hint stands for itself alone, and `rule: PSO` is refused.
        jsonargparse.set_parsing_settings(subclasses_enabled=[SwarmRule, Distribution])
        super().__init__(*args, **kwargs)

    @override
    def parse_path(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> jsonargparse.Namespace:
        text = read_config(os.fspath(path))
        # A section may be another file, named relative to this one.
        with jsonargparse.Path(path, mode="fr").relative_path_context():
            return self.parse_string(text, os.path.basename(path), *args, **kwargs)

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse tries the members of a union with parsers of this class
            super().error(message, ex)
        options = [name.removeprefix("--") for action in self._actions for name in action.option_strings]
        raise UsageError(with_suggestion(message, options)) from ex
