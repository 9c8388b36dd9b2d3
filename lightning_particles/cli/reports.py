"""What `fit` prints at its end, and the files that it writes beside the logs."""

from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_particles.cli import documents, table
from lightning_particles.fit.state import SwarmState
from lightning_particles.fit.table import over_time, ranked
from lightning_particles.search.labels import as_in_a_config
from lightning_particles.swarm import summary
from lightning_particles.swarm.module import SwarmModule

_PRINTED_ROWS = 20
_BEST = "best"


class SaveTheBest(Callback):
    """A `ModelCheckpoint` that monitors a score keeps the model with that score. The best may be in no file."""

    summarizes_the_fit = True

    @override
    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        """This runs inside the ranks, which under spawn are gone once `fit` returns."""
        assert isinstance(pl_module, SwarmModule)
        state, folder, path = pl_module._state, trainer.log_dir, None
        saves = any(getattr(each, "save_top_k", 1) or each.save_last for each in trainer.checkpoint_callbacks)
        if not (saves and state.started and folder) or trainer.fast_dev_run:
            return
        if trainer.is_global_zero and not summary.file_with_the_best(state, trainer):
            path = free_path(folder, _BEST, "ckpt")
        if path := trainer.strategy.broadcast(path):
            trainer.save_checkpoint(path)


def report(swarm: SwarmModule, trainer: Trainer, config: str, folder: str | None) -> str:
    """Write the files into the folder, if there is one, and return what to print. `config` is the fit's."""
    state, lines = swarm._state, []
    if swarm.vectorized is None:
        return "The fit took no step."
    if state.settings.search or state.settings.islands > 1:
        results = ranked(state.results, state.settings.sign)
        rows = [[rank, *row.values()] for rank, row in enumerate(summary.one_for_each_team(results)[:_PRINTED_ROWS], 1)]
        lines += [summary.aligned([["rank", *results[0]], *rows]), ""]
        if folder is not None:
            lines.append(f"All {len(results)} rows: {write_new(folder, 'results', 'csv', table.as_csv(results))}")
            if history := over_time(state.results):
                lines.append(f"Each swarm step: {write_new(folder, 'history', 'csv', table.as_csv(history))}")
        if folder is not None and state.settings.search:
            path = write_new(folder, _BEST, "yaml", _with_the_best_values(config, state))
            lines.append(f"The config with the best values: {path}")
    lines += summary.about_the_best(state, f" ({'vectorized' if swarm.vectorized else 'loop'} path)")
    own = get_filesystem(folder).glob(f"{folder}/{_BEST}*.ckpt") if folder and trainer.checkpoint_callbacks else []
    if path := summary.file_with_the_best(state, trainer, sorted(own, reverse=True)):  # type: ignore[assignment]
        lines.append(f"Checkpoint: {path}")
    return "\n".join(lines)


def free_path(folder: str, stem: str, suffix: str) -> str:
    """A resumed fit may share the folder."""
    path, version = f"{folder}/{stem}.{suffix}", 0
    while get_filesystem(folder).exists(path):
        version += 1
        path = f"{folder}/{stem}-v{version}.{suffix}"
    return path


def write_new(folder: str, stem: str, suffix: str, text: str) -> str:
    system, path = get_filesystem(folder), free_path(folder, stem, suffix)
    system.makedirs(folder, exist_ok=True)
    system.pipe_file(path, text.encode())
    return path


def _with_the_best_values(text: str, state: SwarmState) -> str:
    """The winner's values as its model's arguments. One that is no argument stays in `search`, as its only choice."""
    config, _ = documents.load(text, "The config")
    (main, best), swarm = state.best(), config["model"]
    if "class_path" not in swarm["model"]:
        species = state.species_of(main.name)
        for key in ("model", "particles", "rule"):
            if isinstance(swarm[key], dict) and species in swarm[key]:
                swarm[key] = swarm[key][species]
    arguments = swarm["model"].setdefault("init_args", {})
    values = {name: as_in_a_config(each) for name, each in best.hyperparameters.items()}
    left = {name: [each] for name, each in values.items() if not _set(arguments, name, each)}
    swarm |= {key: None for key in ("start", "architectures") if key in swarm} | {"search": left or None}
    comment = f"# These values had the fitness {state.settings.sign * best.cost:.6g} at step {best.step}.\n"
    return comment + documents.dump(config | {"ckpt_path": None})


def _set(arguments: Any, name: str, value: Any) -> bool:
    *path, last = name.removeprefix("hparams.").split(".")
    try:
        for key in path:
            arguments = arguments[int(key) if isinstance(arguments, list) else key]
            arguments = arguments.get("init_args", arguments) if isinstance(arguments, dict) else arguments
        key_or_place = int(last) if isinstance(arguments, list) else last
        arguments[key_or_place]
    except (LookupError, TypeError, ValueError):
        return False
    arguments[key_or_place] = value
    return True
