"""`to_optuna`, and the pictures of a search."""

import io

import numpy as np
import optuna
import pytest
from PIL import Image

from lightning_particles import PBT, Halving, LogUniform, SwarmModule, Uniform
from tests.callbacks.events import Events, fit
from tests.fit.test_history import RATE, Ramp, fitted
from tests.support.basics import built, loader, trainer, val_loader
from tests.support.tunable import Usual

pytestmark = pytest.mark.filterwarnings("ignore")


class Nudged(Ramp):
    def __init__(self, nudge=0.0, label="a"):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        return -self.w * (1 + self.hparams.nudge) * (1.001 if self.hparams.label == (1, 2) else 1)


@pytest.mark.parametrize(("rule", "step"), [(None, 6), (PBT(), 2), (Halving(), 2)])
def test_the_trials_are_the_settings_when_each_had_trained_by_itself(rule, step):
    swarm = fitted(Ramp(), 8, 6, search=RATE, rule=rule)
    study = swarm.to_optuna()
    rows = [(row["fitness"], {"lr": row["lr"]}) for row in swarm.history if row["step"] == step]
    assert [(each.value, each.params) for each in study.trials] == rows and len(rows) == 8
    assert study.best_trial.intermediate_values[6] == swarm.best_fitness
    assert study.trials[0].distributions["lr"] == optuna.distributions.FloatDistribution(1e-3, 0.3, log=True)


def test_optunas_importances_find_the_name_that_matters():
    search = {"lr": Uniform(0.01, 0.3), "nudge": Uniform(0, 0.01), "label": ["a", (1, 2)]}
    swarm = fitted(Nudged(), 16, 2, search=search, rule=None, fitness="double", mode="max")
    study = swarm.to_optuna()
    assert study.best_value == swarm.best_fitness and {each.params["label"] for each in study.trials} == {"a", "(1, 2)"}
    assert next(iter(optuna.importance.get_param_importances(study))) == "lr"


def test_a_value_that_all_teams_had_has_no_importance():
    search = {"lr": LogUniform(1e-4, 1e-2), "weight_decay": LogUniform(1e-6, 1e-5)}  # the rule wants more than that
    swarm = SwarmModule(built(Usual), 8, search=search, rule=Halving(), every_n_steps=2, seed=0)
    trainer(max_steps=4).fit(swarm, loader(shuffle=True), val_loader())
    assert optuna.importance.get_param_importances(swarm.to_optuna())["weight_decay"] == 0


def test_a_swarm_without_a_search_has_no_study():
    with pytest.raises(ValueError, match="pass search="):
        SwarmModule(Ramp()).to_optuna()


def test_tensorboard_gets_a_picture_of_the_fitness_and_of_each_name():
    search = {"learning_rate": LogUniform(0.002, 0.1), "activation": ["Tanh", "ReLU"]}
    fit(SwarmModule(built(Usual), 8, search=search, every_n_steps=2, seed=0))
    events = Events().raw
    for name in ("fitness", "values/learning_rate", "values/activation"):
        (stored,) = events.Images(f"search_history/{name}")
        pixels = np.array(Image.open(io.BytesIO(stored.encoded_image_string)))[26:226, 58:338].astype(int)
        is_coloured = np.ptp(pixels, axis=2) > 60
        assert is_coloured.sum() > 100 and (pixels.max(2) < 40).any(0).mean() > 0.5  # the teams, and the best's line
