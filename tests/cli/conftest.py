import shutil
import sys
from pathlib import Path

import pytest

CONFIG = """\
seed_everything: 3
model:
  model:
    class_path: my_model.Line
    init_args:
      lr: 0.05
  particles: 3
  every_n_steps: 2
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 2
  log_every_n_steps: 1
  enable_progress_bar: false
  enable_model_summary: false
"""


@pytest.fixture(autouse=True)
def _project(_isolated, tmp_path, monkeypatch):
    """The working directory is a user's folder, with a model and its config."""
    shutil.copy(Path(__file__).with_name("my_model.py"), tmp_path)
    (tmp_path / "line.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # as `main` does, which some tests skip
