"""Keeps each result in a file of its own, so that a run that was stopped goes on where it was."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from benchmarks.quality.task import Options, Outcome, Rows, Task


def rows_of(task: Task, method: str, options: Options, seed: int) -> Rows:
    def run() -> dict[str, Any]:
        result = task.methods[method](options, seed)
        rows = {method: result} if isinstance(result, Outcome) else result
        return {name: asdict(outcome) for name, outcome in rows.items()}

    path = folder_of(task.name, options, task.both_splits) / f"{method}.{seed}.json"
    rows = {name: Outcome(**fields) for name, fields in kept_json(path, run).items()}
    return {name: replace(each, score=each.splits.get(options.split, each.score)) for name, each in rows.items()}


def forget(task: Task, names: Iterable[str], options: Options) -> None:
    """Drops the results of these methods or tunings, and of the methods that need them."""
    dropped = {*names}
    for name in dropped | {method for method, needed in task.needs.items() if needed in dropped}:
        for path in folder_of(task.name, options, task.both_splits).glob(f"{name}.*json"):
            path.unlink()


def folder_of(task: str, options: Options, both_splits: bool) -> Path:
    return options.cache / (("both" if both_splits else options.split) + "-quick" * options.quick) / task


def kept_json(path: Path, make: Callable[[], Any]) -> Any:
    return json.loads(_written(path, lambda draft: draft.write_text(json.dumps(make()))).read_text())


def kept_tensors(options: Options, name: str, make: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.load(_written(options.cache / "data" / f"{name}.pt", lambda draft: torch.save(make(), draft)))


def _written(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes the file unless it is there. A process that wants it meanwhile waits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            write(draft := path.with_suffix(".draft"))
            draft.replace(path)
    return path
