import gc
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.support.processes import Python
from tests.support.uncompiled import skip_inductor

os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection visits all that was imported


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Lightning writes into the working directory and the environment."""
    monkeypatch.chdir(tmp_path)
    torch.distributions.Distribution.set_default_validate_args(True)  # the first torch.compile turns them off
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def lines():
    """The lines that the package prints."""

    class Collect(logging.Handler):
        def emit(self, record):
            found.append(record.getMessage())

    found, handler, logger = [], Collect(), logging.getLogger("lightning.pytorch.particles")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield found
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.fixture
def start():
    """Starts Python with some arguments, and ends all that it left running."""
    started = []

    def run(*arguments, **options):
        started.append(Python(*arguments, **options))
        return started[-1]

    yield run
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def without_inductor(monkeypatch):
    skip_inductor(monkeypatch)
