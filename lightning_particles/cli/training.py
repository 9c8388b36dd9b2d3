"""`fit`, `validate`, `test` and `predict`: LightningCLI, with a `SwarmModule` as its model."""

import difflib
import importlib
import inspect
import os
import pkgutil
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

import lightning_particles.demos  # noqa: F401 - a short class name is looked up among the imported subclasses
from lightning_particles.checkpoint.files import SafeCheckpointIO, is_distributed
from lightning_particles.cli import limits, reports
from lightning_particles.cli.errors import PROGRAM, UsageError
from lightning_particles.cli.messages import with_suggestion
from lightning_particles.cli.parser import ConfigParser
from lightning_particles.cli.rule import imply_pso
from lightning_particles.cli.search import with_objects
from lightning_particles.replica.slots import placed
from lightning_particles.runtime.lightning import TAKES_WEIGHTS_ONLY, TorchCheckpointIO
from lightning_particles.runtime.parsing import PlainCLI
from lightning_particles.search.factory import Constructor
from lightning_particles.swarm.module import SwarmModule

_EVALUATIONS = ("validate", "test", "predict")


def run(command: str, args: list[str]) -> None:
    SwarmCLI(command, args).launch()


class SwarmCLI(PlainCLI):
    """Parses the arguments and builds the objects; `launch` runs them.

    All commands share one flat parser, so the config that a fit saves also serves `test`.
    """

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        self.stage = command if command in _EVALUATIONS else "fit"
        # They concern Lightning's calls of jsonargparse and PyTorch, about which a user can do nothing.
        warnings.filterwarnings("ignore", module="lightning.pytorch.cli", category=DeprecationWarning)
        warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")
        super().__init__(
            SwarmModule,
            args=args,
            run=False,
            parser_class=ConfigParser,
            parser_kwargs={"prog": f"{PROGRAM} {command}"},
            save_config_callback=_SaveConfig,
            auto_configure_optimizers=False,
        )

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from, or to evaluate.")
        parser.add_argument(
            "--weights_only", type=bool, default=True, help="False also loads pickled objects; for files you trust."
        )

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        assert isinstance(parser, ConfigParser)
        imply_pso(parser)
        self.config = parser.parse_command_line(args)

    @override
    def before_instantiate_classes(self) -> None:
        path = self.config.ckpt_path = self.config.ckpt_path and os.path.expanduser(self.config.ckpt_path)
        is_local = path and path != "last" and "://" not in path
        if is_local and not os.path.isfile(path) and not is_distributed(Path(path)):
            raise UsageError(f"ckpt_path={path!r} is not a file; pass a .ckpt that a fit wrote.")
        devices = str(self.config.trainer.devices)
        if devices.isdecimal() and int(devices) > limits.DEVICES:  # on the CPU, Lightning starts a process for each
            raise UsageError(f"trainer.devices={devices} is above the limit; use at most {limits.DEVICES} a node.")
        # The parser reads any dict without 'class_path' as species by name.
        if isinstance(self.config.model.model, dict):
            for name in self.config.model.model:
                if difflib.get_close_matches(str(name), ["class_path"], cutoff=0.8):
                    raise UsageError(f"model.model: {name!r} is not a known key; did you mean 'class_path'?")
        self.config.model.fitness = _function_or_name(self.config.model.fitness)

    @override
    def instantiate_classes(self) -> None:
        given = self.config.model
        objects = with_objects(given.search, given.start, given.model)
        try:
            with placed(((vars(given), key), value) for key, value in objects.items()):
                super().instantiate_classes()
        except ValueError as error:
            if "Union subtypes" not in str(error):
                raise
            # A constructor refused its arguments, and the parser went on to the other members of a union.
            raise UsageError(with_suggestion(str(error), [])) from error
        if function := _model_function(self.config.model):
            self.model = SwarmModule(
                function, param_config=self.config.model.param_config, **vars(self.model._settings)
            )

    def launch(self) -> None:
        path = self.config.ckpt_path
        if self.stage != "fit" and path is None:
            rank_zero_warn(f"Without --ckpt_path, {self.stage} runs the untrained model.")
        options = {"weights_only": self.config.weights_only} if TAKES_WEIGHTS_ONLY else {}
        if not options and type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = SafeCheckpointIO(self.config.weights_only)
        self.trainer.callbacks.append(reports.SaveTheBest())  # type: ignore[attr-defined]
        getattr(self.trainer, self.stage)(self.model, datamodule=self.datamodule, ckpt_path=path, **options)
        if self.stage != "fit":
            return
        folder = self.trainer.log_dir  # all ranks must ask
        if self.trainer.is_global_zero:
            config = self.parser.dump(self.config, skip_unset=False)
            print(reports.report(self.model, self.trainer, config, None if self.trainer.fast_dev_run else folder))  # type: ignore[attr-defined]


class _SaveConfig(SaveConfigCallback):
    """Saves a fit's config beside its logs."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        folder = trainer.log_dir  # all ranks must ask
        if trainer.is_global_zero and folder is not None:
            reports.write_new(folder, "config", "yaml", self.parser.dump(self.config, skip_unset=False))


def _model_function(given: Any) -> Any:
    """A function named as the model's class, if it takes a searched name. The parser has only called it once."""
    if not isinstance(given.model, Namespace) or not given.search:
        return None
    function = pkgutil.resolve_name(given.model.class_path)
    arguments = vars(given.model.get("init_args", Namespace()))
    if not inspect.isfunction(function) or any(isinstance(each, Namespace) for each in arguments.values()):
        return None
    constructor = Constructor(function, {})
    if not any(constructor.accepted_paths(name) for name in given.search):
        return None
    return partial(function, **arguments)


def _function_or_name(fitness: Any) -> Any:
    """The parser takes every string for a logged name, but `my_module.my_fitness` means the function."""
    if not isinstance(fitness, str):
        return fitness
    module, _, name = fitness.rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        return fitness
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return fitness
    return function if callable(function) else fitness
