"""What `fit` prints and writes, and `refit`."""

import csv
import re
from pathlib import Path

import pytest
import torch
import yaml

from lightning_particles import SwarmModule, load_best
from lightning_particles.cli import main
from tests.cli.helpers import fit, refusal
from tests.support.basics import trainer

pytestmark = pytest.mark.filterwarnings("ignore")
SEARCH = """
model:
  model: texts.Texts
  particles: 4
  rule: null
  search:
    lr: {class_path: LogUniform, init_args: {low: 1e-2, high: 1e-1}}
    weight_decay: [0.001, 0.002]
    trouble: [no, 010, 1:30, "=1+1"]
"""


TEXTS = """
from my_model import Line

class Texts(Line):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * sum(self.hparams.trouble.encode()) / 200
"""


def printed(capsys, label):
    return re.search(rf"^{label}: (\S+)", capsys.readouterr().out, re.M)[1]


def test_the_file_that_is_printed_holds_the_best_that_is_printed(capsys):
    from my_model import Line

    worst = "{class_path: ModelCheckpoint, init_args: {monitor: val_loss, mode: max}}"
    fit(f"--trainer.callbacks=[{worst}]", "--trainer.max_epochs=3")
    out = capsys.readouterr().out
    fitness, path = re.search(r"Best fitness: (\S+)", out)[1], re.search(r"Checkpoint: (\S+)", out)[1]
    (scores,) = trainer().validate(load_best(path, Line), verbose=False)
    assert scores["val_loss"] == pytest.approx(float(fitness), rel=1e-4) and Path(path).name == "best.ckpt"
    fit(folder="usual")
    assert "epoch=1" in printed(capsys, "Checkpoint") and not list(Path("usual").rglob("best.ckpt"))


def test_the_history_and_the_best_config_keep_text_as_text():
    Path("texts.py").write_text(TEXTS)
    from texts import Texts

    Path("search.yaml").write_text(SEARCH)
    swarm = SwarmModule.load_from_checkpoint(fit("--config", "search.yaml"), model=Texts)
    with next(Path("out").rglob("history.csv")).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(int(row["step"]), float(row["score"])) for row in rows] == [(r["step"], r["score"]) for r in swarm.history]
    assert {row["trouble"] for row in rows} == {"no", "010", "1:30", "'=1+1"}
    path, best = next(Path("out").rglob("best.yaml")), swarm.best_hyperparameters
    config = yaml.safe_load(path.read_text())["model"]
    assert config["model"]["init_args"] == {"offset": 0, "width": 4, "lr": best["lr"], "trouble": best["trouble"]}
    assert config["search"] == {"weight_decay": [best["weight_decay"]]}
    assert dict(load_best(fit(config=path, folder="again"), Texts).hparams) == config["model"]["init_args"]


def test_refit_writes_a_checkpoint_of_the_models_own_class(capsys):
    from my_model import Line

    options = [
        "--model.rule=null",
        "--model.init=copy",
        "--model.search={width: [2, 3]}",
        "--trainer.callbacks=SwarmMonitor",
    ]
    path = str(fit(*options))
    capsys.readouterr()
    main(["refit", "--config=line.yaml", *options, "--ckpt_path", path, "--trainer.default_root_dir=again"])
    model, best = (
        Line.load_from_checkpoint(output := printed(capsys, "Checkpoint")).eval(),
        load_best(path, Line).eval(),
    )
    assert model.hparams == best.hparams and torch.load(output)["global_step"] == 4
    scores = [trainer().validate(each, verbose=False)[0]["val_loss"] for each in (model, best)]
    assert scores[0] == pytest.approx(scores[1], rel=0.5) and scores[0] != scores[1]
    assert "needs --ckpt_path" in refusal(capsys, "refit", "--config=line.yaml")
    assert "own checkpoint" in refusal(capsys, "refit", "--config=line.yaml", "--ckpt_path", path, "--output", path)


@pytest.mark.parametrize(
    ("old", "new"),
    [("  particles", "\xa0\xa0particles"), ("  every_n", "\xa0\xa0every_n"), ("devices: 1", "devices:\u20091")],
)
def test_a_character_that_looks_like_a_space_is_named_with_its_line(capsys, old, new):
    text = Path("line.yaml").read_text()
    Path("odd.yaml").write_text(text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1
    assert re.search(rf"line {line} has the character U\+(00A0|2009)", refusal(capsys, "fit", "--config=odd.yaml"))
