"""`precision="16-mixed"`: each team follows a `GradScaler` of its own, as a plain fit does."""

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import LogUniform, SwarmModule
from tests.support.basics import Manual, Net, assert_same, built, loader, particles, tensors, val_loader
from tests.support.ranks import succeeding, trainer


def mixed(**options):
    """The scale starts too high, and grows soon, so that a fit overflows now and then."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, backoff_factor=0.125, growth_factor=8, growth_interval=3)
    return trainer(plugins=[MixedPrecision("16-mixed", "cpu", scaler)], **{"max_epochs": 3} | options)


def scales(fit):
    fit.save_checkpoint("scales.ckpt")
    saved = torch.load("scales.ckpt")
    if "swarm" not in saved:
        return [(saved["MixedPrecision"]["scale"], saved["MixedPrecision"]["_growth_tracker"])]
    return [each["loss_scale"] for each in saved["swarm"]["population"]["particles"].values() if "team" not in each]


class Hooked(Net):
    """What its hooks see goes into its weights."""

    def on_after_backward(self):
        self.head.bias.grad += self.trainer.precision_plugin.scaler.get_scale() * 1e-2

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad += 1e-2


class Surrounds(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)


class Overflows(Net):
    """Its loss itself is infinite in one batch."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.inf if batch_idx == 3 else 1.0)


CLIPPED = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "max_epochs": 5}


@pytest.mark.parametrize(
    ("kind", "options", "arguments", "vectorized"),
    [
        pytest.param(Net, CLIPPED, {"execution": "loop"}, False, marks=pytest.mark.long),
        (Net, CLIPPED, {"chunk_size": 1}, True),
        (Net, CLIPPED, {"execution": "loop", "team_size": 2}, False),
        (Overflows, {}, {}, True),
        (Manual, {}, {}, False),
        pytest.param(Hooked, {}, {"team_size": 2}, False, marks=pytest.mark.long),
        pytest.param(Surrounds, {}, {"team_size": 2}, False, marks=pytest.mark.long),
        pytest.param(Net, {}, {"execution": "compiled"}, True, marks=pytest.mark.long),
        (Net, {}, {"param_config": {"body.*": {"clone": False, "operational": False}}}, True),
    ],
)
def test_a_team_ends_where_a_plain_fit_ends(kind, options, arguments, vectorized, lines):
    plain = built(kind)
    swarm = SwarmModule(built(kind), 2, rule=None, init="copy", batches="shared", every_n_steps=4, **arguments)
    fits = [mixed(**options), mixed(**options)]
    for fit, model in zip(fits, (plain, swarm), strict=True):
        fit.fit(model, loader(), val_loader())
    steps = int(next(iter(fits[0].optimizers[0].state.values()))["step"])
    assert 3 < steps < fits[0].global_step - 1, "some steps must overflow"
    assert_same(particles(swarm)[1], plain.state_dict(), exact=False, tolerance=2e-3 if vectorized else 1e-6)
    assert set(scales(fits[1])) == set(scales(fits[0])) and swarm.vectorized == vectorized
    assert fits[1].precision_plugin.scaler.is_enabled() and not fits[1].callback_metrics.get("swarm/restarts")
    assert any("16-mixed" in line for line in lines) == (kind is Hooked or arguments.get("execution") == "compiled")


class Weighted(Net):
    def __init__(self, weight=1.0):
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight))

    def training_step(self, batch, batch_idx):
        return self.weight * self.loss(batch)


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_one_particles_overflow_leaves_the_other_alone(execution):
    def init(module, index):
        module.weight.fill_(4096.0**index)

    swarm = SwarmModule(built(Weighted), 2, rule=None, init=init, batches="shared", execution=execution)
    (fit := mixed()).fit(swarm, loader(), val_loader())
    found = scales(fit)
    assert found[0][0] > 64 * found[1][0]
    for index in range(2):
        (fit := mixed()).fit(plain := built(Weighted, 4096.0**index), loader(), val_loader())
        assert_same((particles(swarm)[index], found[index]), (plain.state_dict(), *scales(fit)), False, 2e-3)


def halving(resume=None, execution="loop", **options):
    search = {"lr": LogUniform(3e-3, 3e-2)}
    swarm = SwarmModule(built(Net), 4, search=search, every_n_steps=4, execution=execution, seed=0)
    (fit := mixed(accumulate_grad_batches=2, max_epochs=5, **options)).fit(
        swarm, loader(shuffle=True), val_loader(), ckpt_path=resume
    )
    if options:
        fit.save_checkpoint("last.ckpt")
    return particles(swarm), fit


def halving_on_ranks():
    return halving("last.ckpt")[0]


@pytest.mark.long
def test_scales_pass_through_joins_and_a_resume_on_other_ranks():
    expected, fit = halving()
    assert len(scales(fit)) == 1
    halving(max_steps=5)
    first, second = succeeding(2, halving_on_ranks)
    assert_same(first | second, expected)


def one_on_each_rank():
    L.seed_everything(0, verbose=False)
    swarm = SwarmModule(built(Net), 2, team_size=2, batches="split")
    mixed().fit(swarm, DataLoader(TensorDataset(*tensors(80, 0)), 8), val_loader())
    return next(iter(particles(swarm).values()))


@pytest.mark.long
def test_ddps_buckets_overflow_alike_on_both_ranks():
    first, second = succeeding(2, one_on_each_rank)
    assert_same(first, second)
    assert all(each.isfinite().all() for each in first.values())
    assert not torch.equal(first["head.bias"], built(Net).head.bias)


def test_lbfgs_is_refused():
    class Quasi(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(ValueError, match="LBFGS cannot run"):
        mixed().fit(SwarmModule(built(Quasi), 2), loader(), val_loader())
