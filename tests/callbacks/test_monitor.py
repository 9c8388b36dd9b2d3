import csv
import gc
import io
import weakref
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lightning_particles import LogUniform, PullToBest, SwarmModule, SwarmMonitor, SwarmRule
from lightning_particles.fit.report import SwarmObserver
from tests.callbacks.events import Events, fit
from tests.support.basics import Bowl, Net, distance


def on_a_line(module, index):
    module.x.data.fill_(2.0 * index)


def position(module, batch):
    return module.x.mean()


def line_swarm(particles=3, fitness=position, **options):
    """Particles at 0, 2, 4, ... whose fitness is where they are."""
    options.setdefault("rule", PullToBest(0.5))
    return SwarmModule(Bowl(), particles, fitness=fitness, gradient=False, init=on_a_line, **options)


@pytest.mark.parametrize(("mode", "best", "worst", "index", "change"), [("min", 0, 4, 0, -1), ("max", 4, 0, 2, 1)])
def test_a_case_solved_by_hand(mode, best, worst, index, change):
    fit(line_swarm(mode=mode), SwarmMonitor(), steps=2, data=False)
    events = Events()
    at_first_move = {tag.split("/")[1]: dict(each)[1] for tag, each in events.scalars.items() if "species" in tag}
    assert at_first_move == pytest.approx(
        {
            "best_fitness": best,
            "leader_fitness": best,
            "mean_fitness": 2,
            "worst_fitness": worst,
            "best_particle": index,
            "mean_leads": 0,
            "restarts": 0,
            "diversity": (8 / 3) ** 0.5,
            "speed": (5 / 3) ** 0.5,
            "fitness_change": change,
        }
    )
    histogram = events.histograms["species_model/fitness"][0]
    assert (histogram.min, histogram.max, histogram.num, sum(histogram.bucket)) == (0, 4, 3, 3)


def test_each_species_has_its_section_and_one_leads():
    search = {"lr": LogUniform(1e-3, 1e-1)}
    swarm = SwarmModule({"a": Net(3), "b": Net(40)}, 3, every_n_steps=2, search=search, seed=0)
    fit(swarm, SwarmMonitor(), steps=5)
    events = Events()
    assert events.steps("diversity", "b") == [0, 2, 4, 5] and events.steps("speed", "b") == [2, 4]
    assert events.values("best_fitness", swarm.best_species)[-1] == pytest.approx(swarm.best_fitness)
    assert set(events.values("best_particle", "b")) <= {3, 4, 5}
    a_is_ahead = np.less(events.values("leader_fitness", "a"), events.values("leader_fitness", "b"))
    assert events.values("leads", "a") == a_is_ahead.tolist() and events.values("leads", "b") == (~a_is_ahead).tolist()
    low, median, high, leader = (events.values(f"search/lr/{x}", "a")[0] for x in ("min", "median", "max", "leader"))
    assert 1e-3 < low < median < high < 1e-1 and low <= leader <= high


def test_256_particles_get_the_tags_of_three_and_few_pictures():
    fit(line_swarm(3), SwarmMonitor(), steps=2, data=False, folder="few")
    fit(SwarmModule(Bowl(5), 256, fitness=distance, gradient=False, seed=0), SwarmMonitor(), steps=10, data=False)
    events = Events()
    assert events.scalars.keys() == Events("few").scalars.keys()
    assert events.images.keys() == {"species_model/paths", "species_model/paths_around_mean"}
    pictures = events.images["species_model/paths"]
    assert [each.step for each in pictures] == [1, 3, 7, 10]
    pixels = np.array(Image.open(io.BytesIO(pictures[-1].encoded_image_string)))
    assert (np.ptp(pixels, axis=-1) > 50).sum() > 100, "the paths are in colour"


def test_skipped_swarm_steps_cost_no_scoring():
    def scorings(*callbacks):
        calls = []
        swarm = line_swarm(fitness=lambda *args: calls.append(1) or position(*args), execution="loop")
        fit(swarm, *callbacks, steps=7, data=False)
        return len(calls)

    assert scorings(SwarmMonitor(every_n_swarm_steps=3)) - scorings() == 3 * 3
    assert Events().steps("speed") == [1, 4, 7]


