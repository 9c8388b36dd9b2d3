"""The particles' batches as one."""

from typing import Any

from lightning_particles.data.batches import Batches, Unstackable, stack_batches
from lightning_particles.runtime.trees import fresh
from lightning_particles.vmap.reasons import NotVectorizable


def stacked(batches: Batches) -> Any:
    """A new batch with a particle axis, or None if the batch is shared."""
    if batches.separate is None:
        return None if batches.stacked is None else fresh(batches.stacked)
    try:
        return stack_batches(batches.separate)
    except Unstackable as error:
        raise NotVectorizable(f"the particles' batches {error}; batches='shared' avoids that") from None
