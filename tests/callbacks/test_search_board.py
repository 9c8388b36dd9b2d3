"""A search and its islands in TensorBoard."""

import json
import re
from pathlib import Path

import pytest
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata

from lightning_particles import PSO, LogUniform, SpeciesConfigLogger, SwarmModule, SwarmMonitor
from tests.callbacks.events import Events, fit
from tests.support.basics import built
from tests.support.tunable import Usual

SEARCH = {"learning_rate": LogUniform(0.02, 0.1), "hidden": [1, 16], "activation": ["Tanh", "ReLU"]}


def hparams(folder):
    return EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")


def test_each_name_has_one_chart_and_each_result_a_row():
    fit(swarm := SwarmModule(built(Usual), 4, search=SEARCH, every_n_steps=2, seed=0))
    events = Events()
    (stored,) = events.raw.Tensors("custom_scalars__config__")
    charts = Layout.FromString(stored.tensor_proto.string_val[0]).category[0].chart
    lines = {each.title: [tag for tag in events.scalars if re.match(each.multiline.tag[0], tag)] for each in charts}
    assert lines == {name: [f"search_{name}/particle_{index:03}" for index in range(4)] for name in SEARCH}
    assert [events.scalars[tag][0][1] for tag in lines["activation"]] == [0, 1, 0, 1]
    declared = metadata.parse_experiment_plugin_data(hparams("logs")[metadata.EXPERIMENT_TAG])
    assert {each.name for each in declared.hparam_infos if each.differs} >= SEARCH.keys()
    assert declared.metric_infos[0].name.tag == "search/fitness"
    for row, folder in zip(swarm.results, sorted(Path("logs/search").iterdir()), strict=True):
        own = metadata.parse_session_start_info_plugin_data(hparams(folder)[metadata.SESSION_START_INFO_TAG]).hparams
        assert (own["hidden"].number_value, own["activation"].string_value) == (row["hidden"], row["activation"])
        assert Events(str(folder)).scalars["search/fitness"] == [(6, pytest.approx(row["fitness"]))]


def test_the_monitor_shows_each_island_and_the_species_as_architectures_drop_out():
    swarm = SwarmModule(built(Usual), 8, search=SEARCH, rule=PSO(), every_n_steps=2, seed=0)
    fit(swarm, SwarmMonitor(), SpeciesConfigLogger(), steps=14)
    events = Events()
    islands = [dict(events.scalars[f"species_model_island_{number}/best_fitness"]) for number in range(4)]
    assert [max(each) for each in islands] == [8, 8, 14, 14]
    for step, best in events.scalars["species_model/best_fitness"]:
        assert best == min(each[step] for each in islands if step in each)
    assert (events.values("search/hidden/min")[0], events.values("search/hidden/min")[-1]) == (1, 16)
    records = json.loads(Path("logs/species_config.json").read_text())
    assert [(each["species"], each["counts"]["particles"]) for each in records[3:]] == [
        *(("model#3", 2), ("model#2", 4), ("model#3", 4))
    ]


def test_a_fit_on_one_device_writes_nothing_in_the_process_of_a_later_rank(monkeypatch):
    """A script that goes on to several ranks repeats its earlier fits in each of their processes."""
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    fit(swarm := SwarmModule(built(Usual), 4, search=SEARCH, every_n_steps=2, seed=0), SwarmMonitor())
    assert swarm.best_step and not list(Path().rglob("events.*"))
