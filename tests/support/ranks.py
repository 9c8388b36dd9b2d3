"""Run a function in real processes that form a gloo group on loopback."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch

from lightning_particles import ParticleDDPStrategy
from tests.support import basics
from tests.support.processes import CONTEXT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def trainer(**options):
    """particle_ddp inside `on_ranks`, and one device outside it."""
    if "TEST_RANKS" in os.environ:
        options |= {
            "strategy": ParticleDDPStrategy(timeout=timedelta(seconds=60)),
            "devices": int(os.environ["TEST_RANKS"]),
        }
    return basics.trainer(**options)


def on_ranks(size, function, *args):
    """Each rank's result. One that raised gives its exception."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, free_port(), os.getcwd(), folder, function, args)
        processes = [CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        deadline = time.monotonic() + 120
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0.0, deadline - time.monotonic()))
            assert not any(process.is_alive() for process in processes), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(size)]


def succeeding(size, function, *args):
    results = on_ranks(size, function, *args)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def _rank(rank, size, port, directory, folder, function, args):
    os.environ.pop("PL_GLOBAL_SEED", None)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port), TEST_RANKS=str(size))
    os.chdir(directory)
    multiprocessing.set_start_method(None, force=True)  # or a loader's workers would start a server of their own
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        result = function(*args)
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    torch.save(result, Path(folder, str(rank)))
