"""The parts of a distributed checkpoint. Each is a folder that one rank wrote, with a particle or with several."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lightning_particles.runtime.trees import put_back, take_out

# Smaller tensors stay in a part's outline, since each that is stored by itself has a header of about this size.
_SMALLEST_BYTES = 1024
_OUTLINE = "outline"


def write(tree: Any, folder: Path) -> dict[str, int]:
    """Return the size of each file, by its path from the folder above."""
    from lightning_particles.runtime import sharded

    outline, tensors = take_out(tree, _SMALLEST_BYTES)
    torch.save(outline, file := io.BytesIO())
    numbered = {str(number): tensor for number, tensor in enumerate(tensors)}
    sharded.save(numbered | {_OUTLINE: torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}, folder)
    return {f"{folder.name}/{each.name}": each.stat().st_size for each in folder.iterdir()}


def read(folder: Path, weights_only: bool) -> Any:
    from lightning_particles.runtime import sharded

    try:
        tensors = sharded.load(folder)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(_unusable(folder, f"missing or damaged ({error})")) from error
    try:
        outline = torch.load(io.BytesIO(tensors[_OUTLINE].numpy().tobytes()), "cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        error.add_note(f"{str(folder)!r} holds objects. If you trust the checkpoint, pass weights_only=False.")
        raise
    return put_back(outline, (tensors[str(number)] for number in range(len(tensors) - 1)))[0]


def check(folder: Path, sizes: Mapping[str, int]) -> None:
    """Every rank looks at all the files, so that all stop with the same error."""
    for name, size in sizes.items():
        if not (path := folder / name).is_file():
            raise ValueError(_unusable(path, "missing"))
        if (found := path.stat().st_size) != size:
            raise ValueError(_unusable(path, f"truncated or damaged: it has {found} bytes in place of {size}"))


class Unread(Mapping[str, Any]):
    """A dict that is read from its part when first used, so that a rank reads only its own particles."""

    def __init__(self, load: Callable[[], dict[str, Any]]) -> None:
        self._load = load

    @cached_property
    def _content(self) -> dict[str, Any]:
        return self._load()

    def __getitem__(self, key: str) -> Any:
        return self._content[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return self._content | other

    def __reduce__(self) -> Any:
        return dict, (self._content,)


def _unusable(path: Path, problem: str) -> str:
    return (
        f"The checkpoint's part {str(path)!r} is {problem}. Every rank must see the whole folder; if this one does, "
        "resume from an earlier checkpoint. load_best needs none of the parts."
    )
