"""The examples run, and learn what they claim to."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from lightning_particles import PSO

ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example briefly, and gives what it printed."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name, "--quick"])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)  # an example must not silence later tests
    return run


def figures(label, text):
    return [float(each) for each in re.findall(rf"{label} (-?\d+(?:\.\d+)?(?:e-\d+)?)", text)]


def test_every_example_has_a_test():
    for path in ROOT.glob("examples/*.py"):
        libraries = (ROOT / "tests/libraries/test_libraries.py").read_text()
        assert f'example("{path.stem}")' in Path(__file__).read_text() or path.name in libraries


def test_gradients_and_pso_together_fit_the_curve_better_than_either(example):
    gradients, swarm, both = figures("mean squared error", example("curve_fit"))
    # Predicting zero costs half the sum of the squared amplitudes, which is 2.1.
    assert both < min(gradients, swarm) and max(gradients, swarm) < 1.5


def test_the_custom_rule_beats_independent_particles(example):
    printed = example("custom_rule")
    independent, ruled = figures("test loss", printed)
    assert ruled < independent and min(figures("accuracy", printed)) > 85


def test_the_swarm_finds_a_threshold_that_raises_f1(example, monkeypatch):
    class Still(PSO):
        def move(self, swarm):
            pass

    printed = example("metric_without_gradient")
    (fixed, moved), thresholds = figures("test F1", printed), figures("threshold", printed)
    # Always saying yes scores 0.1.
    assert moved > max(fixed, 0.1) + 0.05 and thresholds[0] == 0 > thresholds[1]

    # The thresholds start spread out, so the best of them would pass the above without any move.
    monkeypatch.setattr("lightning_particles.PSO", Still)
    assert figures("threshold", example("metric_without_gradient"))[1] != thresholds[1]


def test_tuning_in_one_fit_learns_and_leaves_the_values_that_were_drawn(example):
    printed = example("tune_in_one_fit")
    drawn, tuned = figures("test accuracy", printed)
    assert min(drawn, tuned) > 40, "guessing gives 12.5%"
    assert len(set(figures("weight_decay", printed))) == 2


def test_the_optuna_objective_learns(example):
    (loss,) = figures("Best validation loss", example("optuna_objective"))
    assert loss < 0.6, "guessing costs 2.3"


@pytest.mark.long
def test_a_table_becomes_a_calibrated_onnx_file(example):
    printed = example("table_to_onnx")
    assert sum(figures("importance", printed)) == pytest.approx(1, abs=0.02) and Path("model.onnx").is_file()
    assert figures("test loss", printed)[0] < 0.3 and figures("AUROC", printed)[0] > 0.95, "guessing costs 0.66"
