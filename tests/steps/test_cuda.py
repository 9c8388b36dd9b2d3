"""The tuned path on a GPU. These skip without one."""

import pytest
import torch

from lightning_particles import LogUniform, SwarmModule
from lightning_particles.runtime import tracing
from tests.support import ranks, zoo
from tests.support.basics import Noisy, assert_same, built, loader, particles, trainer, val_loader, val_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", ["Net", "MetricObjects", "BatchNormConv", "MaskedTransformer", "CarriesState"])
def test_a_particle_ends_where_a_plain_fit_ends(name):
    swarm, plain = SwarmModule(built(zoo.ZOO[name]), 3, rule=None, batches="shared"), built(zoo.ZOO[name])
    for model in (swarm, plain):
        trainer(accelerator="cuda", devices=1).fit(model, loader(), val_loader())
    assert swarm.vectorized == (plain.why is None)
    assert_same(particles(swarm)[0], plain.state_dict(), exact=False, tolerance=2e-3)


def fitted(kind, execution):
    swarm = SwarmModule(built(kind), 3, every_n_steps=4, execution=execution, seed=0)
    trainer(accelerator="cuda", devices=1).fit(swarm, loader(shuffle=True), val_loader())
    return particles(swarm)


def test_a_compiled_step_is_captured_and_gives_the_vectorized_result(lines):
    from torch._dynamo.utils import counters

    if missing := tracing.missing_compiler(torch.device("cuda")):
        pytest.skip(f"needs {missing}")
    counters.clear()
    assert_same(fitted(Noisy, "compiled"), fitted(Noisy, "vectorized"), exact=False, tolerance=2e-3)
    assert not counters["inductor"]["cudagraph_skips"] and not [line for line in lines if "because" in line]


def test_teams_give_the_result_of_the_loop():
    results = []
    for execution in ("vectorized", "loop"):
        swarm = SwarmModule(built(Noisy), 6, team_size=3, every_n_steps=4, execution=execution, seed=0)
        trainer(accelerator="cuda", devices=1).fit(swarm, loader(shuffle=True), val_loader())
        results.append(particles(swarm))
    assert_same(*results, exact=False, tolerance=2e-3)


class SkipsABatch(zoo.PlainSGD):
    def training_step(self, batch, batch_idx):
        return torch.tensor(0.0, requires_grad=True) if batch_idx == 2 else self.loss(batch)


class Flattens(zoo.PlainSGD):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(1, 6, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return super().forward(self.lstm(x[..., None])[0][:, -1])


@pytest.mark.parametrize("kind", [SkipsABatch, Flattens])
def test_code_that_differs_on_a_gpu_gives_the_result_of_the_loop(kind):
    assert_same(fitted(kind, "vectorized"), fitted(kind, "loop"), exact=False, tolerance=2e-3)


def test_a_diverged_particle_trips_no_assert():
    class Binary(zoo.PlainSGD):
        def loss(self, batch):
            return torch.nn.functional.binary_cross_entropy(self(batch[0])[:, 0].sigmoid(), (batch[1] > 0).float())

    swarm = SwarmModule(
        built(Binary), 3, init=lambda module, index: module.head.bias.mul_(1 if index < 2 else torch.nan)
    )
    trainer(accelerator="cuda", devices=1).fit(swarm, loader(), val_loader())
    assert swarm.vectorized and swarm.best_fitness < 1


def run(resume=None, **options):
    swarm = SwarmModule(built(Noisy), 5, every_n_steps=3, search={"lr": LogUniform(3e-3, 3e-2)}, seed=0)
    fit = ranks.trainer(**{"accelerator": "cuda", "devices": 1} | options)
    fit.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    assert swarm.vectorized and val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-4)
    return particles(swarm)


def test_a_swarm_resumes():
    expected = run()
    run(max_steps=7)
    assert_same(run("last.ckpt"), expected, exact=False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_result_of_one():
    first, second = ranks.succeeding(2, run)
    assert_same(first | second, run(), exact=False, tolerance=2e-3)