def test_a_resumed_run_observes_the_same_steps():
    def swarm():
        return SwarmModule(Bowl(), 4, fitness=distance, gradient=False, seed=0)

    fit(swarm(), SwarmMonitor(2), steps=6, data=False, folder="whole")
    fit(swarm(), steps=3, data=False, logger=False).save_checkpoint("half.ckpt")
    fit(swarm(), SwarmMonitor(2), steps=6, data=False, ckpt_path="half.ckpt")
    assert Events().scalars["species_model/speed"] == Events("whole").scalars["species_model/speed"][2:]


def test_dead_particles_are_counted_and_left_out():
    def dies_far_out(module, batch):
        return torch.where(module.x.mean() > 3, torch.nan, module.x.mean())

    fit(line_swarm(fitness=dies_far_out), SwarmMonitor(), steps=2, data=False)
    events = Events()
    assert events.values("restarts")[:3] == [1, 1, 1]
    first = {name: events.values(name)[0] for name in ("worst_fitness", "diversity", "fitness_change")}
    assert first == {"worst_fitness": 2, "diversity": 1, "fitness_change": -0.5}


@pytest.mark.filterwarnings("ignore:All particles of")
def test_a_species_that_dies_whole_breaks_nothing():
    @dataclass(frozen=True)
    class Ruin(SwarmRule):
        def move(self, swarm):
            swarm.blocks[0].position.fill_(torch.inf)

    rules = {"a": Ruin(), "b": PullToBest()}
    swarm = SwarmModule({"a": Bowl(3), "b": Bowl(1)}, 2, rule=rules, fitness=distance, gradient=False)
    fit(swarm, SwarmMonitor(), steps=4, data=False)
    assert Events().values("restarts", "a")[-1] >= 2


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_histograms_take_equal_tiny_and_huge_values(scale):
    fit(line_swarm(fitness=lambda module, batch: scale * module.x.mean()), SwarmMonitor(), steps=1, data=False)
    assert sum(Events().histograms["species_model/fitness"][0].bucket) == 3


@pytest.mark.parametrize(
    ("options", "absent"),
    [
        ({"rule": None}, {"speed", "fitness_change"}),
        ({"param_config": {"*": {"operational": False}}}, {"speed", "diversity"}),
    ],
)
def test_what_does_not_exist_is_not_logged(options, absent):
    fit(SwarmModule(Net(), 2, every_n_steps=2, **options), SwarmMonitor(), steps=2)
    names = {tag.removeprefix("species_model/") for tag in Events().scalars}
    assert "mean_fitness" in names and not names & absent


def test_a_parameter_may_stop_being_operational():
    class Switch(L.Callback):
        def on_train_batch_start(self, trainer, swarm, batch, batch_idx):
            swarm.set_param_config(name="body", operational=trainer.global_step < 2)

    fit(SwarmModule(Net(), 2, every_n_steps=2), SwarmMonitor(), Switch())
    assert Events().steps("speed") == [2, 4, 6]


@pytest.mark.parametrize("hp_metric", [True, False])
def test_the_hparams_tab_gets_the_run_with_its_best_fitness(hp_metric):
    swarm, logger = line_swarm(mode="max"), TensorBoardLogger("logs", "", "", default_hp_metric=hp_metric)
    fit(swarm, SwarmMonitor(), steps=1, data=False, logger=logger)
    content = EventAccumulator("logs").Reload().PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    session = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert [each.name.tag for each in experiment.metric_infos] == ["swarm/best_fitness"]
    assert {each.name for each in experiment.hparam_infos if each.differs} >= {"particles", "every_n_steps"}
    assert session.hparams["particles"].number_value == 3
    assert {value for _, value in Events().scalars["swarm/best_fitness"]} == {4}, "no placeholder on the curve"


def test_a_csv_logger_gets_the_numbers():
    fit(line_swarm(), SwarmMonitor(), steps=2, data=False, logger=CSVLogger("logs", "", ""))
    with open("logs/metrics.csv") as file:
        changes = [row["species_model/fitness_change"] for row in csv.DictReader(file)]
    assert [float(each) for each in changes if each] == [-1, -0.5]


def test_the_monitor_lets_go_of_the_population():
    class Spy(SwarmObserver):
        def on_swarm_start(self, trainer, species):
            self.species = weakref.ref(trainer.lightning_module._fit.islands[0])

    monitor, spy = SwarmMonitor(), Spy()
    fit(line_swarm(), monitor, spy, steps=2, data=False)
    gc.collect()
    assert spy.species() is None


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_interval_is_refused(value, error):
    with pytest.raises(error, match="every_n_swarm_steps"):
        SwarmMonitor(value)
