"""Lightning's argument parser, with this package's reading of YAML and short errors."""

from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_particles.cli import documents, limits
from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.files import Files
from lightning_particles.cli.messages import with_suggestion
from lightning_particles.cli.spelling import keep_texts
from lightning_particles.runtime.parsing import keep_quoted_strings
from lightning_particles.runtime.patches import files_read_by

_TOO_DEEP = f"The config is nested more than {limits.CONFIG_DEPTH} levels deep; flatten it."
# A mode of our own leaves other parsers in the process as they are.
_MODE = "lightning_particles"
jsonargparse.set_loader(_MODE, Files().load, (yaml.YAMLError,))
jsonargparse.set_dumper(_MODE, documents.dump)
keep_quoted_strings()


class ConfigParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["parser_mode"] = _MODE
        super().__init__(*args, **kwargs)

    def parse_command_line(self, args: list[str]) -> jsonargparse.Namespace:
        if any(each.startswith("--") and each.partition("=")[0].count(".") >= limits.CONFIG_DEPTH for each in args):
            raise UsageError(_TOO_DEEP)
        files = Files()
        jsonargparse.set_loader(_MODE, files.load, (yaml.YAMLError,))
        try:
            with files_read_by(lambda path: files.read(path)):
                config = self.parse_args(args)
        except RecursionError as error:  # through a chain of files
            raise UsageError(_TOO_DEEP) from error
        keep_texts(config.model, files.lists)
        return config

    @override
    def dump(self, *args: Any, **kwargs: Any) -> str:
        """jsonargparse writes comments, and the header with Lightning's version, only in its own modes."""
        if kwargs.get("with_comments"):
            return super().dump(*args, **kwargs | {"format": "yaml"})
        return "".join(f"# {line}\n" for line in self.dump_header or ()) + super().dump(*args, **kwargs)

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse tries the members of a union with parsers of this class
            super().error(message, ex)
        options = [name.removeprefix("--") for action in self._actions for name in action.option_strings]
        raise UsageError(with_suggestion(message, options)) from ex
