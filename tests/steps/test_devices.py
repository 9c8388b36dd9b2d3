"""What would go wrong on a GPU, shown by the kernels that a CPU is given."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_particles import SwarmModule, Uniform
from lightning_particles.runtime.pytorch import TorchDispatchMode
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader

aten = torch.ops.aten


class Kernels(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._watch(func.overloadpacket, args)
        return func(*args, **kwargs or {})


ASSERTING = {
    aten.binary_cross_entropy: lambda logits: nn.BCELoss()(logits.sigmoid(), logits.detach().sigmoid().round()),
    aten.multinomial: lambda logits: logits.softmax(1).multinomial(1).float().mean(),
    aten.bernoulli: lambda logits: torch.bernoulli(logits.detach().sigmoid()).mean(),
    aten.poisson: lambda logits: torch.poisson(logits.detach().exp()).mean(),
}


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize("kernel", ASSERTING, ids=str)
def test_a_diverged_particle_reaches_no_kernel_that_asserts_and_counts_as_dead(kernel, execution):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.sign = nn.Buffer(torch.ones(()))

        def loss(self, batch):  # its weights stay finite
            return super().loss(batch) + ASSERTING[kernel](self(batch[0]).detach() * self.sign.sqrt()).nan_to_num()

    def diverge(module, index):
        module.sign.fill_(-1 if index == 1 else 1)

    seen = []
    swarm = SwarmModule(built(Model), 3, rule=None, init=diverge, every_n_steps=2, execution=execution, seed=0)
    with Kernels(lambda func, args: seen.extend([bool(args[0].isfinite().all())] if func is kernel else [])):
        (run := trainer(max_steps=2, limit_val_batches=0)).fit(swarm, loader())
    assert seen and all(seen) and run.callback_metrics["swarm/restarts"] == 1


def test_the_stand_in_for_binary_cross_entropy_changes_no_bit():
    class Model(Net):
        def loss(self, batch):
            return F.binary_cross_entropy(self(batch[0])[:, 0].sigmoid(), (batch[1] > 0).float())

    swarm, plain = (
        SwarmModule(built(Model), 2, rule=None, init="copy", batches="shared", execution="loop"),
        built(Model),
    )
    for model in (swarm, plain):
        trainer(max_epochs=1).fit(model, loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()))


def test_rounding_that_differs_between_calls_is_no_dependence(recwarn):
    calls = itertools.count()

    def jittery(module, batch):
        return module.loss(batch) * (1 + 2e-7 * (next(calls) % 2))

    swarm = SwarmModule(Noisy(), 2, fitness=jittery, search={"body.3.p": Uniform(0, 0.5)}, seed=0)
    trainer(max_steps=1).fit(swarm, loader(), val_loader())
    assert not [each for each in recwarn if "depends directly" in str(each.message)]
