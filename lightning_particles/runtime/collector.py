"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 100_000


@contextmanager
def collected() -> Iterator[None]:
    """Decorates a function that makes throw-away copies of a model, and frees them when it returns.

    A copy and its Trainer proxy refer to each other, and the user's module may have cycles of its own. With the
    collector paused they all stay in the youngest generation, which takes little time to collect. What is alive when
    such a function returns grows older, so one that holds a copy must not call another.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if enabled:
            gc.enable()


@contextmanager
def paused_collector() -> Iterator[None]:
    """For a block that makes lasting objects for each particle, all of which the collector would visit many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            # Freezing and unfreezing moves all objects to the oldest generation without visiting them.
            if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
