import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_particles import PSO, Halving, LogUniform, Schedule, SpeciesConfigLogger, SwarmModule
from lightning_particles.callbacks import markdown
from tests.callbacks.events import Events, Rendered, fit
from tests.support.basics import Net, loader, trainer, val_loader

PLAIN_TABLES = {"table", "thead", "tbody", "tr", "th", "td", "p"}


def records(folder="logs"):
    return json.loads(Path(folder, "species_config.json").read_text(), parse_constant=pytest.fail)


def tables(species="model"):
    return Events().texts[f"species_{species}/config/text_summary"]


class Retag(L.Callback):
    def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
        if trainer.global_step == 2:
            swarm.species["a"].set_param_config(name="head.bias", operational=False)


def test_the_event_file_and_the_json_file_hold_each_species_table():
    wide = Net(9)
    wide.body.requires_grad_(False)
    swarm = SwarmModule(
        {"narrow": Net(2), "wide": wide},
        {"narrow": 3, "wide": 2},
        rule={"narrow": PSO(social=Schedule(0.1, 0.5, 4)), "wide": None},
        every_n_steps=2,
        param_config={"head.bias": {"bounds": (-1, 1), "kind": "bias"}},
    )
    fit(swarm, SpeciesConfigLogger())
    [(step, text)] = tables("wide")
    assert step == 0 and "Rule: None" in text
    assert Rendered(text).rows == [
        ["species", "model", "particles", "weights", "operational", "requires_grad", "shared"],
        ["wide", "Net", "2", "93", "30", "30", "63"],
        ["id", "name", "shape", "operational", "clone", "requires_grad", "tags"],
        ["0", "body.0.weight", "(9, 6)", "False", "False", "False", ""],
        ["1", "body.0.bias", "(9,)", "False", "False", "False", ""],
        ["2", "head.weight", "(3, 9)", "True", "True", "True", ""],
        ["3", "head.bias", "(3,)", "True", "True", "True", "bounds=[-1.0, 1.0], kind='bias'"],
    ]
    assert "social='Schedule(start=0.1, end=0.5, steps=4)'" in tables("narrow")[0][1]
    narrow, wide = records()
    assert (narrow["species"], narrow["rule"]["name"], wide["rule"]) == ("narrow", "PSO", None)
    assert wide["counts"] == {"particles": 2, "weights": 93, "operational": 30, "requires_grad": 30, "shared": 63}
    assert wide["parameters"][3]["tags"] == {"bounds": [-1.0, 1.0], "kind": "bias"}


def test_a_change_is_logged_once_at_the_next_swarm_step_for_that_species():
    fit(SwarmModule({"a": Net(), "b": Net()}, 2, every_n_steps=2), SpeciesConfigLogger(), Retag())
    assert [(step, Rendered(text).rows[-1][3]) for step, text in tables("a")] == [(0, "True"), (4, "False")]
    assert len(tables("b")) == 1
    assert [(each["step"], each["species"]) for each in records()] == [(0, "a"), (0, "b"), (4, "a")]


def test_it_says_what_auto_picked_and_follows_the_teams():
    models, rules = {"a": Net(), "b": Net()}, {"a": "auto", "b": Halving(teams=3)}
    swarm = SwarmModule(models, 4, rule=rules, every_n_steps=2, search={"lr": LogUniform(0.01, 0.1)})
    run = trainer(max_steps=4, logger=TensorBoardLogger("logs", "", ""), callbacks=[SpeciesConfigLogger(), Retag()])
    run.fit(swarm, loader(shuffle=True), val_loader())
    found = [(each["step"], each["species"], [tuple(team.values()) for team in each["teams"]]) for each in records()]
    assert found == [
        (0, "a", [(4, 1)]),
        (0, "b", [(4, 1)]),
        (2, "a", [(2, 2)]),
        (2, "b", [(1, 2), (2, 1)]),
        (4, "a", [(2, 2)]),  # for the changed config
        (4, "a", [(1, 4)]),
    ]
    assert [(each["rule"]["name"], each["rule_is_auto"]) for each in records()[:2]] == [
        ("Halving", True),
        ("Halving", False),
    ]
    assert "picked automatically" in tables("a")[0][1] and "picked automatically" not in tables("b")[0][1]
    assert "Teams: 1 of size 2 and 2 of size 1" in tables("b")[-1][1]


def test_a_resumed_run_adds_to_the_file_and_a_new_run_replaces_it():
    callback = SpeciesConfigLogger()
    fit(SwarmModule(Net(), 2), callback, steps=2).save_checkpoint("two.ckpt")
    fit(SwarmModule(Net(), 2), callback, steps=3, ckpt_path="two.ckpt")
    assert [each["step"] for each in records()] == [0, 2]
    fit(SwarmModule(Net(), 3), callback, steps=1)
    assert [each["counts"]["particles"] for each in records()] == [3]


@pytest.mark.parametrize("csv", [True, False])
def test_the_file_is_written_without_tensorboard(csv):
    logger = csv and CSVLogger("logs", name="", version="é 1")
    fit(SwarmModule(Net(), 2), SpeciesConfigLogger(), steps=1, logger=logger, default_root_dir="root")
    assert len(records("logs/é 1" if csv else "root")) == 1


def test_odd_names_and_tags_stay_text():
    name, species, model = "<b>a|b</b> *c* `d` _e_ [f](g) &amp; \\", "é|<i>", Net()
    model.head.register_parameter(name, torch.nn.Parameter(torch.zeros(1)))
    tags = {"a|\nb": "</td>", "fn": len, "nan": float("nan"), "mask": torch.ones(5, 5), "n": np.int64(3), "set": {1}}
    swarm = SwarmModule({species: model}, 2, every_n_steps=1, param_config={f"head.{name}": tags})
    fit(swarm, SpeciesConfigLogger(), steps=2)
    [(_, text)] = tables(species)
    shown = Rendered(text)
    assert shown.elements == PLAIN_TABLES
    assert (shown.rows[1][0], shown.rows[-1][1]) == (species, f"head.{name}")
    assert shown.rows[-1][-1] == "a|\\nb='</td>', fn='len', nan='nan', mask='Tensor of shape (5, 5)', n=3, set=[1]"
    assert records()[0]["parameters"][-1]["name"] == f"head.{name}"


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(st.text(st.sampled_from("_*`|\\<>&#;[]()!~-:/ aé1'\"")).map(str.strip))
def test_any_cell_reads_back_as_written(text):
    shown = Rendered(markdown.table(["a", "b"], [[text, text]]))
    assert shown.rows[1] == [text, text] and shown.elements <= PLAIN_TABLES
