"""Count the kernels that code runs."""

from collections import Counter

from lightning_particles.runtime.pytorch import TorchDispatchMode

_WAITS = {"_local_scalar_dense", "equal", "nonzero", "bincount", "is_nonzero"}


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def kernels_of(function):
    """By name. None of them may be one for which the host would wait."""
    with _Counting() as counting:
        function()
    assert not _WAITS & counting.counts.keys()
    return counting.counts
