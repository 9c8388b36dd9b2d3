"""Every change that the package makes to another library, and so to the whole process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_particles.runtime.lightning import Trainer

_ABSENT = object()


@contextmanager
def _patched(*patches: tuple[Any, str, Any]) -> Iterator[None]:
    """Set each `(owner, name, value)` for the block. An attribute that the owner only inherited is deleted again."""
    originals = []
    try:
        for owner, name, value in patches:
            original = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            originals.append((owner, name, original))
        yield
    finally:
        for owner, name, original in reversed(originals):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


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


def world_of_one() -> AbstractContextManager[None]:
    """Make `torch.distributed` answer that this is rank 0 of 1."""
    return _patched(
        (torch.distributed, "get_rank", lambda group=None: 0),
        (torch.distributed, "get_world_size", lambda group=None: 1),
    )


@contextmanager
def as_rank_zero(is_rank_zero: bool) -> Iterator[None]:
    """Make `rank_zero_only` functions run in the block, or not."""
    switch: Any = rank_zero_only
    rank, switch.rank = switch.rank, int(not is_rank_zero)
    try:
        yield
    finally:
        switch.rank = rank
