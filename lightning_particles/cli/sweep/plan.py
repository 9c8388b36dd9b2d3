"""A sweep's config, checked before any trial runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_particles.cli import documents, limits
from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.rule import PSO_PATH, RULE
from lightning_particles.cli.sweep.channel import BEST_FITNESS
from lightning_particles.cli.sweep.keys import flat, value_at, with_values
from lightning_particles.cli.sweep.space import Choices, Grid, Range, read_space
from lightning_particles.cli.training import SwarmCLI
from lightning_particles.fit.settings import AUTO

DEFAULT_TRIALS = 20
# Where and how loudly a trial runs. Workers of one study may differ in these.
_LOCAL_KEYS = (
    *("trainer.accelerator", "trainer.strategy", "trainer.devices", "trainer.default_root_dir", "trainer.logger"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.log_every_n_steps"),
)


@dataclass
class SweepOptions:
    """What to search, and where to keep the results.

    Args:
        space: For each config key, a list of values or {low, high, log}.
        sampler: How values are chosen. A grid needs lists.
        trials: How many trials the study has in the end, over all workers. The default is a whole grid, else 20.
        pruner: "median" stops a trial that is behind the median of the complete ones.
        metric: The logged name that ranks the trials.
        mode: Whether a lower or a higher metric is better. For the default metric it is model.mode.
        dir: The folder for the trials and the results. Its name is the study's.
        storage: An Optuna storage URL. The default is SQLite in that folder.
    """

    space: dict
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    trials: int | None = None
    pruner: Literal["median"] | None = "median"
    metric: str = BEST_FITNESS
    mode: Literal["min", "max"] | None = None
    dir: str = "runs/sweep"
    storage: str | None = None


class _SweepParser(SwarmCLI):
    """It builds nothing: each trial does that in its own process."""

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(SweepOptions, "sweep")

    @override
    def before_instantiate_classes(self) -> None:
        pass

    @override
    def instantiate_classes(self) -> None:
        pass


class SweepPlan:
    """`base` is the fit's config as plain data, before a trial's values go in."""

    def __init__(self, args: list[str]) -> None:
        cli = _SweepParser("sweep", args)
        self._parser = cli.parser
        self.base = self._plain(cli.config)
        self._written = dict(flat(self._dumped(cli.config, skip_default=True)))
        self.options = options = SweepOptions(**cli.config.sweep.as_dict())
        for name in ("sampler", "metric", "dir"):  # the parser lets null through for any type
            if not getattr(options, name):
                raise UsageError(f"sweep.{name} has no value; give it one, or remove the key.")
        self.folder = Path(os.path.abspath(os.path.expanduser(options.dir)))
        if self.base["trainer"]["num_nodes"] != 1:
            raise UsageError("A trial runs on one node; use trainer.num_nodes=1, and one worker on each node.")
        if options.trials is not None and not 1 <= options.trials <= limits.TRIALS:
            raise UsageError(f"sweep.trials={options.trials} is out of range; use 1 to {limits.TRIALS:,}.")
        axes = read_space(options.space)
        if any(key.startswith(f"{RULE}.") for key in axes):
            self.replace_auto_by_pso()
        self.grid = Grid(axes) if options.sampler == "grid" else None
        self.axes = {key: self._checked_axis(key, axis) for key, axis in axes.items()}
        self.mode = self._mode()
        self.trials = options.trials or DEFAULT_TRIALS
        if self.grid is not None:
            self.trials = min(options.trials or self.grid.size, self.grid.size)
        self.seed = int(self.base["seed_everything"])

    def config(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """What `fit` needs to run one point of the space."""
        return self._checked({key: self.axes[key].value(label) for key, label in point.items()})

    def replace_auto_by_pso(self) -> bool:
        """Return whether the config's rule was "auto"."""
        is_auto = self.base["model"]["rule"] == AUTO
        if is_auto:
            self.base = self._checked({RULE: {"class_path": PSO_PATH}})
        return is_auto

    def identity(self) -> dict[str, Any]:
        """What must stay the same for old and new trials to compare."""
        searched = dict.fromkeys(self.axes)
        fixed = {key: value for key, value in flat(with_values(self.base, searched)) if not key.startswith(_LOCAL_KEYS)}
        space = {f"sweep.space.{key}": written for key, written in self.options.space.items()}
        return fixed | space | {"sweep.metric": self.options.metric, "sweep.mode": self.mode}

    def is_default(self, key: str) -> bool:
        """Whether this key of the fit's config has its default value."""
        return key not in self._written and not key.startswith("sweep.")

    def is_obsolete(self, key: str) -> bool:
        """Whether this is an argument of another Lightning's Trainer, which no config could give this one."""
        return key.startswith("trainer.") and key.split(".")[1] not in self.base["trainer"]

    def _dumped(self, config: Any, **options: bool) -> dict[str, Any]:
        return documents.load(self._parser.dump(config, skip_unset=False, **options), "The config")[0]

    def _plain(self, config: Any) -> dict[str, Any]:
        plain = self._dumped(config)
        del plain["sweep"]
        return plain

    def _checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._plain(self._parser.parse_object(with_values(self.base, values) | {"sweep": {"space": {}}}))

    def _checked_axis(self, key: str, axis: Choices | Range) -> Choices | Range:
        if key.partition(".")[0] not in self.base:
            raise UsageError(f"sweep.space[{key!r}] is no key of a fit; start it with one of {list(self.base)}.")
        try:
            configs = [self._checked({key: value}) for value in axis.examples]
        except UsageError as error:
            raise UsageError(f"sweep.space[{key!r}]: {error}") from error
        if isinstance(axis, Choices):
            return axis
        # The parser has made floats of whole numbers where the argument is a float, as for a dropout from 0 to 1.
        return axis.as_whole(key) if all(type(value_at(each, key)) is int for each in configs) else axis

    def _mode(self) -> str:
        options, own = self.options, self.base["model"]["mode"]
        if options.metric != BEST_FITNESS:
            if options.mode is None:
                raise UsageError(f"sweep.metric={options.metric!r} needs a direction; set sweep.mode to min or max.")
            return options.mode
        if changing := self.axes.keys() & {"model.fitness", "model.mode"}:
            raise UsageError(f"Fitness does not compare across values of {min(changing)}; set sweep.metric.")
        if options.mode not in (None, own):
            raise UsageError(f"sweep.mode={options.mode} would pick the worst fitness, as model.mode={own}; remove it.")
        return own
