"""The checkpoint file: its format, and its safe writing and reading. docs/checkpoints.md lists its keys."""

import os
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from lightning_particles.runtime.lightning import TAKES_WEIGHTS_ONLY, TorchCheckpointIO, load_file

FORMAT = 3
KEY = "swarm"
SUMMARY = "_extra_state"
# The file in a distributed checkpoint that has all but the particles.
COMMON = "common.pt"
# A key of the state dict. `MyModel.load_from_checkpoint` prints it among the keys that it did not expect.
SIGNPOST = "(This is a SwarmModule's checkpoint: use lightning_particles.load_best(path, model), or the export command)"


def check_format(checkpoint: Mapping[str, Any]) -> None:
    if not isinstance(checkpoint, Mapping) or KEY not in checkpoint:
        raise ValueError(
            "The checkpoint was not written by a SwarmModule; load it into the plain model, and wrap that model."
        )
    if checkpoint[KEY]["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {checkpoint[KEY]['format']}, but this version reads formats up to {FORMAT}; "
            "upgrade lightning-particles."
        )


def is_distributed(path: Path) -> bool:
    return (path / COMMON).is_file()


def partial_path(target: Path) -> Path:
    """Where a checkpoint is written, until it is whole."""
    return target.with_name(f".{target.name}.partial")


def check_replaceable(target: Path) -> None:
    if target.is_dir() and not target.is_symlink() and not is_distributed(target) and any(target.iterdir()):
        raise IsADirectoryError(f"{str(target)!r} is a folder with other files; name a checkpoint inside it.")


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # PyTorch goes on writing after a full disk, and reports what that leads to
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())


def replace(new: Path, target: Path) -> None:
    """No system replaces a folder in one step, or a file by a folder. There the old one is first moved aside."""
    aside = target.with_name(f".{target.name}.earlier")
    if os.path.lexists(target) and (new.is_dir() or target.is_dir()):
        remove(aside)
        target.rename(aside)
    new.replace(target)
    remove(aside)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class SafeCheckpointIO(TorchCheckpointIO):
    """Replaces a local file in one step, so that a kill leaves the old one whole, and explains a damaged one."""

    def __init__(self, weights_only: bool | None = None if TAKES_WEIGHTS_ONLY else False) -> None:
        """`weights_only` is for a Trainer that passes none, and follows that of its Lightning."""
        self._weights_only = weights_only

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(path).expanduser()
        check_replaceable(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(partial := partial_path(target))
        try:
            write(checkpoint, partial)
            replace(partial, target)
        finally:
            remove(partial)

    @override
    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        weights_only = self._weights_only if weights_only is None else weights_only
        if "://" in str(path) or not isinstance(path, str | os.PathLike) or not Path(path).expanduser().exists():
            load: Any = super().load_checkpoint if TAKES_WEIGHTS_ONLY else load_file
            return load(path, map_location, weights_only)
        path = Path(path).expanduser()
        if path.is_dir() and not (path := path / COMMON).is_file():
            raise ValueError(f"{str(path.parent)!r} is no distributed checkpoint, or its part {COMMON!r} is missing.")
        try:
            _check_sums(path)
            # Mapped, so that a rank reads only its own particles. Windows could not replace a mapped file.
            checkpoint = torch.load(path, map_location=map_location, weights_only=weights_only, mmap=os.name != "nt")
        except PermissionError:
            raise
        except (RuntimeError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"The checkpoint {str(path)!r} is truncated or damaged; use an earlier one.") from error
        except pickle.UnpicklingError as error:
            error.add_note(
                f"{str(path)!r} holds objects that a model, data module or callback put there. If you trust the file, "
                "pass weights_only=False."
            )
            raise
        saved = checkpoint.get(KEY, {}).get("population") if isinstance(checkpoint, Mapping) else None
        if saved and "parts" in saved:
            saved["parts"] |= {"root": str(path.parent.resolve()), "weights_only": weights_only is not False}
        return checkpoint


def _check_sums(path: Path) -> None:
    """PyTorch writes checksums and never reads them, so a damaged block would load as other weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(each.CRC for each in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"The checksum of {name} is wrong.")


def best_fitness_in(path: str) -> float | None:
    """None for a file that holds the user's objects, or cannot be read for another reason."""
    with suppress(Exception):
        file = Path(path, COMMON) if os.path.isdir(path) else Path(path)
        return torch.load(file, "cpu", weights_only=True, mmap=os.name != "nt")["state_dict"][SUMMARY]["best_fitness"]
    return None


def read(path: str | os.PathLike[str], weights_only: bool | None = True) -> dict[str, Any]:
    checkpoint = SafeCheckpointIO().load_checkpoint(path, weights_only=weights_only is not False)
    check_format(checkpoint)
    return checkpoint


def islands(summary: Mapping[str, Any], particles: Mapping[str, int]) -> list[dict[str, Any]]:
    """The islands' results. A file that lists none has one island for each species."""
    return summary.get("islands") or [
        {"name": name, "species": name, "number": 0, "face": name, "count": particles.get(name, 1), "champion": each}
        for name, each in summary["species"].items()
    ]
