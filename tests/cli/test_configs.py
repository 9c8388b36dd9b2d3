import math
import re
from pathlib import Path

import pytest
import torch
import yaml

from lightning_particles.cli import main
from lightning_particles.demos import DigitsDataModule
from tests.callbacks.events import Events
from tests.cli.conftest import CONFIG
from tests.cli.helpers import ROOT, assert_same_weights, fit

FITS = sorted(path.name for path in (ROOT / "configs").glob("*.yaml") if path.name != "sweep.yaml")
ONE_CPU = ["--trainer.accelerator=cpu", "--trainer.strategy=auto", "--trainer.devices=1"]


@pytest.mark.parametrize("name", FITS)
def test_each_config_learns_and_its_rule_moves_the_particles(name, capsys):
    path = ROOT / "configs" / name
    settings = yaml.safe_load(path.read_text())["model"]
    gradient = settings.get("gradient", True)
    length = ["--trainer.max_steps=8", "--model.every_n_steps=4"] if gradient else ["--trainer.max_steps=40"]
    events = Events(str(fit(*ONE_CPU, *length, config=path).parents[1]))

    fitness = float(re.search(r"Best fitness: ([\d.e+-]+).*\(vectorized path\)", capsys.readouterr().out)[1])
    step, start = events.scalars["swarm/best_fitness"][0]
    assert step == 0 and fitness < (0.85 * min(start, math.log(10)) if gradient else 0.5 * start)

    species = [tag.removesuffix("/best_fitness") for tag in events.scalars if re.match("species_.*/best_fitness", tag)]
    assert species
    for each in (each for each in species if f"{each}_island_0" not in species):  # moves are logged by island
        speeds = [speed for _, speed in events.scalars.get(f"{each}/speed", [])]
        assert (max(speeds, default=0) > 1e-4) == (settings.get("rule", "PSO") is not None), each


def test_the_demo_ships_the_digits_config(capsys):
    assert (ROOT / "configs/digits.yaml").read_text() == (ROOT / "lightning_particles/demos/digits.yaml").read_text()
    main(["demo", *ONE_CPU, "--trainer.max_epochs=1", "--model.particles=2"])
    said = re.search(r"Test accuracy of the best model: (\d\d\.\d\d)%\n.*--host 127.0.0.1", capsys.readouterr().out)
    assert float(said[1]) > 70


def test_the_parts_of_the_digits_are_disjoint():
    data = DigitsDataModule()
    data.setup("fit")
    assert [len(part) for part in data.parts.values()] == [1077, 360, 360]
    assert len(torch.cat([part.tensors[0] for part in data.parts.values()]).unique(dim=0)) == 1797


def test_a_config_as_people_save_it_gives_the_same_run():
    reference = fit()
    text = "# réglages\n" + CONFIG.replace("0.05", "5e-2  # rate").replace("\n", "\r\n")
    folder = Path("mes données")
    folder.mkdir()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (folder / "é 1.yaml").write_bytes(text.encode(encoding))
        assert_same_weights(fit(config=folder / "é 1.yaml", folder=folder / encoding), reference)


def test_a_section_may_be_a_file_beside_the_config():
    Path("parts").mkdir()
    Path("parts/main.yaml").write_text(CONFIG.partition("trainer:")[0] + "trainer: trainer.yaml")
    Path("parts/trainer.yaml").write_text("{max_epochs: 1, devices: 1, accelerator: cpu}")
    assert fit(config="parts/main.yaml").name == "epoch=0-step=2.ckpt"
