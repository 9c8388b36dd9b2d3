"""The entries that TensorBoard's writer does not get right unaided."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from lightning_particles.runtime.lightning import TensorBoardLogger, Trainer, rank_zero_only
from lightning_particles.runtime.namespaces import both
from lightning_particles.search.distributions import Distribution, all_numbers

FITNESS = "search/fitness"
_BINS = 30
_FIRST_COLUMNS = ("particles", "rule", "every_n_steps")


def boards(trainer: Trainer) -> list[TensorBoardLogger]:
    """The loggers that take text, histograms and images. Only rank 0 has any."""
    # In the process of a later rank, even a Trainer of one device has loggers whose writers are dummies.
    writes = trainer.is_global_zero and rank_zero_only.rank == 0  # type: ignore[attr-defined]
    return [each for each in trainer.loggers if isinstance(each, both(TensorBoardLogger)) and writes]


def declare_metric(trainer: Trainer, metric: str) -> None:
    """List the run in the HParams tab, under a metric that is logged later. Call this in `on_fit_start`.

    TensorBoard keeps a run's first declaration, and Lightning makes its own, for `hp_metric`, right after that hook.
    The logger's `log_hyperparams` will not do, since it would put a made-up first point on the metric's curve.
    The table shows only declared columns, so those of a search's rows are declared here too.
    """
    for board in boards(trainer):
        from torch.utils.tensorboard.summary import hparams  # slow to import

        values = dict(_flat(board.hparams))
        for owner in (trainer.datamodule, trainer.lightning_module):  # type: ignore[attr-defined]
            values.update(_flat(getattr(owner, "hparams_initial", {})))
        experiment, *session = hparams(values, {metric: 0})
        search = cast(Any, trainer.lightning_module)._settings.search
        if search:
            columns = values | dict.fromkeys(("particle", "island"), 0) | {"species": ""}
            columns |= {name: _example(each) for name, each in search.items()}
            experiment = hparams(columns, dict.fromkeys((FITNESS, metric, "hp_metric"), 0))[0]
        _put_first(experiment, tuple(search) or _FIRST_COLUMNS)
        for summary in (experiment, *session):
            board.experiment.file_writer.add_summary(summary)


def add_run(writer: Any, metrics: Mapping[str, float], values: Mapping[str, Any], step: int) -> None:
    """Fill a new writer with one row of the HParams table, and close it."""
    from torch.utils.tensorboard.summary import hparams  # slow to import

    with writer:
        for summary in hparams(dict(_flat(values)), dict(metrics))[1:]:
            writer.file_writer.add_summary(summary)
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)


def _example(values: Distribution) -> float | str:
    """A column has one type."""
    return 0.0 if all_numbers(values) else ""


def add_histogram(writer: Any, tag: str, values: Tensor, step: int) -> None:
    """The writer's own bins are too coarse for close values, and it raises an error for huge ones."""
    low, high = float(values.min()), float(values.max())
    limits = torch.linspace(low, high, _BINS + 1, dtype=torch.float64)[1:].unique()
    counts = torch.bucketize(values, limits[:-1]).bincount(minlength=len(limits))
    sums = float(values.sum()), float(values.square().sum())
    writer.add_histogram_raw(tag, low, high, len(values), *sums, limits.tolist(), counts.tolist(), step)


def _put_first(experiment: Any, names: tuple[str, ...]) -> None:
    """The tab opens with five columns: those marked as differing between runs, then the alphabet's first."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    stored = experiment.value[0].metadata.plugin_data
    data = HParamsPluginData.FromString(stored.content)
    for column in data.experiment.hparam_infos:
        column.differs = column.name in names or column.name.split("/")[0] in names
    stored.content = data.SerializeToString()


def _flat(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (values if isinstance(values, Mapping) else vars(values)).items():
        if str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value if isinstance(value, int | float | str) else str(value)
