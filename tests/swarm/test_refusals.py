"""Bad input gets an error that names the cause and the remedy, before any step is taken."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning

from lightning_particles import PSO, LogUniform, SwarmModule
from tests.support import zoo
from tests.support.basics import Bowl, Net, built, loader, trainer, val_loader


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"particles": 0}, "particles=0 is too few; use particles>=1"),
        ({"particles": 2.5}, "particles must be a whole number"),
        ({"particles": {"other": 2}}, "but the species are"),
        ({"model": torch.nn.Linear(1, 1)}, "model must be a LightningModule, got Linear; wrap it"),
        ({"model": torch.nn.Linear}, "got Linear; wrap it"),
        ({"model": {}}, "model is an empty dict"),
        ({"model": {"train": Net()}}, "choose another"),
        ({"model": {"a": Net(), "b": zoo.TwoOptimizers()}}, "mix automatic and manual"),
        ({"rule": PSO}, "rule must be an instance"),
        ({"every_n_steps": 0}, "every_n_steps=0"),
        ({"fitness": 3}, "fitness must be a logged name"),
        ({"mode": "maximum"}, "mode must be one of 'min', 'max'"),
        ({"mode": "max"}, "would maximise the default fitness"),
        ({"init": "random"}, "init must be one of"),
        ({"batches": "mine"}, "batches must be one of"),
        ({"execution": "fast"}, "execution must be one of"),
        ({"search": {"lr": (0.1, 1)}}, "must be Uniform"),
        ({"param_config": {"head": False}}, "param_config must look like"),
        ({"param_config": {"head": {"operatonal": False}}}, "typo of 'operational'"),
        ({"gradient": False, "rule": None}, "nothing would move"),
        ({"seed": "1"}, "seed must be a whole number"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SwarmModule(**{"model": Net()} | arguments)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"fitness": "val_los"}, {}, "fitness='val_los' is never logged in validation; use 'val_loss'"),
        ({"fitness": lambda module, batch: module(batch[0])}, {}, "fitness must give one number"),
        ({"init": "uniform"}, {}, "no operational parameter has any"),
        ({"model": Bowl()}, {}, "Bowl has no training_step; define it, or use gradient=False"),
        ({"model": zoo.Item(), "execution": "vectorized"}, {}, r"\.item\(\).*use execution='auto'"),
        (
            {"particles": 10**6, "model": Net(10**5)},
            {},
            r"particles=1000000 needs [\d.,]+ TB .* use at most about \d+ particles",
        ),
        ({}, {"sync_batchnorm": True}, "sync_batchnorm=True would mix"),
        ({}, {"callbacks": [ModelPruning("l1_unstructured")]}, "ModelPruning adds a mask"),
        ({}, {"overfit_batches": 1}, "use limit_train_batches"),
    ],
)
def test_refusals_before_training(arguments, options, message):
    fit = trainer(**options)
    with pytest.raises((ValueError, RuntimeError, MemoryError), match=message):
        fit.fit(SwarmModule(**{"model": Net()} | arguments), loader(), val_loader())
    assert fit.global_step == 0


def test_a_swarm_still_trains_after_a_refusal():
    swarm = SwarmModule(built(Net), 2)
    with pytest.raises(ValueError, match="There is no training data"):
        trainer().fit(swarm)
    with pytest.raises(RuntimeError, match=r"call Trainer\.fit"):
        swarm.best_module()
    trainer().fit(swarm, loader())
    assert swarm.local_particles == [0, 1]
    with pytest.raises(IndexError, match="local_particles"):
        swarm.particle(2)


def test_a_fault_in_the_users_step_comes_out_as_it_is():
    class Faulty(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 1 / (3 - batch_idx)

    with pytest.raises(ZeroDivisionError):
        trainer().fit(SwarmModule(built(Faulty), 2), loader(), val_loader())


def test_a_callback_cannot_silently_miss_the_particles():
    class Mixes(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            batch[0].mul_(2)

    model = built(Net)
    with pytest.raises(RuntimeError, match=r"Mixes edited the batch.*use batches='shared'"):
        trainer(callbacks=[Mixes()]).fit(SwarmModule(model, 2), loader(shuffle=True))


def test_a_bad_range_is_refused():
    with pytest.raises(ValueError, match="use Uniform for a range that includes 0"):
        LogUniform(0, 1)
