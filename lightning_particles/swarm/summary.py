"""What a fit found, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_particles.checkpoint import files
from lightning_particles.fit.state import SwarmState
from lightning_particles.fit.table import Row, ranked
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.search import distributions, labels


def about_the_best(state: SwarmState, note: str = "") -> list[str]:
    main, best = state.best()
    species = f", of the species {state.species_of(main.name)!r}" if len(state.sources) > 1 else ""
    lines = [f"Best fitness: {state.settings.sign * best.cost:.6g}{species}{note}"]
    if best.hyperparameters:
        lines.append(f"Best hyperparameters: {as_text(best.hyperparameters)}")
    if best.step is not None:
        lines.append(f"Best step: {best.step}")
    return lines


def top_of_the_results(state: SwarmState, count: int) -> str:
    """Without the columns that say nothing."""
    rows = one_for_each_team(ranked(state.results, state.settings.sign))
    usual = {"species": rows[0]["species"], "island": 0}
    columns = [
        name
        for name in rows[0]
        if name == "fitness" or any(row[name] != usual.get(name, row["fitness"]) for row in rows)
    ]
    return aligned([columns, *([row[name] for name in columns] for row in rows[:count])])


def one_for_each_team(rows: Sequence[Row]) -> list[Row]:
    teams: dict[str, Row] = {}
    for row in rows:
        teams.setdefault(repr(row | {"particle": None}), row)
    return list(teams.values())


def file_with_the_best(state: SwarmState, trainer: Trainer, others: Sequence[str] = ()) -> str | None:
    """One that is kept for a score holds the model with that score, which may be another."""
    names, fitness = ("best_model_path", "last_model_path"), state.settings.sign * state.best()[1].cost
    kept = [getattr(each, name, "") for each in trainer.checkpoint_callbacks for name in names]
    return next((str(path) for path in (*kept, *others) if path and files.best_fitness_in(path) == fitness), None)


def as_text(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={each:.3g}" if type(each) is float else distributions.shown({name: each})
        for name, each in values.items()
    )


def shown(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.5g}" if isinstance(value, float) else str(labels.short(value))
    return text if text.isprintable() else repr(text)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[shown(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
