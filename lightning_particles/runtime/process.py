"""What the package does to the process: its printed lines, and what user code finds of the other ranks."""

import builtins
import io
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_particles.runtime.lightning import Trainer

# A child of Lightning's logger, so that it is shown and silenced with Lightning's own lines.
console = logging.getLogger("lightning.pytorch.particles")


def never_distributed() -> bool:
    return False


@contextmanager
def _hidden_process_group() -> Iterator[None]:
    real, torch.distributed.is_initialized = torch.distributed.is_initialized, never_distributed
    try:
        yield
    finally:
        torch.distributed.is_initialized = real


def alone(trainer: Trainer) -> AbstractContextManager[None]:
    """Hide the process group from user code. A metric that synced would mix particles, and hang on uneven shards."""
    return _hidden_process_group() if trainer.world_size > 1 else nullcontext()


@contextmanager
def as_rank_zero(is_rank_zero: bool) -> Iterator[None]:
    """Make `rank_zero_only` functions run in the block, or not."""
    switch: Any = rank_zero_only
    rank, switch.rank = switch.rank, int(not is_rank_zero)
    try:
        yield
    finally:
        switch.rank = rank


@contextmanager
def written_files(watch: bool) -> Iterator[list[str]]:
    """Collects the files that the block opens for writing, except temporary ones and PyTorch's caches."""

    def watched(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax") and not isinstance(file, int) and not os.fsdecode(file).startswith(_caches()):
            names.extend(() if "opener" in kwargs else [os.fsdecode(file)])
        return real(file, mode, *args, **kwargs)

    names: list[str] = []
    real, builtin = io.open, builtins.open
    if watch:
        io.open = builtins.open = watched
    try:
        yield names
    finally:
        io.open, builtins.open = real, builtin


def _caches() -> tuple[str, ...]:
    own = os.environ.get("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), "torchinductor"))
    return own, os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton"), os.devnull


def ranks_on_device(trainer: Trainer) -> int:
    """How many ranks share this one's memory."""
    return trainer.num_devices if trainer.strategy.root_device.type == "cpu" else 1
