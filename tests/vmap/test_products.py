"""The products of oneDNN, on any processor that has it and at any size, against float64."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_particles import SwarmModule
from lightning_particles.vmap import products
from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.reasons import Refused
from tests.support.basics import Net, assert_same, built, loader, particles, trainer

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    made, kernel = [], products.onednn_linear
    monkeypatch.setattr(products, "_MKL_IS_SLOW", True)
    monkeypatch.setattr(products, "_FEWEST", 1)
    monkeypatch.setattr(products, "onednn_linear", lambda *args: made.append(1) or kernel(*args))
    return made


def together(function, stacks):
    return BatchedModule(nn.Module(), 3, list, torch.device("cpu")).call(function, stacks, {}, int)[0]


def with_two_derivatives(result, leaves):
    first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
    return [result, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)]


@pytest.mark.parametrize("own", [each for each in product([True, False], repeat=3) if any(each[:2])])
@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8)])
def test_a_linear_layer_and_its_derivatives(own, shape, calls):
    def layer(x, weight, bias):
        return F.linear(x[..., ::2], weight.mT, bias).relu_()

    def arguments(leaves, rows):
        rows = iter(rows)
        return [next(rows) if mine else leaf for mine, leaf in zip(own, leaves, strict=True)]

    def stacks(leaves):
        return [leaf for mine, leaf in zip(own, leaves, strict=True) if mine]

    torch.manual_seed(0)
    shapes = zip(own, [shape, (4, 6), (6,)], strict=True)
    leaves = [torch.randn((3,) * mine + each, requires_grad=True) for mine, each in shapes]
    wide = [each.detach().double().requires_grad_() for each in leaves]
    expected = torch.stack([layer(*arguments(wide, rows)) for rows in zip(*stacks(wide), strict=True)])
    found = together(lambda rows: layer(*arguments(leaves, rows)), stacks(leaves))
    assert calls
    for ours, theirs in zip(with_two_derivatives(found, leaves), with_two_derivatives(expected, wide), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-3)


def test_a_large_product_keeps_the_digits_of_float32(calls):
    x, weight = torch.randn(3, 256, 512), torch.randn(256, 512)
    found = together(lambda own: F.linear(own, weight), x)
    assert calls
    assert (found - x.double() @ weight.double().T).abs().max() < 1e-3  # bfloat16 would be off by a tenth


def test_autocast_and_wrong_shapes_are_left_to_pytorch(calls):
    weight = torch.randn(6, 4)
    with torch.autocast("cpu"):
        assert together(lambda own: F.linear(own, weight), torch.randn(3, 5, 4)).dtype == torch.bfloat16
    with pytest.raises(Refused, match="cannot be multiplied"):
        together(lambda own: F.linear(own, weight), torch.randn(3, 5, 7))
    assert not calls


@pytest.mark.parametrize("team_size", [1, 4])
@pytest.mark.parametrize("execution", ["vectorized", pytest.param("compiled", marks=pytest.mark.long)])
def test_a_fit_equals_the_loops(execution, team_size, calls, lines):
    def fitted(execution):
        swarm = SwarmModule(built(Net), 4, team_size=team_size, rule=None, execution=execution, seed=0)
        trainer().fit(swarm, loader(shuffle=True))
        return particles(swarm)

    assert_same(fitted(execution), fitted("loop"), exact=False)
    assert calls and not [line for line in lines if "not compiled" in line]
