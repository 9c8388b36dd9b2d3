"""The `lightning-particles` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from lightning_particles.cli.errors import PROGRAM, UsageError, short_errors

__all__ = ["main"]

# Each command's module, the extra that it needs, and its line in --help.
_COMMANDS = {
    "fit": ("training", "cli", "train a swarm from a config"),
    "validate": ("training", "cli", "validate the best model of a checkpoint"),
    "test": ("training", "cli", "test the best model of a checkpoint"),
    "predict": ("training", "cli", "predict with the best model of a checkpoint"),
    "refit": ("refit", "cli", "train the winner of a checkpoint anew, as a plain model"),
    "sweep": ("sweep.command", "sweep", "search config keys, with one fit for each trial"),
    "export": ("export", None, "write the best model as a checkpoint of its own class"),
    "demo": ("demo", "demo", "train and test on handwritten digits, on two ranks"),
}
_PARSER_PACKAGES = ("jsonargparse", "docstring_parser", "typeshed_client")
_EXTRAS = {"cli": _PARSER_PACKAGES, "sweep": (*_PARSER_PACKAGES, "optuna"), "demo": (*_PARSER_PACKAGES, "sklearn")}


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. `args` defaults to the process's own, which are what `particle_ddp` gives its other ranks."""
    args = list(sys.argv[1:] if args is None else args)
    command = _parser().parse_args(args[:1]).command
    module, extra, _ = _COMMANDS[command]
    with short_errors():
        missing = [package for package in _EXTRAS.get(extra or "", ()) if find_spec(package) is None]
        if missing:
            raise UsageError(f"{command} needs {missing[0]}; install the extra: pip install '{PROGRAM}[{extra}]'")
        # So that a config can name a class in the user's own folder, as it can under `python -m`.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        importlib.import_module(f"{__name__}.{module}").run(command, args[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Hybrid gradient and swarm training for PyTorch Lightning.",
        epilog=f"'{PROGRAM} COMMAND --help' lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=version(PROGRAM))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, _, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
