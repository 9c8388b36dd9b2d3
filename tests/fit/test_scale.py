"""What is done once for a whole population gives what doing it for each particle would."""

import gc
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from lightning_particles import SwarmModule
from lightning_particles.particles import ParamConfig, Species, copying
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import Role
from lightning_particles.population.start import scatter
from lightning_particles.population.storage import Storage, named_tensors, parameters_by_name
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import configured_optimizers
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.vectorized import Vectorized
from tests.support.basics import Net, loader, val_loader
from tests.support.ranks import trainer


def test_copies_from_one_survey_share_nothing_and_keep_their_aliases(monkeypatch):
    layer = nn.Linear(2, 2)
    layer.seen = layer.alias = {}
    layer.total = lambda: layer.weight.sum()
    surveys, survey = [], copying.Ownership
    monkeypatch.setattr(copying, "Ownership", lambda *args: surveys.append(args) or survey(*args))
    storage = Storage(layer, {}, [1] * 3)
    storage.stacked["weight"].copy_(torch.arange(3.0).view(3, 1, 1))
    assert len(surveys) == 1
    assert [each.total().item() for each in storage.modules] == [0, 4, 8]
    assert all(each.seen is each.alias for each in storage.modules)
    assert len({id(each.seen) for each in (layer, *storage.modules)}) == 4
    storage.modules[1].register_forward_hook(lambda *_: torch.tensor(7.0))
    assert [each(torch.ones(2)).dim() for each in (layer, *storage.modules)] == [1, 1, 0, 1]


@pytest.mark.parametrize("apart", [False, True])
def test_the_noise_and_the_zeros_of_the_start_are_each_particles_own(apart):
    layer = nn.Linear(4, 4, bias=False)
    storage = Storage(layer, {"weight": Role.OWN}, [1] * 4)
    weights = storage.stacked["weight"]
    for row in range(4):
        weights[row] *= 10 ** (row * apart)
        weights[row, row * apart] = 0
    before = weights.clone()
    scatter(
        storage, Species(["weight"], [layer.weight.shape], [ParamConfig()]), "perturb", range(4), {0}, {"weight"}, 5
    )
    for row in range(1, 4):
        free = before[row] != 0
        noise = torch.randn(4, 4, generator=torch.Generator().manual_seed(derive(5, "init", row)))
        torch.testing.assert_close(weights[row], before[row] + free * noise * 0.1 * before[row][free].std(correction=0))


def test_the_quick_lists_of_tensors_are_pytorchs():
    class Hides(nn.Sequential):
        def named_parameters(self, *args, **kwargs):
            return list(super().named_parameters(*args, **kwargs))[1:]

    first, tied, norm = nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)
    tied.weight = first.weight
    for module in (norm, nn.Sequential(first, nn.Sequential(norm, tied), first), Hides(first, norm)):
        assert list(parameters_by_name(module).items()) == list(module.named_parameters())
        assert list(named_tensors(module)) == [*module.named_parameters(), *module.named_buffers()]


def test_an_ordinary_fit_stacks_its_optimizers_once(monkeypatch):
    builds, build = [], Vectorized.__init__
    monkeypatch.setattr(Vectorized, "__init__", lambda self, group: builds.append(len(group)) or build(self, group))
    trainer(max_steps=3).fit(SwarmModule(Net(), 7), loader(), val_loader())
    assert builds.count(7) == 1
    assert gc.isenabled()


@pytest.mark.parametrize("enabled", [False, True])
def test_the_collector_is_put_back_as_it_was_even_after_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError, match="False"), paused_collector():
            raise KeyError(gc.isenabled())
        assert gc.isenabled() is enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("frozen", [False, True])
def test_many_new_objects_become_old_unless_the_user_has_frozen_some(frozen):
    gc.freeze() if frozen else gc.unfreeze()
    try:
        with paused_collector():
            made = [[] for _ in range(200_000)]
        assert bool(gc.get_freeze_count()) is frozen
        assert frozen or any(each is made for each in gc.get_objects(2))
    finally:
        gc.freeze()  # as conftest.py did


def test_each_particle_configures_its_optimizers_once_and_lightning_checks_them():
    class Counts(Net):
        calls = 0

        def configure_optimizers(self):
            self.calls += 1
            return super().configure_optimizers() if self.calls < 3 else "no optimizer"

    first, second = Counts(), Counts()
    first.trainer = second.trainer = trainer()
    for module in (first, second, first, second):
        (optimizer,), schedulers = configured_optimizers(module)
        assert optimizer.param_groups[0]["params"][-1] is module.head.bias and not schedulers
    assert first.calls == second.calls == 2 and "configure_optimizers" not in vars(first)
    with pytest.raises(Exception, match="Unknown configuration for model optimizers"):
        configured_optimizers(first)


@pytest.mark.parametrize("copy", [False, True])
def test_on_cpu_reaches_into_every_container(copy):
    pair, weight = namedtuple("pair", "number tensor"), nn.Parameter(torch.ones(2))
    tree = {"a": [(OrderedDict(b=[pair(np.float64(2), weight)]), weight, np.int8(3))]}
    ((ordered, tensor, number),) = on_cpu(tree, copy)["a"]
    (inner,) = ordered["b"]
    assert [type(each) for each in (ordered, inner, inner.number, number)] == [OrderedDict, pair, float, int]
    for each in (tensor, inner.tensor):
        assert not each.requires_grad and (each.data_ptr() != weight.data_ptr()) is copy
