"""A model comes back from a swarm's checkpoint the way that its users load models."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_particles import PBT, SwarmModule, load_best
from lightning_particles.cli import main
from tests.support.basics import Net, assert_same, built, loader, particles, trainer, val_loader
from tests.sync.comparing import Ramp, twins
from tests.sync.test_effects import Levels


class Library(Net):
    """Does what libraries do: objects among its arguments, and hooks that rewrite the checkpoint."""

    def __init__(self, width, share, temperature=1.0):
        super().__init__(width)
        self.save_hyperparameters()
        self.temperature, self.backbone, self.counts = temperature, nn.Linear(2, 2), np.zeros(2)

    def on_train_epoch_start(self):
        self.temperature *= 0.5
        self.counts += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["norm"] = checkpoint["state_dict"].pop("backbone.weight").norm()
        checkpoint["counts"], checkpoint["keys"] = self.counts.tolist(), sorted(checkpoint)
        checkpoint["hyper_parameters"]["width"] = int(self.hparams.width)

    def on_load_checkpoint(self, checkpoint):
        self.norm, self.counts = checkpoint["state_dict"].pop("norm"), np.array(checkpoint["counts"])
        checkpoint["state_dict"]["backbone.weight"] = self.backbone.weight


def saved(module, path="swarm.ckpt", *data):
    saver = ModelCheckpoint(".", path.removesuffix(".ckpt"), enable_version_counter=False)
    trainer(callbacks=[saver], enable_checkpointing=True).fit(module, *data or (loader(), val_loader()))
    return module


def test_an_export_loads_as_the_checkpoint_of_a_plain_fit_does():
    saved(built(Library, 5, Fraction(1, 2)), "plain.ckpt", Levels())
    saved(twins(built(Library, 5, Fraction(1, 2))), "swarm.ckpt", Levels())
    main(["export", "swarm.ckpt", "model.ckpt", "--weights_only", "false"])
    ours, theirs = (torch.load(path, weights_only=False) for path in ("model.ckpt", "plain.ckpt"))
    assert_same([dict(ours["state_dict"]), ours["keys"]], [dict(theirs["state_dict"]), theirs["keys"]], exact=False)
    model = Library.load_from_checkpoint("model.ckpt", weights_only=False)
    assert (model.hparams.share, model.temperature, model.counts.tolist()) == (Fraction(1, 2), 0.25, [2, 2])


def test_objects_among_the_arguments_leave_the_file_plain_data(capsys):
    swarm = saved(twins(built(Library, 5, Fraction(1, 2))))
    assert_same(load_best("swarm.ckpt", Library(5, None)).state_dict(), swarm.best_module().state_dict())
    with pytest.raises(SystemExit, match="2"):
        main(["export", "swarm.ckpt", "model.ckpt"])
    assert torch.load("model.ckpt", weights_only=True)["hyper_parameters"] == {"width": 5, "temperature": 0.25}
    assert "['share'] are not plain data; export with --weights_only false" in capsys.readouterr().err


def test_objects_that_training_changed_come_back_from_a_trusted_file():
    class Counts(Library):
        on_save_checkpoint, on_load_checkpoint = Net.on_save_checkpoint, Net.on_load_checkpoint

    saved(twins(Counts(5, 1)))
    assert load_best("swarm.ckpt", Counts(5, 1), weights_only=False).counts.tolist() == [2, 2]
    with pytest.warns(UserWarning, match="self.counts.*weights_only=False"):
        assert load_best("swarm.ckpt", Counts(5, 1)).counts.tolist() == [0, 0]


def test_a_refusal_to_read_objects_names_the_argument(capsys):
    class Stores(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["share"] = Fraction(1, 3)

    swarm = saved(twins(Stores()))
    with pytest.raises(Exception, match="If you trust the file, pass weights_only=False"):
        load_best("swarm.ckpt", Stores())
    with pytest.raises(SystemExit):
        main(["export", "swarm.ckpt", "model.ckpt"])
    assert "--weights_only false" in capsys.readouterr().err
    assert_same(load_best("swarm.ckpt", Stores(), weights_only=False).state_dict(), swarm.best_module().state_dict())


def test_the_models_own_loader_names_the_way():
    class Needs(Net):
        def __init__(self, width):
            super().__init__(width)
            self.save_hyperparameters()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = "kept"

        def on_load_checkpoint(self, checkpoint):
            self.note = checkpoint["note"]

    saved(twins(Needs(5)))
    with pytest.raises(RuntimeError, match=r"load_best.*export"):
        Needs.load_from_checkpoint("swarm.ckpt")


def test_a_config_given_for_the_resume_applies_and_one_that_a_callback_set_stays():
    class Tags(Ramp):
        def on_train_epoch_end(self):
            swarm.set_param_config(name="w", note="later")

    def resumed(**config):
        trainer(max_epochs=4).fit(again := twins(Ramp(), param_config={"w": config}), loader(), ckpt_path="swarm.ckpt")
        return again.particle(0).w.item(), again.species["model"].configs[0].note

    saved(swarm := twins(Tags(), param_config={"w": {"note": "first"}}))
    assert resumed(note="first") == (pytest.approx(2.0), "later")
    assert resumed(note="new", bounds=(0, 1.25)) == (1.25, "new")
    with pytest.raises(ValueError, match="'w' is stored otherwise than in the checkpoint"):
        resumed(operational=False, clone=False)


def test_a_large_population_is_stored_by_columns_and_resumes_exactly():
    def fit(steps, **options):
        swarm = SwarmModule(
            {"many": built(Net, 2), "few": built(Net, 3)}, {"many": 65, "few": 2}, every_n_steps=2, seed=0
        )
        (run := trainer(max_steps=steps)).fit(swarm, loader(shuffle=True), **options)
        run.save_checkpoint(f"{steps}.ckpt")
        return {index: dict(each) for index, each in particles(swarm).items()}

    fit(3)
    assert list(torch.load("3.ckpt", weights_only=True)["swarm"]["population"]["particles"]) == [65, 66]
    assert_same(fit(5, ckpt_path="3.ckpt"), fit(5))


def test_a_restart_does_not_share_an_object_that_a_hook_saved():
    class Keeps(Ramp):
        def __init__(self):
            super().__init__()
            self.steps = tm.SumMetric()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.steps.update(1)
            counts.append(int(self.steps.compute()))

        def on_save_checkpoint(self, checkpoint):
            checkpoint["steps"] = self.steps

        def on_load_checkpoint(self, checkpoint):
            self.steps = checkpoint["steps"]

    counts = []
    trainer(max_steps=4).fit(SwarmModule(Keeps(), 3, rule=PBT(1.0), every_n_steps=2), loader())
    assert counts == [step for step in (1, 2, 3, 4) for _ in range(3)]
