"""What the package does to the process: its printed lines, and hiding the other ranks from user code."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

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
