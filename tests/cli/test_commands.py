import pickle
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch

from lightning_particles import PBT, PSO, Halving, LogUniform, Schedule, SwarmModule, load_best
from lightning_particles.cli import main
from lightning_particles.cli.training import SwarmCLI
from tests.cli.helpers import assert_same_weights, fit, refusal, weights
from tests.cli.my_model import Line, X, largest_error


def python_fit(swarm):
    L.Trainer(accelerator="cpu", devices=1, max_epochs=2, logger=False, enable_checkpointing=False).fit(swarm)
    return swarm


def test_a_config_gives_the_fit_that_python_gives():
    path = fit(
        "--model.rule={class_path: PSO, init_args: {inertia: {start: 0.9, end: 0.1, steps: 2}}}",
        "--model.search={lr: {class_path: LogUniform, init_args: {low: 1e-2, high: 1e-1}}}",
        "--model.param_config={net.2.*: {operational: false}}",
        "--model.fitness=my_model.largest_error",
    )
    L.seed_everything(3)
    swarm = SwarmModule(
        Line(lr=0.05),
        3,
        every_n_steps=2,
        rule=PSO(inertia=Schedule(0.9, 0.1, 2)),
        search={"lr": LogUniform(1e-2, 1e-1)},
        param_config={"net.2.*": {"operational": False}},
        fitness=largest_error,
    )
    expected = python_fit(swarm).best_module().state_dict()
    torch.testing.assert_close(load_best(path, Line()).state_dict(), expected, rtol=0, atol=0)
    assert_same_weights(path, fit(config=path.parents[1] / "config.yaml", folder="again"))


def test_species_take_their_own_sizes_and_rules():
    args = ["--model.model={a: my_model.Line, b: Rastrigin}", "--model.particles={a: 2, b: 5}"]
    settings = SwarmCLI("fit", [*args, "--model.rule={a: PBT, b: null}"]).model._settings
    assert (settings.particles, settings.rule) == ({"a": 2, "b": 5}, {"a": PBT(), "b": None})
    settings = SwarmCLI("fit", [*args, "--model.rule={a: auto, b: Halving}"]).model._settings
    assert settings.rule == {"a": "auto", "b": Halving()}


RULES = [
    ([], "auto"),
    (["--model.rule=PBT", "--model.rule=auto"], "auto"),
    (["--model.rule=Halving"], Halving()),
    (["--model.rule=Halving", "--model.rule.teams=2"], Halving(teams=2)),
    (["--model.rule.social=0.5"], PSO(social=0.5)),
    (["--model.rule.init_args.social=0.5", "--model.rule.inertia=0.1"], PSO(0.1, social=0.5)),
    (["--model.rule=auto", "--model.rule.social=0.3"], PSO()),
    (["--config={model: {rule: {init_args: {social: 0.5}}}}"], PSO(social=0.5)),
    (["--config={model: {rule: {social: 0.5}}}"], PSO(social=0.5)),
    (["--config={model.rule.social: 0.5}"], PSO(social=0.5)),
    (["--model.rule={model: auto}"], "auto"),
]


@pytest.mark.parametrize(("args", "rule"), RULES)
def test_the_rule_and_the_team_size_are_read_and_saved(args, rule):
    cli = SwarmCLI("fit", ["--config=line.yaml", "--model.team_size=3", *args])
    Path("saved.yaml").write_text(cli.parser.dump(cli.config, skip_unset=False))
    for each in (cli, SwarmCLI("fit", ["--config=saved.yaml"])):
        assert (each.model._settings.rule, each.model._settings.team_size) == ({"model": rule}, 3)


def test_a_logged_name_with_dots_is_no_function():
    assert SwarmCLI("fit", ["--config", "line.yaml", "--model.fitness=val.loss"]).model._settings.fitness == "val.loss"


