"""The files through which a trial and its worker talk. Unlike a pipe, they reach rank 0 under every launcher."""

import json
import shutil
from pathlib import Path
from typing import Any

BEST_FITNESS = "swarm/best_fitness"
CONFIG, CHECKPOINT, LOG = "config.yaml", "best.ckpt", "output.log"
POLL_SECONDS = 0.02


class Channel:
    """The worker sends `task` and `stop-N`; the trial sends `report-N`, `end` and `result`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / ".channel"

    def send(self, name: str, message: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f"{name}.partial"
        partial.write_text(json.dumps(message))
        partial.replace(self._folder / name)

    def read(self, name: str) -> Any:
        """The message, or None if it has not been sent."""
        path = self._folder / name
        return json.loads(path.read_text()) if path.exists() else None

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
