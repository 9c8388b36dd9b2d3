"""`pytorch_lightning` gives the bits that `lightning.pytorch` gives."""

import os
import re
import runpy
from pathlib import Path

import lightning.pytorch as new
import numpy as np
import pytest
import pytorch_lightning as old

from lightning_particles import ParticleDDPStrategy, SwarmModule, SwarmMonitor, load_best
from lightning_particles.data.generators import Generators
from lightning_particles.runtime import lightning
from tests.callbacks.events import Events
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, val_loader
from tests.support.ranks import succeeding

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 2}


def model_of(package):
    members = {name: each for name, each in vars(Net).items() if not name.startswith("__")}

    def __init__(self):
        package.LightningModule.__init__(self)
        source = Noisy()
        self.body, self.head, self.epochs = source.body, source.head, 0

    def training_step(self, batch, batch_idx):
        return Net.training_step(self, batch["a"], batch_idx) + self.epochs * self.loss(batch["b"])

    def on_train_epoch_end(self):
        self.epochs += 1

    own = {each.__name__: each for each in (__init__, training_step, on_train_epoch_end)}
    return type("Model", (package.LightningModule,), members | own)


def outcome(name, trainer_name=None):
    package, model = {"old": old, "new": new}[trainer_name or name], model_of({"old": old, "new": new}[name])
    folder = f"{name}-{trainer_name}-{os.environ.get('TEST_RANKS')}"

    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return package.utilities.CombinedLoader({"a": loader(shuffle=True), "b": loader(24, 2)}, "min_size")

        def val_dataloader(self):
            return val_loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else [2 * batch[0], batch[1]]

    def trainer(epochs):
        saver = package.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        callbacks = [saver, package.callbacks.EarlyStopping("val_loss"), SwarmMonitor()]
        ranks = {"strategy": "particle_ddp", "devices": 2} if "TEST_RANKS" in os.environ else {"devices": 1}
        logger = package.loggers.TensorBoardLogger(folder, "", "")
        return package.Trainer(max_epochs=epochs, callbacks=callbacks, logger=logger, **ranks, **QUIET)

    swarm = SwarmModule(built(model), 3, every_n_steps=2, execution="loop", seed=0)
    trainer(1).fit(swarm, Data())
    (run := trainer(3)).fit(swarm, Data(), ckpt_path=f"{folder}/epoch=0.ckpt")
    best = load_best(f"{folder}/epoch=2.ckpt", model())
    assert isinstance(swarm.best_module(), model) and swarm.particle(swarm.local_particles[0]).epochs == 3
    scores = run.test(swarm, val_loader(), verbose=False)
    pictures = sorted(Events(folder).images) if run.is_global_zero else None
    return {index: dict(each) for index, each in particles(swarm).items()}, dict(best.state_dict()), scores, pictures


def test_its_modules_data_trainer_callbacks_and_loggers_give_the_same_bits():
    expected = outcome("new")
    assert expected[-1]
    assert_same(outcome("old"), expected)
    assert_same(outcome("old", "new"), expected)


def test_particle_ddp_is_registered_there_too():
    expected, (first, second) = outcome("new"), succeeding(2, outcome, "old")
    assert_same([first[0] | second[0], *first[1:]], expected)
    assert isinstance(old.Trainer(strategy=ParticleDDPStrategy(), devices=2, **QUIET).strategy, ParticleDDPStrategy)


def test_a_swarm_goes_from_one_trainer_to_the_other_and_stays_vectorized():
    swarm, data = SwarmModule(built(model_of(old)), 2), {"a": loader(), "b": loader()}
    for package in (old, new):
        package.Trainer(max_epochs=1, accumulate_grad_batches=2, devices=1, **QUIET).fit(swarm, data)
    assert swarm.vectorized and swarm.particle(0).epochs == 2


def test_mixing_them_says_which_import_to_change():
    with pytest.raises(TypeError, match=r"Net comes from lightning.pytorch.*`from lightning.pytorch import Trainer`"):
        old.Trainer(devices=1, **QUIET).fit(SwarmModule(Net()), loader())
    with pytest.raises(TypeError, match="`from pytorch_lightning import Trainer`"):
        new.Trainer(devices=1, **QUIET).fit(SwarmModule(Net()), old.LightningDataModule.from_datasets(loader().dataset))
    with pytest.raises(ValueError, match="LearningRateFinder tries rates on a single model"):
        callbacks = [old.callbacks.LearningRateFinder()]
        old.Trainer(devices=1, callbacks=callbacks, max_epochs=2, **QUIET).fit(SwarmModule(model_of(old)()), loader())


@pytest.mark.parametrize("package", [new, old], ids=["new", "old"])
def test_a_data_sets_generators_do_not_include_those_behind_its_trainer(package):
    data, callback = package.LightningDataModule(), package.Callback()
    data.rng, callback.rng = np.random.default_rng(1), np.random.default_rng(2)
    data.trainer = package.Trainer(devices=1, callbacks=[callback], **QUIET)
    with Generators(data).keyed(0):
        assert data.rng.random() != np.random.default_rng(1).random()
        assert callback.rng.random() == np.random.default_rng(2).random()


def test_a_private_name_that_a_newer_lightning_lacks_gets_one_line():
    run = new.Trainer(devices=1, **QUIET)
    del run.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(RuntimeError, match=r"^Lightning .* no longer has Trainer.*_batches_that_stepped.*<2.7'.$"):
        run.fit(SwarmModule(Net()), loader())


def test_a_private_name_that_is_needed_before_any_trainer_gets_its_line_on_import(monkeypatch):
    monkeypatch.delattr(new.core.optimizer.LightningOptimizer, "_to_lightning_optimizer")
    with pytest.raises(ImportError, match=r"^Lightning .* no longer has LightningOptimizer._to_lightning_optimizer,"):
        runpy.run_path(lightning.__file__)


def test_every_private_name_is_checked():
    used = set(re.findall(r"\w\.(_[a-z]\w+)", Path(lightning.__file__).read_text()))
    checked = {part for path in lightning._PRIVATE_PATHS for part in path.split(".")}
    assert not used - checked.union(*lightning._PRIVATE_NAMES.values())
