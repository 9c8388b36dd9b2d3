"""`SpeciesConfigLogger`: what the swarm may do to each parameter."""

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_particles.callbacks import markdown
from lightning_particles.callbacks.base import SwarmCallback, tag, writers
from lightning_particles.fit.report import Report
from lightning_particles.fit.settings import AUTO
from lightning_particles.runtime.lightning import Trainer, get_filesystem
from lightning_particles.swarm.module import SwarmModule

_FILE_NAME = "species_config.json"
# An array with more numbers than this, such as a mask, is shown by its shape.
_LONGEST_ARRAY = 16

Description = dict[str, Any]


class SpeciesConfigLogger(SwarmCallback):
    """Logs each species' parameter configs, rule and teams when a fit starts, and at a swarm step if they changed.

    The tables go to TensorBoard's Text tab and, whatever the logger, to `species_config.json` in the run's folder.
    """

    def __init__(self) -> None:
        self._logged: dict[str, Description] = {}
        self._path = ""

    @override
    def on_swarm_start(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._path = os.path.join(_folder_of_run(trainer), _FILE_NAME)
        self._logged = {}
        self._log_changes(trainer, species)

    @override
    def on_before_move(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._log_changes(trainer, species)

    @override
    def on_regrouped(self, trainer: Trainer, species: Sequence[Report]) -> None:
        self._log_changes(trainer, species)

    def _log_changes(self, trainer: Trainer, species: Sequence[Report]) -> None:
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        step = trainer.global_step
        groups = (list(islands) for _, islands in groupby(species, lambda island: island.main))
        given = cast(SwarmModule, trainer.lightning_module)._settings.rule
        records = [_describe(islands, given[islands[0].result.species] == AUTO) for islands in groups]
        changed = [record for record in records if record != self._logged.get(record["species"])]
        if not changed:
            return
        _append(self._path, changed, step, is_first=not self._logged)
        self._logged.update({record["species"]: record for record in changed})
        for writer in writers(trainer):
            for record in changed:
                writer.add_text(tag(record["species"], "config"), _as_markdown(record), step)


def _folder_of_run(trainer: Trainer) -> str:
    """All ranks call this. With W&B or MLflow all runs share `log_dir`, so this goes beside the run's checkpoints."""
    folder, logger = trainer.log_dir or trainer.default_root_dir, trainer.logger
    if logger is None or logger.log_dir == folder or not trainer.is_global_zero:
        return folder
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(folder, str(logger.name), version)


def _describe(islands: Sequence[Report], is_auto: bool) -> Description:
    """One architecture of one species."""
    species = islands[0]
    table, rule = species.main.table, species.rule
    columns = zip(table.names, table.shapes, table.configs, species.main.module.parameters(), strict=True)
    parameters: list[Description] = [
        {
            "id": param_id,
            "name": name,
            "shape": list(shape),
            "operational": config.operational,
            "clone": config.clone,
            "requires_grad": parameter.requires_grad,
            "tags": _as_json(config.tags),
        }
        for param_id, (name, shape, config, parameter) in enumerate(columns)
    ]
    sizes = [(math.prod(row["shape"]), row) for row in parameters]
    teams = Counter(size for each in islands for size in each.shard.sizes)
    return {
        "species": species.main.name,
        "model": type(species.main.module).__name__,
        "rule": None if rule is None else {"name": type(rule).__name__, "settings": _as_json(_fields(rule))},
        "rule_is_auto": is_auto,
        "teams": [{"count": count, "size": size} for size, count in sorted(teams.items(), reverse=True)],
        "counts": {
            "particles": sum(each.result.count for each in islands),
            "weights": sum(size for size, _ in sizes),
            "operational": sum(size for size, row in sizes if row["operational"]),
            "requires_grad": sum(size for size, row in sizes if row["requires_grad"]),
            "shared": sum(size for size, row in sizes if not (row["operational"] or row["clone"])),
        },
        "parameters": parameters,
    }


def _fields(rule: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(rule):
        return {}
    return {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}


def _as_json(value: Any) -> Any:
    """A snapshot that strict JSON can hold. The rest becomes text."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) > _LONGEST_ARRAY:
            return f"{type(value).__name__} of shape {tuple(value.shape)}"
        value = value.tolist()
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    return getattr(value, "__name__", None) or repr(value)


def _as_markdown(record: Description) -> str:
    rule, counts = record["rule"], record["counts"]
    summary = markdown.table(
        ("species", "model", "particles", "weights", "operational", "requires_grad", "shared"),
        [(record["species"], record["model"], *(f"{count:,}" for count in counts.values()))],
    )
    rule_text = f"{rule['name']}({_assignments(rule['settings'])})" if rule else "None"
    if record["rule_is_auto"]:
        rule_text += ", picked automatically"
    teams = " and ".join(f"{each['count']:,} of size {each['size']:,}" for each in record["teams"])
    parameters = markdown.table(
        ("id", "name", "shape", "operational", "clone", "requires_grad", "tags"),
        [
            list((row | {"shape": tuple(row["shape"]), "tags": _assignments(row["tags"])}).values())
            for row in record["parameters"]
        ],
    )
    return f"{summary}\n\nRule: {markdown.escape(rule_text)}\n\nTeams: {teams}\n\n{parameters}"


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _append(path: str, records: list[Description], step: int, is_first: bool) -> None:
    """A resumed run keeps what came before it, and a new one in the same folder replaces everything."""
    files = get_filesystem(path)
    try:
        earlier = [record for record in json.loads(files.cat_file(path)) if record["step"] < step or not is_first]
    except (FileNotFoundError, ValueError):  # a killed run may leave half a file
        earlier = []
    text = json.dumps(earlier + [{"step": step} | record for record in records], indent=1)
    files.makedirs(os.path.dirname(path), exist_ok=True)
    files.pipe_file(path, f"{text}\n".encode())