def test_a_resumed_fit_equals_an_unbroken_one():
    same_folder = "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: out, version: 0}}"
    half = fit("--trainer.max_epochs=1", same_folder)
    assert_same_weights(fit(f"--ckpt_path={half}", same_folder), fit(folder="whole"))
    assert len(list(Path("out").rglob("config*.yaml"))) == 2


def test_validate_test_and_predict_use_the_best_of_the_checkpoint(capsys, monkeypatch):
    path = fit()
    best = load_best(path, Line()).eval()
    loss = (best(X) - 2 * X).square().mean().item()
    args = ["--config", str(path.parents[1] / "config.yaml"), "--ckpt_path", str(path)]
    for command, name in (("validate", "val_loss"), ("test", "test_loss")):
        capsys.readouterr()
        main([command, *args])
        assert float(re.search(rf"{name}\D+([\d.e-]+)", capsys.readouterr().out)[1]) == pytest.approx(loss)
    seen = []
    monkeypatch.setattr(L.Callback, "on_predict_batch_end", lambda self, trainer, swarm, out, *_: seen.append(out))
    main(["predict", *args])
    torch.testing.assert_close(seen[0], best(X))


def test_objects_in_a_checkpoint_are_read_only_on_request():
    checkpoint = torch.load(fit()) | {"share": Fraction(1, 3)}
    for path in ("objects.ckpt", "memory://objects.ckpt"):
        with fsspec.open(path, "wb") as file:
            torch.save(checkpoint, file)
        args = ["test", "--config", "line.yaml", "--ckpt_path", path]
        for read, arguments in ((main, [args]), (load_best, [path, Line()])):
            with pytest.raises(pickle.UnpicklingError):
                read(*arguments)
        main([*args, "--weights_only=false"])


def test_evaluation_without_a_checkpoint_warns():
    with pytest.warns(UserWarning, match="untrained"):
        main(["test", "--config", "line.yaml"])


def test_an_export_loads_without_this_package(capsys):
    path = fit(
        "--model.model.width=7", "--model.search={lr: {class_path: Uniform, init_args: {low: 0.01, high: 0.02}}}"
    )
    main(["export", str(path), "new folder/plain.ckpt"])
    script = """
import sys
sys.modules["lightning_particles"] = None
import torch
from my_model import Line, X
model = Line.load_from_checkpoint("new folder/plain.ckpt", weights_only=True).eval()
print(model.hparams.lr, (model(X) - 2 * X).square().mean().item())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200, check=True)
    rate, loss = map(float, output.stdout.split())
    swarm = SwarmModule.load_from_checkpoint(path, model=Line(width=7))
    assert rate == swarm.best_hyperparameters["lr"]
    assert loss == pytest.approx(swarm.best_fitness, rel=1e-4)
    assert "attributes" not in capsys.readouterr().err


def test_export_picks_a_species_and_refuses_what_it_cannot_read(capsys):
    Path("two.yaml").write_text(
        "model: {particles: 2, model: {a: my_model.Line, b: {class_path: my_model.Line, init_args: {offset: 50}}}}\n"
        "trainer: {accelerator: cpu, devices: 1, max_epochs: 1}"
    )
    path = str(fit(config="two.yaml"))
    for options, name, offset in (([], "a", 0), (["--species=b"], "b", 50)):
        main(["export", path, "plain.ckpt", *options])
        model = Line.load_from_checkpoint("plain.ckpt")
        assert model.hparams.offset == offset
        assert torch.equal(model.net[0].weight, weights(path)[f"{name}.net.0.weight"])
    assert "['a', 'b']" in refusal(capsys, "export", path, "x.ckpt", "--species=c")
    assert "own checkpoint" in refusal(capsys, "export", path, path)
    assert "not written by a SwarmModule" in refusal(capsys, "export", "plain.ckpt", "x.ckpt")
    assert "is not a file" in refusal(capsys, "export", "missing.ckpt", "x.ckpt")
    assert "line.yaml" in refusal(capsys, "export", "line.yaml", "x.ckpt")
