"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 100_000


@contextmanager
def paused_collector() -> Iterator[None]:
    """For a block that makes lasting objects for each particle, all of which the collector would visit many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > _MANY:
                gc.collect(1)  # one visit, where the two young generations would each pay their own
            gc.enable()
