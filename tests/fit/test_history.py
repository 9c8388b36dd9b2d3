"""`history`, the columns of `results`, and `best_step`."""

import json

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from lightning_particles import PBT, Halving, LogUniform, SwarmModule, Uniform
from lightning_particles.fit import history, training_record
from tests.support import ranks
from tests.support.basics import Net, assert_same, built, loader, tensors, trainer, val_loader
from tests.support.tunable import Usual

pytestmark = pytest.mark.filterwarnings("ignore")
RATE = {"lr": LogUniform(1e-3, 0.3)}


class Ramp(L.LightningModule):
    """Each step adds the rate to `w`, so a team's fitness tells its whole past."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        return -self.w

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": -self.w, "double": 2 * self.w})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Measured(Net):
    def __init__(self):
        super().__init__()
        self.accuracy, self.auroc = MulticlassAccuracy(3, average="micro"), MulticlassAUROC(3)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.auroc.update(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "acc": self.accuracy, "auroc": self.auroc})


def fitted(model, particles=4, steps=10, fit=None, path=None, **options):
    swarm = SwarmModule(model, particles, **{"every_n_steps": 2, "seed": 0, "init": "copy"} | options)
    (fit or trainer(max_steps=steps)).fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=path)
    return swarm


def by_step(rows):
    steps = {}
    for row in rows:
        steps.setdefault(row["step"], {})[row["particle"]] = row
    return steps


def test_each_row_is_its_parent_plus_the_steps_since():
    steps = by_step(fitted(Ramp(), 8, 9, search=RATE, rule=PBT()).history)
    assert list(steps) == [0, 2, 4, 6, 8, 9] and {row["parent"] for row in steps[0].values()} == {None}
    for before, step in zip(steps, list(steps)[1:], strict=False):
        for row in steps[step].values():
            gain = (step - before) * row["lr"]
            assert row["fitness"] == pytest.approx(steps[before][row["parent"]]["fitness"] - gain, rel=1e-5)
            assert row["double"] == pytest.approx(-2 * row["fitness"], rel=1e-5)
    assert sum(row["parent"] != row["particle"] for row in steps[4].values()) == 2


def test_the_teams_that_survive_are_the_parents_of_the_next():
    swarm = fitted(Ramp(), 8, 8, search=RATE, rule=Halving())
    steps = by_step(swarm.history)
    assert [list(rows) for rows in steps.values()] == [[*range(8)], [*range(8)], [0, 2, 4, 6], [0, 4], [0]]
    assert [[row["parent"] for row in steps[step].values()] for step in (4, 6, 8)] == [[4, 5, 6, 7], [4, 6], [4]]
    assert swarm.best_step == 8 and json.loads(json.dumps(swarm.history)) == swarm.history


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_logged_numbers_are_those_of_a_plain_validation(execution, lines):
    swarm = fitted(built(Measured), 3, 4, search=RATE, rule=None, execution=execution)
    for row in swarm.history[-3:]:
        (plain,) = trainer().validate(swarm.particle(row["particle"]), val_loader(), verbose=False)
        assert {name: row[name] for name in plain} == pytest.approx(plain, rel=1e-5)
    assert not [line for line in lines if "one by one" in line]


def test_the_best_of_an_average_has_its_own_numbers():
    swarm = fitted(built(Measured), 4, 30, search={"lr": LogUniform(0.3, 1.0)}, every_n_steps=10, rule="auto")
    best, (x, y) = swarm.results[0], tensors(20, 1)
    assert best["acc"] == pytest.approx(float((swarm.best_module()(x).argmax(1) == y).float().mean()))
    assert best["val_loss"] == best["fitness"] and best["step"] == swarm.best_step


def test_results_tell_an_earlier_best_from_the_live_particles():
    class Overshoots(Ramp):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", (self.w - 0.4).abs())

    swarm = fitted(Overshoots(), 2, rule=None)
    assert [(row["kind"], row["step"]) for row in swarm.results] == [("earlier best", 4), ("live", 10), ("live", 10)]
    assert swarm.best_step == 4


def test_no_column_hides_another():
    class Clashing(Ramp):
        def __init__(self):
            super().__init__()
            self.kind = 0.5

        def training_step(self, batch, batch_idx):
            return -self.w * self.kind

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": -self.w, "island": 7.0})

    row = fitted(Clashing(), 2, 2, search={"kind": Uniform(0.1, 0.9)}, rule=None).results[0]
    assert 0.1 <= row["kind"] <= 0.9 and (row["swarm/kind"], row["island"], row["logged/island"]) == ("live", 0, 7)


def test_a_models_own_history_is_still_reached_through_the_swarm():
    class Notes(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.history = [*pl_module.history, trainer.global_step]

    model = Ramp()
    model.history = []
    swarm = fitted(model, 2, fit=trainer(callbacks=[Notes()]))
    assert swarm.particle(1).history == [5, 10] and swarm.history == swarm.best_module().history


def test_a_long_history_is_thinned_and_keeps_its_parents(monkeypatch):
    options = {"search": RATE, "rule": PBT(), "every_n_steps": 1}
    whole = by_step(fitted(Ramp(), 4, 21, **options).history)
    monkeypatch.setattr(history, "_MOST_STEPS", 8)
    thinned = by_step(fitted(Ramp(), 4, 21, **options).history)
    assert list(thinned) == [0, 1, 4, 8, 12, 16, 20, 21]
    for before, step in zip(thinned, list(thinned)[1:], strict=False):
        for particle, row in thinned[step].items():
            ancestor = particle
            for between in range(step, before, -1):
                ancestor = whole[between][ancestor]["parent"]
            assert row == whole[step][particle] | {"parent": ancestor}


def test_a_second_fit_counts_on():
    swarm = fitted(Ramp(), 2, 4, rule=None)
    trainer(max_steps=3).fit(swarm, loader(), val_loader())
    assert list(by_step(swarm.history)) == [0, 2, 4, 6, 7] and swarm.best_step == 7


def searched(path=None, steps=10):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    fit = ranks.trainer(max_steps=steps, callbacks=[] if path else [saver], enable_checkpointing=not path)
    options = {"search": {"learning_rate": LogUniform(0.02, 0.1), "hidden": [1, 16]}, "execution": "loop"}
    swarm = fitted(built(Usual), 8, fit=fit, path=path, rule=PBT(), every_n_steps=2, islands=2, **options)
    return swarm.history, swarm.results, swarm.best_step


def test_the_history_is_the_same_after_a_resume_a_load_and_on_two_ranks():
    expected = ranks.succeeding(2, searched)
    assert_same(expected[0], expected[1])
    steps = by_step(expected[0][0])
    assert "dropped" in {row["kind"] for row in expected[0][1]}
    assert all(row["parent"] in steps[step - 2] for step in list(steps)[1:] for row in steps[step].values())
    assert_same(searched("saved/step=5.ckpt"), expected[0])
    loaded = SwarmModule.load_from_checkpoint("saved/step=10.ckpt", model=Usual())
    assert_same((loaded.history, loaded.results, loaded.best_step), expected[0])


def test_best_fitness_is_current_at_each_validation():
    fit = trainer(max_epochs=4, callbacks=[EarlyStopping("swarm/best_fitness", patience=1)])
    fitted(Ramp(), 2, fit=fit, every_n_steps=50, rule=None)
    assert fit.current_epoch == 4 and fit.early_stopping_callback.best_score == pytest.approx(-2.0)


def test_thinning_the_rates_keeps_a_cut_at_its_step(monkeypatch):
    monkeypatch.setattr(training_record, "_MOST_CHANGES", 32)
    rates = ()
    for step in range(500):
        rate = 0.999**step * (0.1 if step >= 123 else 1)
        rates = training_record._thinned((*rates, (step, {(0, "lr"): rate})))
    assert len(rates) <= 32 and 123 in dict(rates) and max(step for step in dict(rates) if step < 123) > 80
