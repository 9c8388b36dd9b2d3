"""Keeps each result in a file of its own, so that a run that was stopped goes on where it was."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.quality.task import Options, Outcome, Rows, Task


def rows_of(task: Task, method: str, options: Options, seed: int, folder: Path | None) -> Rows:
    path = folder and folder / (options.split + "-quick" * options.quick) / task.name / f"{method}.{seed}.json"
    if path and path.is_file():
        return {name: Outcome(**fields) for name, fields in json.loads(path.read_text()).items()}
    result = task.methods[method](options, seed)
    rows = {method: result} if isinstance(result, Outcome) else result
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({name: asdict(outcome) for name, outcome in rows.items()}))
        draft.replace(path)
    return rows
