"""Modules of other libraries, unmodified. `make test-libraries` runs these in an environment of their own."""

import copy
import re
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

import lightning as L
import pytest
import torch
from hydra.utils import instantiate

from lightning_particles import PSO, Halving, Schedule, SwarmModule, load_best
from lightning_particles.cli import main
from tests.libraries.recipes import RECIPES
from tests.support.basics import Net, assert_same, built, loader, trainer

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=RECIPES, ids=lambda kind: kind.__name__)
def recipe(request):
    L.seed_everything(0, verbose=False)
    return request.param()


def fit(recipe, module, shuffle):
    run = recipe.package.Trainer(accelerator="cpu", devices=1, max_epochs=2)
    run.fit(module, *recipe.data(shuffle))
    return run.checkpoint_callback.best_model_path


@torch.no_grad()
def prediction(recipe, model):
    return recipe.predict(model.eval())


@pytest.mark.parametrize("execution", ["loop", "auto"])
def test_a_particle_ends_where_a_plain_fit_does(recipe, execution):
    model = recipe.build()
    swarm = SwarmModule(model, 2, rule=None, init="copy", fitness=recipe.fitness, execution=execution, every_n_steps=2)
    start = prediction(recipe, copy.deepcopy(model))
    for module in (swarm, model):
        fit(recipe, module, shuffle=False)
    expected = prediction(recipe, model)
    assert not torch.allclose(start, expected)
    assert_same(prediction(recipe, swarm.particle(1)), expected, exact=execution == "loop", tolerance=2e-3)


def test_it_fits_with_its_default_callbacks_and_loads_back(recipe, lines):
    swarm = SwarmModule(recipe.build(), 3, every_n_steps=2, fitness=recipe.fitness)
    path = fit(recipe, swarm, shuffle=True)
    main(["export", path, "model.ckpt", "--weights_only", "false"])
    for model in (load_best(path, recipe.build(), weights_only=False), recipe.load("model.ckpt")):
        assert_same(prediction(recipe, model), prediction(recipe, swarm.best_module()))
    assert ("vectorized" if swarm.vectorized else "looped") == recipe.path, lines
    row = rf"\| {recipe.distribution} \| {version(recipe.distribution)} \|.*{type(swarm.model).__name__.strip('_')}.*"
    assert re.search(rf"{row}\| {recipe.path} \|", (ROOT / "docs/compatibility.md").read_text())


@pytest.mark.parametrize("by_species", [False, True])
def test_hydra_builds_the_swarm_that_python_builds(by_species):
    def target(name, **arguments):
        return {"_target_": f"lightning_particles.{name}", **arguments}

    rule = target("PSO", inertia=target("Schedule", start=0.5, end=0.1, steps=2), explore=[0.5, 1.0, 1.0])
    search, configs = {"lr": target("LogUniform", low=0.01, high=0.3)}, {"head.bias": {"bounds": [-0.1, 0.1]}}
    model = {
        "_target_": "tests.support.basics.built",
        "kind": {"_target_": "hydra.utils.get_class", "path": "tests.support.basics.Net"},
    }
    common = {"particles": {"a": 3}, "every_n_steps": 2, "param_config": configs, "seed": 0}
    rules = {"rule": {"a": rule} if by_species else rule}
    ours = instantiate(target("SwarmModule", model={"a": model}, search=search, **rules, **common))
    rule = PSO(Schedule(0.5, 0.1, 2), explore=(0.5, 1.0, 1.0))
    expected = SwarmModule({"a": built(Net)}, rule=rule, search={"lr": instantiate(search["lr"])}, **common)
    for swarm in (ours, expected):
        trainer().fit(swarm, loader(shuffle=True))
    assert_same(dict(ours.state_dict()), dict(expected.state_dict()))


@pytest.mark.parametrize("by_species", [False, True])
@pytest.mark.parametrize(
    ("written", "rule"), [("auto", "auto"), ({"_target_": "lightning_particles.Halving", "teams": 2}, Halving(teams=2))]
)
def test_hydra_builds_teams(written, rule, by_species):
    arguments = {"model": {"a": {"_target_": "tests.support.basics.Net"}}, "team_size": 2}
    written = {"a": written} if by_species else written
    swarm = instantiate({"_target_": "lightning_particles.SwarmModule", "rule": written, **arguments})
    assert (swarm._settings.rule, swarm._settings.team_size) == ({"a": rule}, 2)


def test_the_example_beats_its_librarys_default_rate(monkeypatch, capsys):
    path = ROOT / "examples/third_party.py"
    assert len(path.read_text().splitlines()) < 30
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    default, tuned = map(float, re.findall(r"validation loss ([\d.]+)", capsys.readouterr().out))
    assert tuned < 0.8 * default


def test_heads_learn_vectorized_over_the_frozen_backbone(monkeypatch, capsys):
    """It downloads a model."""
    monkeypatch.setattr(sys, "argv", ["frozen_backbone.py", "--quick"])
    runpy.run_path(str(ROOT / "examples/frozen_backbone.py"), run_name="__main__")
    printed = capsys.readouterr().out
    loss = float(re.search(r"Best validation loss: ([\d.]+)", printed)[1])
    assert "Path: vectorized" in printed and loss < 1.8, "guessing costs 2.3"


def test_distilgpt2_learns_from_a_stream_on_two_ranks(start, capfd):
    """It downloads a model."""
    assert start(ROOT / "examples/fine_tune_from_a_stream.py", "--quick").wait(290) == 0
    before, after = map(float, re.findall(r"perplexity ([\d.]+)", capfd.readouterr().out))
    assert after < before
