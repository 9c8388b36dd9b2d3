import re
from pathlib import Path

import pytest

from lightning_particles import cli
from tests.cli.helpers import refusal

WRONG = {
    "--model.partcles=3": "'model.partcles' is not a known key; did you mean 'model.particles'?",
    "--model.model.widht=3": "Line has no argument 'widht'; did you mean 'width'?",
    "--model.model.width=a": "Parser key \"width\":\n          Expected a <class 'int'>. Got value: a",
    "--model.particles=2.5": "\"model.particles\":\n    - Expected a <class 'int'>",
    "--model.particles=0": "particles=0 is too few",
    "--model.team_size=2": "team_size=2 does not divide the 3 particles",
    "--model.mode=mni": "\"model.mode\":\n  Expected a typing.Literal['min', 'max']. Got value: mni",
    "--model.rule=PS0": "typing.Literal['auto']\n    - Expected a dot import path string: PS0",
    "--model.rule.inertia=3": "inertia must be between 0 and 1",
    "--model.rule.inertia=abc": "\"inertia\":\n            - Expected a <class 'float'>",
    "--model.rule.inertia={start: 1, end: 0}": "required: steps",
    "--model.model=nowhere.Model": "No module named 'nowhere'",
    "--model.fitness=val_los": "use 'val_loss'",
    "--trainer.max_epochs=x": "\"trainer.max_epochs\":\n    - Expected a <class 'int'>",
    "--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitr: x}}]": "did you mean 'monitor'?",
    "--ckpt_path=missing.ckpt": "'missing.ckpt' is not a file",
    "--config=missing.yaml": "does not exist",
}
WRONG_FILES = {
    b"trainer: {max_epoch: 1}": "did you mean 'trainer.max_epochs'?",
    b"model: {model: {a: {class_path: Classifier, init_args: {widht: 1}}, b: Classifier}}": "did you mean 'width'?",
    b"model: {model: {class_path: Classifier, width: 3}}": "init_args",
    b"model: {model: {clas_path: Classifier}}": "class_path",
    b"model: {particles: 3}": "required: model.model",
    b"trainer: {devices: 1}\nmodel: {}\ntrainer: {max_epochs: 1}": "'trainer' on lines 1 and 3",
    b"model:\n\tparticles: 3": "line 2 is not valid YAML",
    b"# nothing\n": "holds no keys",
    b"model: {}\n# caf\xe9": "wrong.yaml is not UTF-8 text, at position 15",
}


@pytest.mark.parametrize("argument", WRONG)
def test_a_wrong_argument_gets_a_short_message(argument, capsys):
    assert WRONG[argument] in refusal(capsys, "fit", "--config", "line.yaml", argument)


@pytest.mark.parametrize("content", WRONG_FILES)
def test_a_wrong_file_gets_a_short_message(content, capsys):
    Path("wrong.yaml").write_bytes(content)
    assert WRONG_FILES[content] in refusal(capsys, "fit", "--config", "wrong.yaml")


def test_a_flag_of_pso_does_not_replace_a_rule_that_was_named(capsys):
    args = ["fit", "--config=line.yaml", "--model.rule=Halving", "--model.rule.social=0.5"]
    assert re.search(r"Halving':\s+.*social", refusal(capsys, *args))


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="this model is broken"):
        cli.main(["fit", "--config", "line.yaml", "--model.model.trouble=raise"])


@pytest.mark.parametrize(
    ("command", "package", "extra"),
    [("fit", "jsonargparse", "cli"), ("sweep", "optuna", "sweep"), ("demo", "sklearn", "demo")],
)
def test_a_missing_extra_is_named(command, package, extra, capsys, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: None if name == package else True)
    assert f"lightning-particles[{extra}]" in refusal(capsys, command)
