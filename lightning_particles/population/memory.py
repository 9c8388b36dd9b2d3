"""Refuse a population that cannot fit, before any of it is allocated."""

from pathlib import Path

import torch


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def available_bytes(device: torch.device) -> int | None:
    """The memory that this process can still take, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    meminfo, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if device.type != "cpu" or not meminfo.exists():
        return None
    fields = dict(line.split()[:2] for line in meminfo.read_text().splitlines())
    available = 1024 * (int(fields.get("MemAvailable:", fields["MemTotal:"])) + int(fields.get("SwapFree:", 0)))
    limit = container.read_text().strip() if container.exists() else ""
    return min(available, int(limit)) if limit.isdigit() else available


def shortage(needed: int, particles: int, device: torch.device, ranks_on_device: int) -> str | None:
    """Say why this rank's shard does not fit, or return None."""
    available = available_bytes(device)
    if available is None or needed * ranks_on_device <= available:
        return None
    share = available // ranks_on_device
    return (
        f"particles={particles} needs {format_bytes(needed)} on each rank for weights, gradients, optimizer and rule "
        f"state, but {format_bytes(share)} is free on {device}; use at most about {particles * share // needed} "
        "particles, more devices, or freeze part of the model."
    )
