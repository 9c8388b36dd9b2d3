"""The peak memory, the CPU time and the traffic of stretches of a fit. Linux only."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import lightning as L
import torch.distributed as dist
from torch import Tensor

from lightning_particles.population import memory

_MMAP_THRESHOLD = -3  # its number in glibc's malloc.h


@dataclass(frozen=True)
class Stretch:
    """`peak` is in bytes above the process as it was when the meter was made. `sent` has the collectives' bytes."""

    peak: int
    seconds: float
    sent: int


def count_only_live_tensors() -> None:
    """Turn the collector off, and make glibc return each large block at once, so that the heap hides nothing."""
    gc.disable()
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 14)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Meter(L.Callback):
    """It patches the process group, so keep it to a process of its own.

    Attributes:
        stretches: `("step", n)` is the n-th gradient step. `("after", n)` lasts until the next, and so has the
            averages, swarm steps and checkpoints. `("after", 0)` is the start.
    """

    def __init__(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        self.stretches: dict[tuple[str, int], Stretch] = {}
        self._idle, self._sent = _status("VmRSS"), 0
        for name in ("allreduce", "allgather", "broadcast", "send", "recv"):
            setattr(dist.ProcessGroup, name, self._counted(getattr(dist.ProcessGroup, name)))
        self._restart()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.end("after", trainer.global_step)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.end("step", trainer.global_step)

    def end(self, kind: str, step: int) -> None:
        self.stretches[kind, step] = Stretch(
            _status("VmHWM") - self._idle, time.process_time() - self._began, self._sent
        )
        self._restart()

    def _restart(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._began, self._sent = time.process_time(), 0

    def _counted(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._sent += max(map(_bytes_in, args))
            return collective(*args, **kwargs)

        return call


def _bytes_in(value: Any) -> int:
    return sum(map(_bytes_in, value)) if isinstance(value, list) else value.nbytes if isinstance(value, Tensor) else 0


@contextmanager
def announced() -> Iterator[list[float]]:
    """The sizes that the block's fits put into words. On rank 0, the first is that of the line at the start."""
    sizes: list[float] = []
    with mock.patch.object(memory, "format_bytes", lambda size: str(sizes.append(size))):
        yield sizes
