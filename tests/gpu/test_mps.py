"""What differs on Apple's GPUs. These skip without one."""

import pytest
import torch

from lightning_particles import SwarmModule
from tests.support.basics import Bowl, assert_same, particles, trainer

pytestmark = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")


def on_a_plateau(steps, resume=None):
    swarm = SwarmModule(Bowl(), 4, gradient=False, fitness=lambda module, batch: module.x.sum() * 0, seed=0)
    (fit := trainer(accelerator="mps", devices=1, max_steps=steps)).fit(swarm, ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    return particles(swarm)


def test_a_fit_that_met_a_plateau_resumes_though_the_rule_counts_in_float64():
    expected = on_a_plateau(6)
    on_a_plateau(3)
    assert_same(on_a_plateau(6, "last.ckpt"), expected)
