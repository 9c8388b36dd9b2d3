"""Each trial has a process of its own, so that a crash, a leak or a process group cannot reach the next one."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_particles.cli.errors import PROGRAM
from lightning_particles.cli.sweep.channel import LOG


@contextmanager
def trial_process(folder: Path) -> Iterator[Callable[[], int | None]]:
    """Start the trial in `folder`. What is yielded gives its exit code, or None while it runs."""
    command = [sys.executable, "-m", "lightning_particles.cli.sweep.trial", str(folder)]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    environment.pop("SLURM_NTASKS", None)  # or Lightning would leave it to SLURM to start the trial's ranks
    with (
        (folder / LOG).open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            yield process.poll
        finally:
            with suppress(ProcessLookupError, PermissionError):
                if os.name == "posix":
                    os.killpg(process.pid, signal.SIGKILL)  # with any rank that outlived rank 0
                else:
                    process.kill()


def failure(folder: Path, code: int) -> str:
    """The first error in the trial's output; later ones are usually other ranks losing their connection."""
    log = folder / LOG
    text = log.read_text("utf-8", errors="replace") if log.exists() else ""
    pattern = rf"^(?:\[rank\d+\]: )?(?:{PROGRAM}: error: (.+)|([\w.]*(?:Error|Exception)(?:: .*)?))$"
    if match := re.search(pattern, text, re.MULTILINE):
        return match[1] or match[2]
    return f"it was ended by signal {-code}" if code < 0 else f"it exited with code {code}, and gave no result"
