"""`folds` in a config."""

import pytest
import yaml
from sklearn.model_selection import TimeSeriesSplit

from lightning_particles import SwarmModule
from lightning_particles.cli import main
from lightning_particles.demos import Classifier, DigitsDataModule
from tests.cli.helpers import fit

SPLITTER = {"class_path": "sklearn.model_selection.TimeSeriesSplit", "init_args": {"n_splits": 2}}
LISTED = [[train.tolist(), held_out.tolist()] for train, held_out in TimeSeriesSplit(2).split(range(1077))]


@pytest.mark.parametrize(
    ("folds", "never_held_out"),
    [(SPLITTER, 359), pytest.param(LISTED, 359, marks=pytest.mark.long)],
    ids=["class", "list"],
)
def test_a_config_takes_every_kind_of_folds(folds, never_held_out, tmp_path):
    model = {"model": "lightning_particles.demos.Classifier", "particles": 1, "folds": folds, "execution": "loop"}
    trainer = {"max_steps": 2, "devices": 1, "accelerator": "cpu"}
    config = {"model": model, "data": {"class_path": "lightning_particles.demos.DigitsDataModule"}, "trainer": trainer}
    (tmp_path / "folds.yaml").write_text(yaml.safe_dump(config))
    path = fit(config=tmp_path / "folds.yaml")
    swarm = SwarmModule.load_from_checkpoint(path, model=Classifier)
    assert len(swarm.ensemble().members) == 2
    assert swarm.out_of_fold(DigitsDataModule()).isnan().sum() == never_held_out
    if folds is SPLITTER:  # the config that the run saved serves to go on
        saved = path.parents[1] / "config.yaml"
        main(["fit", f"--config={saved}", f"--ckpt_path={path}", "--trainer.max_steps=3"])
        assert list(tmp_path.rglob("*step=3.ckpt"))
