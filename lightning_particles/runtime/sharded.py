"""Tensors in a folder, through `torch.distributed.checkpoint`. That takes a while to import, so import this late."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

# What the metadata is made of, beside dtypes and the classes of its own module.
_IN_METADATA = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # the folder's name when it was written, perhaps on another system
            return lambda *parts: None
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        own = vars(dcp.metadata).get(name) if module == dcp.metadata.__name__ else None
        if (module, name) in _IN_METADATA or (isinstance(own, type) and own.__module__ == module):
            return super().find_class(module, name)
        raise ValueError(f"its metadata names {module}.{name}")


class _Reader(dcp.FileSystemReader):
    """PyTorch's reader unpickles the metadata without limits, which could run any code."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self.metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.metadata


def save(tensors: dict[str, Tensor], folder: Path) -> None:
    """This process writes alone."""
    with _in_one_process():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), no_dist=True)


def load(folder: Path) -> dict[str, Tensor]:
    reader = _Reader(folder)
    described = reader.metadata.state_dict_metadata.items()
    tensors = {name: torch.empty(each.size, dtype=each.properties.dtype, device="cpu") for name, each in described}
    with _in_one_process():
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


@contextmanager
def _in_one_process() -> Iterator[None]:
    """Raise the error itself. PyTorch's wrapper around those of all ranks is no `Exception`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as wrapper:
            raise next(iter(wrapper.failures.values()))[0] from None
