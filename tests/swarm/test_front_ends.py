"""Other people's config systems build a swarm."""

import logging
import subprocess
import sys
from collections import UserList
from pathlib import Path
from types import MappingProxyType

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_particles import PBT, PSO, Halving, LogUniform, SwarmModule, load_best
from tests.support.basics import Net, assert_same, loader, trainer, val_loader


class Configured(Net):
    def __init__(self, width: int = 7, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = torch.nn.Linear(6, self.hparams.width), torch.nn.Linear(self.hparams.width, 3)

    def train_dataloader(self):
        return loader(shuffle=True)


@pytest.mark.parametrize("subclass_mode", [True, False])
@pytest.mark.parametrize("rule", [None, {"class_path": "lightning_particles.PBT", "init_args": {"fraction": 0.5}}])
def test_the_stock_lightning_cli(rule, subclass_mode, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = {
        "model": {"class_path": f"{__name__}.Configured", "init_args": {"width": 4}},
        "particles": 2,
        "search": {"lr": {"class_path": "lightning_particles.LogUniform", "init_args": {"low": 0.01, "high": 0.02}}},
        "param_config": {"head.bias": {"bounds": [-0.01, 0.01]}},
    } | ({"rule": rule} if rule else {})
    model = {"class_path": "lightning_particles.SwarmModule", "init_args": arguments} if subclass_mode else arguments
    config = {"model": model, "trainer": {"max_epochs": 1, "accelerator": "cpu", "devices": 1}, "seed_everything": 0}
    cli = LightningCLI(None if subclass_mode else SwarmModule, args={"subcommand": "fit", "fit": config})
    best = load_best(cli.trainer.checkpoint_callback.best_model_path, Configured(4))
    assert cli.model.hparams.rule == (repr(PBT(0.5)) if rule else "auto")
    assert cli.model.best_module().hparams.width == 4
    assert best.head.bias.abs().max() <= 0.01 <= cli.model.best_hyperparameters["lr"] <= 0.02


RULE_FLAGS = [
    (["--model.rule=auto"], "auto"),
    (["--model.rule={model: auto}"], "auto"),
    (["--model.rule=Halving", "--model.rule.teams=2"], Halving(teams=2)),
    (["--model.rule=PSO", "--model.rule.social=0.5"], PSO(social=0.5)),
    (["--model.rule={social: 0.5}", "--model.rule.inertia=0.1"], PSO(0.1, social=0.5)),
    (["--model.rule.social=0.5"], PSO(social=0.5)),
    (["--model.rule.init_args.social=0.5", "--model.rule.inertia=0.1"], PSO(0.1, social=0.5)),
    (["--model.rule={init_args: {social: 0.5}}"], PSO(social=0.5)),
]


@pytest.mark.parametrize("subclass_mode", [False, True])
@pytest.mark.parametrize(("args", "rule"), RULE_FLAGS)
def test_the_stock_lightning_cli_reads_and_saves_the_rule(args, rule, subclass_mode, monkeypatch):
    def parsed(*args):
        return LightningCLI(None if subclass_mode else SwarmModule, args=list(args), run=False)

    monkeypatch.setattr(sys, "argv", ["train.py"])
    model = ["--model=lightning_particles.SwarmModule"] if subclass_mode else []
    cli = parsed(*model, f"--model.model={__name__}.Configured", "--model.team_size=2", *args)
    Path("saved.yaml").write_text(cli.parser.dump(cli.config, skip_unset=False))
    for each in (cli, parsed("--config=saved.yaml")):
        assert (each.model._settings.rule, each.model._settings.team_size) == ({"model": rule}, 2)


def test_any_mapping_or_sequence_will_do():
    def fitted(mapping, sequence):
        torch.manual_seed(0)
        swarm = SwarmModule(
            mapping({"a": Net()}),
            mapping({"a": 3}),
            rule=mapping({"a": PSO(explore=sequence([0.5, 1, 1]))}),
            search=mapping({"lr": LogUniform(0.01, 0.1)}),
            param_config=mapping({"head.bias": mapping({"bounds": sequence([-0.1, 0.1]), "tag": sequence([1])})}),
            every_n_steps=2,
            seed=0,
        )
        (run := trainer()).fit(swarm, loader(), val_loader())
        run.save_checkpoint("last.ckpt")
        saved = torch.load("last.ckpt", weights_only=True)
        return dict(saved["state_dict"]), saved["swarm"]["settings"]

    assert_same(fitted(MappingProxyType, UserList), fitted(dict, list))


def test_the_import_leaves_lightnings_lines_under_the_level_that_the_user_set():
    script = f"""
import logging, lightning as L, lightning_particles
logging.getLogger("lightning.pytorch").setLevel({logging.ERROR})
L.Trainer()
"""
    assert "GPU available" not in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
