import pickle
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from lightning_particles.cli import main
from lightning_particles.cli.sweep.trial import run_trial

ROOT = Path(__file__).parents[2]


def fit(*args, config="line.yaml", folder="out"):
    """Run `fit`, and return its checkpoint's path."""
    main(["fit", "--config", str(config), f"--trainer.default_root_dir={folder}", *args])
    return max(Path(folder).rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)


def weights(path):
    state = torch.load(path, weights_only=True)["state_dict"]
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


def arguments():
    """What each `Labelled` so far was built with."""
    found = []
    with Path("arguments").open("rb") as file:
        while file.peek():
            found.append(pickle.load(file))
    assert b"lightning_particles" not in Path("arguments").read_bytes()
    return found


@contextmanager
def trial_thread(folder):
    def target():
        try:
            run_trial(folder)
        except Exception:
            (folder / "output.log").write_text(traceback.format_exc())

    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    yield lambda: None if thread.is_alive() else 0


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def refusal(capsys, *args):
    """The message of a command that must fail: short, and no traceback."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 2
    message = capsys.readouterr().err.partition("lightning-particles: error: ")[2]
    assert len(message) < 700 and "Traceback" not in message, message
    return message
