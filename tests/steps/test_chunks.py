"""Chunks change a result only by rounding."""

import pytest
import torch
from torch import nn

from lightning_particles import LogUniform, SwarmModule
from lightning_particles.population import memory
from lightning_particles.steps import execution
from lightning_particles.vmap.call import BatchedModule
from tests.support import zoo
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader


@pytest.fixture
def sizes(monkeypatch):
    """How many rows each call under vmap had."""
    found, build = [], BatchedModule.__init__
    monkeypatch.setattr(
        BatchedModule,
        "__init__",
        lambda self, module, size, *rest: found.append(size) or build(self, module, size, *rest),
    )
    return found


class RefusedByTheLast(Net):
    """Only the last chunk meets what vmap cannot follow, when the others have already stepped."""

    def __init__(self):
        super().__init__()
        self.late = nn.Buffer(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * loss.item() if batch_idx == 2 and self.late > 0 else loss


def mark_the_last(module, index):
    module.head.weight.mul_(1 + index / 5)
    if hasattr(module, "late"):
        module.late.fill_(index == 4)


SHARED = {"param_config": {"head.bias": {"operational": False, "clone": False}}}


def fitted(kind, accumulate=1, **options):
    search = {"lr": LogUniform(5e-3, 5e-2)}
    swarm = SwarmModule(built(kind), 5, every_n_steps=3, search=search, init=mark_the_last, seed=0, **options)
    (run := trainer(accumulate_grad_batches=accumulate, gradient_clip_val=1)).fit(
        swarm, loader(shuffle=True), val_loader()
    )
    return [dict(each) for each in particles(swarm).values()], dict(run.callback_metrics), swarm.vectorized


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Noisy, SHARED),
        (zoo.MetricObjects, {"accumulate": 2}),
        (zoo.OneCycle, {}),
        (zoo.DictAndNone, {}),
        (RefusedByTheLast, {}),
    ],
)
def test_chunks_give_the_result_of_the_whole(kind, options, sizes):
    found = fitted(kind, chunk_size=2, **options)
    assert max(sizes) == 2
    assert_same(found, fitted(kind, **options), exact=False)
    assert max(sizes) == 5 and found[2] == (kind is not RefusedByTheLast)


def test_the_size_follows_the_free_memory(monkeypatch, sizes):
    class Wide(Net):
        def forward(self, x):
            return super().forward(x.unsqueeze(0).expand(2000, -1, -1).contiguous()).mean(0)

    # One particle's step holds a few tensors of 2,000 x 8 x 7 floats, which are 0.45 MB each.
    monkeypatch.setattr(memory, "available_bytes", lambda device: 16_000_000)
    trainer(max_steps=2).fit(swarm := SwarmModule(Wide(), 32), loader())
    assert swarm.vectorized and 2 < max(sizes) < 16


def test_activations_that_fill_a_cpu_are_looped_over_unless_the_user_decides(lines):
    class Large(Net):
        def forward(self, x):
            return super().forward(x) + torch.zeros(1 << 22).sum()

    for options in ({}, {"chunk_size": 2}, {"execution": "vectorized"}):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(execution, "_FILLS_A_CPU", 1 << 22)
            trainer(max_steps=1).fit(swarm := SwarmModule(Large(), 2, rule=None, **options), loader())
        assert swarm.vectorized == bool(options)
    assert sum("gains nothing on a CPU" in line for line in lines) == 1


def test_a_bad_size_is_refused():
    with pytest.raises(ValueError, match="chunk_size=0 is too few"):
        SwarmModule(Net(), chunk_size=0)
