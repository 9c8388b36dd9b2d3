"""A fit leaves other libraries as it found them."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import jsonargparse
import pytest
import torch
import torch.nn.functional as F
from lightning_utilities.core import rank_zero
from torch._dynamo import eval_frame
from torch.utils.data import DataLoader

from lightning_particles import SwarmModule
from lightning_particles.runtime import patches
from tests.support import zoo
from tests.support.basics import Net, built, loader, trainer, val_loader

LIBRARIES = {"builtins", "torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities"}


def attributes():
    """Every function in the libraries' modules, not only those known to be patched, and the other known targets."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES]
    found = {
        (id(owner), name): value
        for owner in (*modules, torch.Tensor, jsonargparse.Path)
        for name, value in list(vars(owner).items())
        if callable(value)
    }
    return found | {"stance": eval_frame._stance, "rank": rank_zero.rank_zero_only.rank, "log": rank_zero.log}


def changed_since(before):
    now = attributes()
    # A module may import more over time, but these two only ever gain an attribute from a patch.
    added = {key for key in now.keys() - before.keys() if key[0] in (id(torch.Tensor), id(torch._VF))}
    return added | {key for key, value in before.items() if now.get(key) is not value}


class DropsAndMeasures(zoo.MetricObjects):
    fails = False

    def forward(self, x):
        return super().forward(F.dropout(x, 0.1, self.training))

    def training_step(self, batch, batch_idx):
        if self.fails and batch_idx == 2:
            raise RuntimeError("on purpose")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("execution", ["loop", "vectorized"])
def test_a_fit_leaves_nothing_patched(execution, fails):
    model, run = built(DropsAndMeasures), trainer(max_epochs=1)
    model.fails = fails
    swarm = SwarmModule(model, 3, every_n_steps=2, execution=execution, seed=0)
    before = attributes()
    with pytest.raises(RuntimeError, match="on purpose") if fails else nullcontext():
        run.fit(swarm, loader(), val_loader())
    assert run.global_step == (2 if fails else 5)
    assert not changed_since(before)


@pytest.mark.parametrize(
    ("patch", "arguments", "count"),
    [
        (patches.alone, [SimpleNamespace(world_size=2)], 1),
        (patches.world_of_one, [], 2),
        (patches.as_rank_zero, [False], 1),
        (patches.uncompiled, [], 1),
        (patches.dropout_replaced, [dict.fromkeys(patches.DROPOUT_KERNELS, print), print], 9),
        (patches.metric_kernels_replaced, [print] * 4, 7),
        (patches.files_read_by, [print], 1),
    ],
)
def test_a_block_replaces_its_targets_and_puts_them_back_when_it_raises(patch, arguments, count):
    before = attributes()
    with pytest.raises(InterruptedError), patch(*arguments):
        assert len(changed_since(before)) == count  # a target that a library has renamed would be missing
        raise InterruptedError
    assert not changed_since(before)


def test_compiled_code_can_be_made_to_run_eagerly():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with patches.uncompiled():
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1


def test_an_error_about_the_data_leaves_the_loader_class_as_it_was():
    before = DataLoader.__init__
    with pytest.raises(ValueError, match="folds"):
        trainer().fit(SwarmModule(Net(), 2, folds=5), loader(3))
    assert DataLoader.__init__ is before
