"""Searched values are really applied: each particle equals a plain fit that was given its values."""

from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn, optim

from lightning_particles import LogUniform, SwarmModule, SwarmRule, Uniform
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader

SCHEDULES = {
    "none": lambda optimizer, lr: optim.lr_scheduler.ConstantLR(optimizer, 1.0),
    "lambda": lambda optimizer, lr: optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
    "one cycle": lambda optimizer, lr: optim.lr_scheduler.OneCycleLR(optimizer, [lr, lr / 2], total_steps=10),
    "restarts": lambda optimizer, lr: optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
}
SEARCH = {
    "lr": LogUniform(1e-3, 1e-1),
    "weight_decay": LogUniform(1e-2, 1.0),
    "penalty": Uniform(0, 1),
    "criterion.label_smoothing": Uniform(0, 0.3),
}


class Tunable(Net):
    def __init__(self, optimizer="AdamW", schedule="none", lr=0.01, weight_decay=0.1, penalty=0.1, smoothing=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.criterion = nn.CrossEntropyLoss(label_smoothing=smoothing)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return self.criterion(logits, batch[1]) + self.hparams.penalty * logits.square().mean()

    def configure_optimizers(self):
        lr = self.hparams.lr
        groups = [
            {"params": self.body.parameters()},
            {"params": self.head.parameters(), "weight_decay": 0, "lr": lr / 2},
        ]
        optimizer = getattr(optim, self.hparams.optimizer)(groups, lr, weight_decay=self.hparams.weight_decay)
        return [optimizer], [{"scheduler": SCHEDULES[self.hparams.schedule](optimizer, lr), "interval": "step"}]


class Logged(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.last = getattr(self, "last", {}) | metrics
        self.first = metrics | getattr(self, "first", {})


def values_of(logged, index):
    return [logged[f"search_{name}/particle_{index:03}"] for name in SEARCH]


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize(
    ("optimizer", "schedule"), [("AdamW", "one cycle"), ("Adam", "lambda"), ("SGD", "restarts"), ("RMSprop", "none")]
)
def test_each_particle_trains_with_the_values_that_were_logged_for_it(optimizer, schedule, execution):
    swarm = SwarmModule(
        built(Tunable, optimizer, schedule), 3, rule=None, init="copy", search=SEARCH, execution=execution, seed=0
    )
    logger = Logged(".")
    trainer(logger=logger).fit(swarm, loader(), val_loader())
    values = [values_of(logger.last, index) for index in range(3)]
    assert sorted(int(3 * each[2]) for each in values) == [0, 1, 2], "one particle in each third of the range"
    for index, own in enumerate(values):
        plain = built(Tunable, optimizer, schedule, *own)
        trainer().fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)
    assert list(swarm.best_hyperparameters.values()) in values
    assert swarm.best_module().hparams.penalty == swarm.best_hyperparameters["penalty"]


# For each move and particle: positions in the ranges of SEARCH, and the values that they stand for.
POSITIONS = [
    [[0.0, 1.0, 0.5, 0.0], [1.0, 0.5, 0.0, 1.0], [0.5, 0.0, 1.0, 0.5]],
    [[1.0, 0.0, 0.0, 0.5], [0.5, 1.0, 1.0, 0.0], [0.0, 0.5, 0.5, 1.0]],
]
VALUES = [
    [[0.001, 1.0, 0.5, 0.0], [0.1, 0.1, 0.0, 0.3], [0.01, 0.01, 1.0, 0.15]],
    [[0.1, 0.01, 0.0, 0.15], [0.01, 1.0, 1.0, 0.0], [0.001, 0.1, 0.5, 0.3]],
]


@dataclass(frozen=True)
class Scripted(SwarmRule):
    def move(self, swarm):
        for block in swarm.blocks:
            if block.searched:
                block.position.copy_(torch.tensor(POSITIONS[swarm.step]))


class SetsByHand(L.Callback):
    def __init__(self, values_by_step):
        self.values_by_step = values_by_step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if values := self.values_by_step.get(trainer.global_step):
            body, head = trainer.optimizers[0].param_groups
            body["lr"], body["weight_decay"], module.hparams.penalty, module.criterion.label_smoothing = values
            head["lr"] = body["lr"] / 2


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_each_particle_goes_on_with_the_values_that_the_rule_gave_it(execution):
    swarm = SwarmModule(
        built(Tunable), 3, rule=Scripted(), every_n_steps=4, init="copy", search=SEARCH, execution=execution, seed=0
    )
    logger = Logged(".")
    trainer(logger=logger).fit(swarm, loader(), val_loader())
    for index in range(3):
        plain = built(Tunable, "AdamW", "none", *values_of(logger.first, index))
        trainer(callbacks=[SetsByHand({4: VALUES[0][index], 8: VALUES[1][index]})]).fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)
        assert values_of(logger.last, index) == pytest.approx(VALUES[1][index])


