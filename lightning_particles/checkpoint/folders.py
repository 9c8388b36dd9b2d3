"""Writes a distributed checkpoint: a folder with an ordinary checkpoint file, and the particles in parts beside it.

That file names the subfolder with its parts. It is put in place last and in one step, so a kill at any moment leaves
the earlier checkpoint or the new one.
"""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lightning_particles.checkpoint import files, parts, population
from lightning_particles.population.world import World

ResultT = TypeVar("ResultT")
_PARTS = "parts-"


def check_path(path: Any) -> None:
    if "://" in str(path):
        raise ValueError(
            f"save_distributed_checkpoint=True cannot replace a checkpoint in {str(path)!r} in one step; use a folder "
            "that every rank has mounted, or save_distributed_checkpoint=False."
        )


def write(checkpoint: dict[str, Any], path: Any, world: World) -> None:
    """Each rank's `checkpoint` holds the particles that it is to write. This is collective."""
    check_path(path)
    target = Path(path).expanduser()
    staging = files.partial_path(target)
    name = _on_all_ranks(world, lambda: _prepare(target, staging) if world.rank == 0 else "")[0]
    saved = checkpoint[files.KEY]["population"]
    common, own = population.take_parts(saved, world.rank) if saved else (None, {})

    def write_own() -> list[tuple[str, Any, dict[str, int]]]:
        return [(part, place, parts.write(tree, staging / name / part)) for part, (place, tree) in own.items()]

    def commit() -> None:
        sizes = {file: size for *_, each in written for file, size in each.items()}
        parts.check(staging / name, sizes)
        index = {"folder": name, "places": {part: place for part, place, _ in written}, "sizes": sizes}
        entry = checkpoint[files.KEY] | {"population": common and common | {"parts": index}}
        files.write(checkpoint | {files.KEY: entry}, staging / files.COMMON)
        _put_in_place(staging, target, name)

    try:
        written = [each for of_rank in _on_all_ranks(world, write_own) for each in of_rank]
        _on_all_ranks(world, lambda: commit() if world.rank == 0 else None)
    finally:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _prepare(target: Path, staging: Path) -> str:
    """Return a name for the parts that no earlier checkpoint has used."""
    files.check_replaceable(target)
    files.remove(staging)
    name = _PARTS + uuid.uuid4().hex[:8]
    (staging / name).mkdir(parents=True)
    return name


def _put_in_place(staging: Path, target: Path, name: str) -> None:
    if target.is_symlink() or not files.is_distributed(target):
        files.replace(staging, target)
        return
    (staging / name).rename(target / name)
    (staging / files.COMMON).replace(target / files.COMMON)
    for each in target.glob(f"{_PARTS}*"):
        if each.name != name:
            shutil.rmtree(each)


def _on_all_ranks(world: World, work: Callable[[], ResultT]) -> list[ResultT]:
    """Every rank's result. If one rank fails, as on a full disk, all do."""
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    told = world.gather_objects((result, failure and f"{type(failure).__name__}: {failure}"))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(told):
        if message:
            raise RuntimeError(f"The checkpoint was not saved, because rank {rank} met {message}")
    return [each for each, _ in told]
