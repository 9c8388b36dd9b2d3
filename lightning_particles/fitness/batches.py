"""The fixed batches on which the fitness is measured."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import CombinedLoader, Trainer, extract_batch_size, sized_len
from lightning_particles.runtime.trees import fresh


@dataclass(frozen=True)
class FitnessBatch:
    """`loader` is None unless there are several validation loaders."""

    data: Any
    index: int = 0
    loader: int | None = None
    size: int = 1


def validation_batches(trainer: Trainer, loaders: Any, count: int | None) -> list[FitnessBatch]:
    """Up to `count` batches of each loader, spread evenly, since validation sets are often sorted by class."""
    flat = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders, "sequential")).flattened
    if isinstance(loaders, CombinedLoader) and len(flat) > 1 and not lightning.is_sequential(loaders):
        return prepared(trainer, (item[0] for item in islice(iter(loaders), count)))
    batches = []
    for position, loader in enumerate(flat):
        if isinstance(loader, Iterator):
            raise TypeError("The validation loader is an iterator, which scoring would use up; pass a DataLoader.")
        length, limit = sized_len(loader), trainer.limit_val_batches
        if isinstance(limit, int):
            length = min(limit, length or limit)
        elif length:
            length = max(1, int(length * limit))
        items: Iterable[Any] = islice(loader, length or count)
        if length and count and length > count:
            chosen = {length * step // count for step in range(count)}
            items = (item for index, item in enumerate(islice(items, max(chosen) + 1)) if index in chosen)
        batches += prepared(trainer, items, position if len(flat) > 1 else None)
    return batches


def prepared(trainer: Trainer, items: Iterable[Any], loader: int | None = None) -> list[FitnessBatch]:
    """Move batches to the device. Transfer hooks see a validating Trainer, so that they do not augment."""
    stage, trainer.validating = trainer.state.stage, True
    try:
        moved = [lightning.transfer_batch(trainer, fresh(item), loader or 0) for item in items]
    finally:
        trainer.state.stage = stage
    return [FitnessBatch(data, index, loader, _size(data)) for index, data in enumerate(moved)]


def digest(batches: list[FitnessBatch]) -> str:
    hasher = hashlib.blake2b(digest_size=16)

    def feed(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense().cpu().reshape(-1).contiguous()
            hasher.update(repr(leaf.shape).encode() + dense.view(torch.uint8).numpy().tobytes())
        else:
            hasher.update(repr(leaf).encode())

    apply_to_collection([batch.data for batch in batches], (Tensor, str, int, float), feed, allow_frozen=True)
    return hasher.hexdigest()


def _size(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:  # a batch without tensors
        return 1