def test_values_that_pso_moved_are_applied_alike_on_both_paths():
    results = []
    for execution in ("vectorized", "loop"):
        swarm = SwarmModule(built(Tunable), 4, search=SEARCH, every_n_steps=3, execution=execution, seed=0)
        logger = Logged(".")
        trainer(logger=logger).fit(swarm, loader(shuffle=True), val_loader())
        first, last = ([values_of(logged, index) for index in range(4)] for logged in (logger.first, logger.last))
        assert first != last
        assert [swarm.particle(index).hparams.penalty for index in range(4)] == [each[2] for each in last]
        results.append([dict(swarm.particle(2).state_dict()), swarm.best_hyperparameters])
    assert_same(*results, exact=False)


def test_another_setting_of_the_optimizer_is_searched():
    swarm = SwarmModule(built(Tunable, "SGD"), 2, init="copy", rule=None, search={"momentum": Uniform(0.5, 0.9)})
    trainer().fit(swarm, loader(), val_loader())
    assert swarm.vectorized
    assert not torch.equal(swarm.particle(0).head.bias, swarm.particle(1).head.bias)


def test_an_attribute_that_must_be_a_python_number_is_searched_in_a_loop(lines):
    class Huber(Net):
        def __init__(self):
            super().__init__()
            self.delta = 1.0

        def training_step(self, batch, batch_idx):
            return F.huber_loss(self(batch[0]), F.one_hot(batch[1], 3).float(), delta=self.delta)

    swarm = SwarmModule(built(Huber), 2, init="copy", rule=None, search={"delta": Uniform(0.1, 0.5)})
    trainer().fit(swarm, loader(), val_loader())
    assert any("Looping" in line and "the searched 'delta' is a tensor" in line for line in lines)
    assert not torch.equal(swarm.particle(0).head.bias, swarm.particle(1).head.bias)


def test_a_name_that_no_step_of_the_trial_reads_is_warned_of():
    class Late(Tunable):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (self.hparams.penalty if self.global_step == 8 else 1.0)

    with pytest.warns(UserWarning, match="'penalty' made no difference"):
        swarm = SwarmModule(built(Late), 2, search={"penalty": Uniform(0, 0.3)})
        trainer(max_epochs=4).fit(swarm, loader(), val_loader())


def test_a_fitness_that_a_searched_value_can_game_is_warned_of():
    class Gamed(Tunable):
        def validation_step(self, batch, batch_idx):
            return self.hparams.penalty * F.cross_entropy(self(batch[0]), batch[1])

    with pytest.warns(UserWarning, match="depends directly on the searched 'penalty'"):
        trainer().fit(SwarmModule(built(Gamed), 2, search={"penalty": Uniform(0, 1)}), loader(), val_loader())


def test_an_unknown_name_is_refused_with_near_matches():
    with pytest.raises(ValueError, match=r"search has 'weight_decya'.*'weight_decay'"):
        trainer().fit(SwarmModule(built(Tunable), search={"weight_decya": Uniform(0, 1)}), loader())
