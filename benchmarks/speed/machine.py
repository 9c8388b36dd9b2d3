"""The hardware and the versions behind a set of figures."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

_PACKAGES = ("lightning-particles", "torch", "lightning", "torchmetrics", "nytorch", "evox")


def describe_machine(device: str) -> str:
    hardware = f"{_processor()}, {os.cpu_count()} cores, {platform.system()}"
    if device == "cuda":
        hardware += f", {torch.cuda.get_device_name()}"
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return f"Hardware: {hardware}; on {device}, with one thread a process.\nVersions: {', '.join(versions)}."


def _processor() -> str:
    with suppress(FileNotFoundError, StopIteration), open("/proc/cpuinfo") as file:
        return next(line.partition(":")[2].strip() for line in file if line.startswith("model name"))
    return platform.processor() or platform.machine()
