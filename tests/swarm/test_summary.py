"""What a fit shows in the terminal."""

import logging
import re
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, TQDMProgressBar

from lightning_particles import Halving, LogUniform, load_best
from tests.checkpoint.test_best import TwoScores
from tests.fit.test_history import RATE, Ramp, fitted
from tests.support.basics import built, trainer
from tests.support.tunable import Usual

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_fit_ends_with_what_won_and_the_file_that_holds_it(lines):
    swarm = fitted(Ramp(), 8, fit=trainer(enable_checkpointing=True, enable_progress_bar=True), search=RATE, rule=None)
    first, values, step, header, *rows, file = lines[-1].splitlines()
    assert first == f"Best fitness: {swarm.best_fitness:.6g}" and step == "Best step: 10"
    assert values == f"Best hyperparameters: lr={swarm.best_hyperparameters['lr']:.3g}"
    assert header.split() == ["particle", "fitness", "lr", "step", "kind", "double"]
    assert [int(row.split()[0]) for row in rows] == [row["particle"] for row in swarm.results[:5]]
    assert -load_best(file.removeprefix("Checkpoint: "), Ramp()).w.item() == pytest.approx(swarm.best_fitness)


def test_a_file_that_holds_another_model_is_not_named(lines):
    saver = ModelCheckpoint(".", monitor="val_reach", mode="max")
    fit = trainer(callbacks=[saver], enable_checkpointing=True, enable_progress_bar=True)
    fitted(TwoScores(), 2, fit=fit, rule=None)
    assert "Checkpoint:" not in lines[-1] and "trainer.save_checkpoint" in lines[-1]


def test_it_is_silenced_with_lightnings_lines(lines):
    logging.getLogger("lightning.pytorch.particles").setLevel(logging.WARNING)
    fitted(Ramp(), 2, fit=trainer(max_steps=2, enable_progress_bar=True))
    assert lines == []


def test_it_is_left_out_with_the_progress_bar(lines):
    fitted(Ramp(), 2, fit=trainer(max_steps=2, enable_progress_bar=False))
    assert lines and not any("Best fitness" in line for line in lines)


def test_a_search_that_could_not_choose_says_so():
    with pytest.warns(UserWarning, match="before its first swarm step.*every_n_steps below 50"):
        fitted(Ramp(), 4, 3, search=RATE, rule=Halving(), every_n_steps=50)


@pytest.mark.parametrize(("steps", "count"), [(3, 1), (4, 0)])
def test_a_search_that_ends_half_way_says_so(steps, count, lines):
    fitted(Ramp(), 4, steps, search=RATE, rule=Halving(), every_n_steps=2)
    assert sum("2 teams still being halved" in line for line in lines) == count


def test_the_bar_shows_the_teams_and_the_leader_and_no_line_runs_into_it(capsys):
    class Speaks(TQDMProgressBar):
        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            logging.getLogger("lightning.pytorch.particles").warning("A line")

    logger = logging.getLogger("lightning.pytorch.particles")
    logger.addHandler(handler := logging.StreamHandler(sys.stdout))
    try:
        swarm = fitted(
            Ramp(), 4, fit=trainer(callbacks=[Speaks()], enable_progress_bar=True), search=RATE, rule=Halving()
        )
    finally:
        logger.removeHandler(handler)
    out = capsys.readouterr().out
    assert list(dict.fromkeys(re.findall(r"teams=(\d)", out))) == ["4", "2", "1"]
    assert f"leader=(lr={swarm.best_hyperparameters['lr']:.3g})" in out
    assert set(re.findall(r"(.)A line", out, re.S)) == {"\r"}


def test_the_model_summary_is_of_one_model(lines, capsys, caplog):
    search = {"hidden": [2, 4], "learning_rate": LogUniform(0.01, 0.1)}
    model = built(Usual)
    model.example_input_array = torch.zeros(2, 6)
    with caplog.at_level(logging.INFO):
        fitted(model, 4, fit=trainer(max_steps=1, callbacks=[ModelSummary()]), search=search, rule=None)
    assert re.search(r"\n23 +Total params", caplog.text)
    assert "One model has 23 to 43 trainable parameters, and the 4 teams have 132 together." in lines


def test_the_size_of_the_population_counts_the_teams_that_the_rule_starts_with(lines):
    fitted(built(Usual, hidden=2), 8, fit=trainer(max_steps=1, callbacks=[ModelSummary()]))
    assert "One model has 23 trainable parameters, and the 2 teams have 46 together." in lines
