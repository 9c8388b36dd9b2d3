"""What fits in memory: the population, and how many of its particles can run at once."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_particles.runtime.pytorch import TorchDispatchMode
from lightning_particles.runtime.trees import tensors_in

# Beyond this, a step's tensors leave the cache and are faulted in anew each time, which is slower than a loop.
_MOST_AT_ONCE_ON_CPU = 24 << 20


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def is_large(module: nn.Module, copies: int = 1) -> bool:
    """Whether that many copies of its weights matter more than the overhead of Python."""
    return copies * sum(each.nbytes for each in module.parameters()) >= 1 << 20


def free_garbage(*dropped: tuple[nn.Module, int]) -> None:
    """After dropping that many old copies of each module, which are in cycles. This may take a tenth of a second."""
    if any(is_large(*each) for each in dropped):
        gc.collect()


def return_free_pages(module: nn.Module) -> None:
    """Copies of a large model that come and go leave holes in glibc's heap, which stay resident until it is told."""
    if sys.platform == "linux" and is_large(module) and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available_bytes(device: torch.device) -> int | None:
    """The memory that this process can still take, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        with suppress(AttributeError):  # not every build of torch has these
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _available_on_host() if device.type == "cpu" else None


def _available_on_host() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[4]  # ullAvailPageFile: the free memory with the page file
    meminfo, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not meminfo.exists():  # macOS compresses and swaps out what other programs hold
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fields = dict(line.split()[:2] for line in meminfo.read_text().splitlines())
    available = 1024 * (int(fields.get("MemAvailable:", fields["MemTotal:"])) + int(fields.get("SwapFree:", 0)))
    limit = container.read_text().strip() if container.exists() else ""
    return min(available, int(limit)) if limit.isdigit() else available


def share_of(device: torch.device, ranks_on_device: int) -> int | None:
    """One rank's share of the available bytes."""
    available = available_bytes(device)
    return None if available is None else available // ranks_on_device


def rows_that_fit(row_bytes: int, device: torch.device, ranks_on_device: int, room: int | None = None) -> int:
    """How many particles may run at once, if each needs that much for the while. `room` allows for state to come."""
    budget = min(each for each in (share_of(device, ranks_on_device), room, 2**62) if each is not None) // 2
    if device.type == "cpu":
        budget = min(budget, _MOST_AT_ONCE_ON_CPU)
    return max(1, budget // max(1, row_bytes))


@cache
def keep_freed_pages() -> None:
    """Spare stacked tensors from going back to the system after each step, to be faulted in again in the next.

    glibc keeps blocks up to the largest size, of at most 32 MB, that it has seen freed. This one is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class PeakMeter(TorchDispatchMode):
    """The most bytes that the tensors made in the block held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[int, tuple[StorageWeakRef, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.overloadpacket.__name__.endswith("_")):
            self._live = {key: each for key, each in self._live.items() if not each[0].expired()}
            for tensor in tensors_in(result):
                if tensor.layout is torch.strided:
                    storage = tensor.untyped_storage()
                    reference = StorageWeakRef(storage)
                    self._live[reference.cdata] = reference, storage.nbytes()
            self.peak = max(self.peak, sum(size for _, size in self._live.values()))
        return result
