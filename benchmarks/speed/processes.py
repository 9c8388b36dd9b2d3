"""Real ranks on the loopback interface."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from benchmarks.speed.timing import prepare_process
from lightning_particles import ParticleDDPStrategy

TIMEOUT = timedelta(seconds=180)
T = TypeVar("T")


def on_ranks(size: int, job: Callable[[], T]) -> list[T]:
    """Run the job in that many new one-thread processes, as torchrun would, and return each rank's result."""
    context = multiprocessing.get_context("forkserver")
    # The server pays for the imports once, and never starts a thread pool that a fork would break.
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with context.Pool(size) as pool:
        # A rank blocks until the others join it, so each process takes exactly one.
        results = [pool.apply_async(_as_rank, (rank, size, port, job)) for rank in range(size)]
        return [result.get(TIMEOUT.total_seconds()) for result in results]


def sharded(size: int) -> dict[str, Any]:
    """The Trainer's options inside `on_ranks`."""
    return {"devices": size, "strategy": ParticleDDPStrategy(timeout=TIMEOUT)}


def _as_rank(rank: int, size: int, port: int, job: Callable[[], T]) -> T:
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        LOCAL_RANK=str(rank),
        NODE_RANK="0",
        WORLD_SIZE=str(size),
    )
    prepare_process()
    return job()
