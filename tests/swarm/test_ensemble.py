"""An ensemble is cut, weighted, evaluated by a Trainer and exported."""

import copy
import io

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_particles import SwarmModule
from lightning_particles.swarm.ensemble import Ensemble
from lightning_particles.swarm.greedy import select
from tests.support.basics import Net, assert_same, built, loader, tensors, trainer, val_loader, val_loss

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = tensors(20, 1)


class Point(L.LightningModule):
    """Predicts a constant, which should be 0."""

    def __init__(self):
        super().__init__()
        self.at = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.at.expand(len(x))

    def training_step(self, batch, batch_idx):
        return 0 * self.at

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch[0]).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Named(Net):
    def forward(self, x, scale=None):
        logits = super().forward(x.mul_(2))
        return {"logits": logits, "pair": (logits.softmax(-1), logits.sum(-1))}


def at_places(module, index):
    module.at.data.fill_([1.0, -3.0, 10.0][index])


def points(fit=None, **options):
    swarm = SwarmModule(Point(), 3, islands=3, rule=None, init=at_places, **options)
    (fit or trainer(max_steps=1)).fit(swarm, loader(), val_loader())
    return swarm


def three(kind=Net, **options):
    torch.manual_seed(0)
    return Ensemble([kind().eval() for _ in range(3)], **options)


def test_size_keeps_the_fittest():
    swarm = points()
    assert [each.at.item() for each in swarm.ensemble(size=2).members] == [1, -3]
    assert swarm.ensemble(size=2)(X)[0] == -1 and len(swarm.ensemble(size=9).members) == 3


def test_greedy_weights_cancel_the_errors(lines):
    swarm = points()
    random = torch.get_rng_state()
    ensemble = swarm.ensemble(weights="greedy")
    assert ensemble.weights == [0.75, 0.25, 0] and ensemble(X)[0] == 0 and torch.equal(random, torch.get_rng_state())
    median = swarm.ensemble(lambda outputs: torch.stack(outputs).median(0).values, weights="greedy")
    assert median(X)[0] == 1


def test_greedy_weights_follow_a_function_that_is_maximised():
    swarm = points(fitness=lambda module, batch: -(module(batch[0]) - 5.5).abs().mean(), mode="max")
    assert swarm.ensemble(size=2, weights="greedy")(X)[0] == 5.5


def test_greedy_weights_are_no_worse_than_equal_ones():
    assert select(lambda counts: 0.0 if counts == (1, 1, 1) else 1.0 + counts[1] + counts[2], 3) == (1, 1, 1)


def test_a_loaded_swarm_asks_for_the_data_to_weigh_on():
    points(fit := trainer(max_steps=1))
    fit.save_checkpoint("swarm.ckpt")
    loaded = SwarmModule.load_from_checkpoint("swarm.ckpt", model=Point())
    with pytest.raises(ValueError, match="data=val_loader"):
        loaded.ensemble(weights="greedy")
    assert loaded.ensemble(weights="greedy", data=val_loader()).weights == [0.75, 0.25, 0]


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 1.5}, {"weights": "best"}])
def test_wrong_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        SwarmModule(Point()).ensemble(**options)


def test_a_trainer_runs_the_models_steps_on_the_ensembles_output():
    class Measured(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = MulticlassAccuracy(3, average="micro")
            self.register_forward_hook(lambda module, inputs, output: 2 * output)

        def test_step(self, batch):
            self.accuracy(self(batch[0]), batch[1])
            self.log("accuracy", self.accuracy)

        def on_test_epoch_end(self):
            self.log_dict({"again": self.accuracy.compute()})

    ensemble = three(Measured, counts=[1, 2, 1])
    outputs = [each(X) for each in ensemble.members]
    expected = (outputs[0] + 2 * outputs[1] + outputs[2]) / 4
    accuracy = float((expected.argmax(1) == Y).float().mean())
    (validated,) = trainer().validate(ensemble, val_loader(), verbose=False)
    assert validated["val_loss"] == pytest.approx(float(F.cross_entropy(expected, Y)), rel=1e-5)
    (used := trainer()).test(ensemble.members[0], val_loader(), verbose=False)
    assert used.test(ensemble, val_loader(), verbose=False) == [
        pytest.approx(dict.fromkeys(("accuracy", "again"), accuracy))
    ]
    assert_same(torch.cat(trainer().predict(ensemble, val_loader())), expected.detach(), exact=False)
    assert_same(ensemble.members[0](X), outputs[0])


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda self, batch: self.head(self.body(batch[0])).mean(), "never calls forward"),
        (lambda self, batch: self(batch[0]).mean() + self.body(batch[0]).mean(), r"runs self\.body\.0 outside"),
    ],
)
def test_a_step_that_would_show_one_member_is_refused(loss, words):
    with pytest.raises(ValueError, match=words):
        trainer().test(three(type("Own", (Net,), {"loss": loss})), val_loader())


def test_it_exports_with_a_free_batch_size_and_compiles():
    ensemble = three(Named, counts=[1, 2, 0])
    file = io.BytesIO()
    torch.save(copy.deepcopy(ensemble), file)
    ensemble = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    rows = {0: torch.export.Dim("rows")}
    for shapes, strict in (((rows,), False), ({"x": rows}, True)):
        program = torch.export.export(ensemble, (X.clone(),), dynamic_shapes=shapes, strict=strict)
        assert_same(program.module()(X[:3].clone()), ensemble(X[:3]), exact=False)
    assert_same(torch.compile(ensemble, fullgraph=True, backend="eager")(X), ensemble(X), exact=False)


@pytest.mark.long
def test_it_exports_to_onnx():
    import onnxruntime

    swarm = SwarmModule(built(Net), 2, islands=2, seed=0)
    trainer(max_steps=2).fit(swarm, loader(shuffle=True), val_loader())
    ensemble = swarm.ensemble(weights="greedy")
    assert val_loss(ensemble) <= min(swarm.best_fitness, val_loss(swarm.ensemble())) + 1e-6
    torch.onnx.export(swarm.ensemble(), (X,), "mean.onnx", dynamic_shapes={"x": {0: "rows"}}, verbose=False)
    session = onnxruntime.InferenceSession("mean.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": X[:3].numpy()})[0], swarm.ensemble()(X[:3]).detach(), atol=1e-6)
