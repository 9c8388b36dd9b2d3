"""A checkpoint gives back the model that was saved, or says why it cannot."""

import errno
import resource
import signal
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_particles import SwarmModule, load_best
from lightning_particles.cli import main
from tests.support.basics import Net, assert_same, built, loader, tensors, trainer, val_loader
from tests.support.tunable import Usual
from tests.swarm.test_ensemble import points

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|NumPy)")
X = tensors(5, 3)[0]


class Unsaved(Net):
    def __init__(self, width=7, activation="tanh", doubled=1):
        super().__init__(width)
        self.activation, self.doubled = activation, 2 * doubled

    def forward(self, x):
        return getattr(torch, self.activation)(super().forward(x)) * self.doubled


class Layered(Net):
    def __init__(self, activation=nn.Tanh, make=torch.optim.SGD):
        super().__init__()
        self.save_hyperparameters()
        self.body[1] = activation()


def saved(model, **options):
    (fit := trainer(max_steps=2)).fit(swarm := SwarmModule(model, 2, seed=0, **options), loader(), val_loader())
    fit.save_checkpoint("swarm.ckpt")
    return swarm.best_module()


def both_ways(model, **options):
    swarm = partial(SwarmModule.load_from_checkpoint, "swarm.ckpt", model=model, **options)
    return lambda: load_best("swarm.ckpt", model, **options).eval(), lambda: swarm().best_module()


@pytest.mark.parametrize("search", [None, {"hidden": [3, 5]}])
def test_a_class_gets_the_saved_arguments(search):
    best = saved(built(Usual, hidden=4, activation="ReLU", depth=2), search=search)
    for load in (*both_ways(Usual), *both_ways(partial(Usual, depth=2))):
        assert_same(load()(X), best(X))


def test_an_instance_with_other_arguments_is_warned_of():
    saved(built(Usual, activation="ReLU"))
    for load in both_ways(Usual()):
        with pytest.warns(UserWarning, match="had activation='ReLU', but yours has 'Tanh'"):
            load()


def test_an_argument_that_is_only_an_attribute_is_found_by_building():
    best = saved(Unsaved(activation="relu"), execution="loop")
    for load in both_ways(Unsaved):
        assert_same(load()(X), best(X))
    saved(Unsaved(doubled=3))
    for load in both_ways(Unsaved):
        with pytest.raises(ValueError, match=r"doubled=6.*pass an instance"):
            load()


def test_an_argument_that_is_an_object_needs_trust(capsys):
    best = saved(Layered(nn.ReLU))
    for load in both_ways(Layered):
        with pytest.raises(ValueError, match=r"body\.1 was ReLU.*weights_only=False"):
            load()
    for load in both_ways(Layered, weights_only=False):
        assert_same(load()(X), best(X))
    with pytest.raises(SystemExit, match="2"):
        main(["export", "swarm.ckpt", "model.ckpt"])
    assert "lacks ['activation']" in capsys.readouterr().err
    saved(Layered())
    main(["export", "swarm.ckpt", "model.ckpt"])


def test_an_export_has_a_searched_width_that_the_model_does_not_save():
    best = saved(Net, search={"width": [3, 5]})
    main(["export", "swarm.ckpt", "model.ckpt"])
    assert_same(Net.load_from_checkpoint("model.ckpt")(X), best(X))


def test_on_load_checkpoint_gets_the_progress_of_the_file():
    seen = set()

    class Resuming(Net):
        def on_load_checkpoint(self, checkpoint):
            seen.add(checkpoint["global_step"])

    saved(Resuming(), rule=None)
    seen.clear()
    SwarmModule.load_from_checkpoint("swarm.ckpt", model=Resuming())
    trainer(max_steps=3).fit(SwarmModule(Resuming(), 2, rule=None), loader(), val_loader(), ckpt_path="swarm.ckpt")
    assert seen == {2}


@pytest.mark.parametrize("part", ["data.pkl", "data/0"])
def test_a_zeroed_block_is_called_damage(part):
    saved(built(Net))
    with zipfile.ZipFile("swarm.ckpt") as archive:
        block = archive.read(next(name for name in archive.namelist() if name.endswith(part)))[16:48]
    Path("swarm.ckpt").write_bytes(Path("swarm.ckpt").read_bytes().replace(block, bytes(32), 1))
    with pytest.raises(ValueError, match="damaged"):
        load_best("swarm.ckpt", Net())


def test_a_full_disk_is_an_oserror():
    points(fit := trainer(max_steps=1))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            fit.save_checkpoint("swarm.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG and not list(Path().glob("*swarm.ckpt*"))


def test_a_path_may_begin_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    swarm = points(fit := trainer(max_steps=1))
    fit.save_checkpoint("~/swarm.ckpt")
    main(["export", "~/swarm.ckpt", "~/model.ckpt"])
    assert load_best("~/swarm.ckpt", type(swarm.model)).at == 1 and (tmp_path / "home/model.ckpt").exists()


def test_a_swarm_is_traced_as_its_best():
    assert points().to_torchscript(method="trace", example_inputs=X)(X).tolist() == [1] * 5


def test_after_a_forked_fit_the_launcher_has_the_history_the_data_and_the_real_error():
    class Fails(Net):
        def on_train_epoch_end(self):
            raise ArithmeticError("the model's own")

    forked = partial(trainer, strategy="particle_ddp_notebook", devices=2, max_steps=1)
    swarm = points(fit := forked())
    assert swarm.history == points().history and swarm.ensemble(weights="greedy").weights == [0.75, 0.25, 0]
    fit.save_checkpoint("after.ckpt")
    assert load_best("after.ckpt", type(swarm.model)).at == 1
    with pytest.raises(Exception, match="the model's own"):
        forked(callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True).fit(SwarmModule(Fails(), 2), loader())
    assert not Path("on_exception.ckpt").exists()
