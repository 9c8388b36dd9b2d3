"""Keyed dropout is dropout, and both paths drop the same units."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_particles.population.keys import derive, seed_torch
from lightning_particles.vmap import masks
from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.masks import OneParticle, masks_from
from tests.support.kernels import kernels_of

CPU = torch.device("cpu")


def looped(function, *stacks):
    results = []
    with masks_from(OneParticle()):
        for row, own in enumerate(zip(*stacks, strict=True)):
            seed_torch(derive(row), CPU)
            results.append(function(*own))
    return torch.stack(results)


def together(function, *stacks):
    return BatchedModule(nn.Module(), len(stacks[0]), list, CPU).call(lambda own: function(*own), stacks, {}, derive)[0]


def heads(x, p, need_weights):
    weights = torch.linspace(-1, 1, 64).view(16, 4).sin()
    layer = 4, 2, weights[:12], None, None, None, False, p, weights[12:], None
    return F.multi_head_attention_forward(x, x, x, *layer, need_weights=need_weights)[0]


DROPS = {
    "plain": F.dropout,
    "in place": lambda x, p: F.dropout(x * 2, p, inplace=True),
    "transposed": lambda x, p: F.dropout(F.linear(x, x[0]).mT, p),
    "channels": F.dropout1d,
    "alpha": lambda x, p: F.alpha_dropout(x, p, True),
    "alpha channels": lambda x, p: F.feature_alpha_dropout(x, p, True),
    "attention": lambda x, p: F.scaled_dot_product_attention(x, x, x, dropout_p=p, is_causal=True),
    "heads": lambda x, p: heads(x, p, False),
    "between other draws": lambda x, p: F.dropout(x + torch.randn(4), p) + torch.rand(4),
}


@pytest.mark.parametrize("largest", [masks.LARGEST, 10])
@pytest.mark.parametrize("name", DROPS)
def test_both_paths_drop_the_same_units(name, largest, monkeypatch):
    if largest == 10 and name == "transposed":
        pytest.skip("PyTorch's own masks follow the layout")
    together(F.dropout, torch.ones(1, 1))  # builds the table at its full size
    monkeypatch.setattr(masks, "LARGEST", largest)
    x, rates = torch.randn(3, 5, 6, 4), torch.tensor([0.0, 0.25, 0.5])

    def step(x, p=0.3):
        return F.dropout(DROPS[name](x, p), 0.2)

    torch.testing.assert_close(together(step, x), looped(step, x))
    torch.testing.assert_close(together(step, x, rates), looped(step, x, rates.tolist()))


def test_masks_have_the_rate_and_are_independent_between_units_particles_and_layers():
    ones = torch.ones(2000, 200)
    drawn = together(lambda x: torch.stack([F.dropout(x, 0.3), F.dropout(x, 0.3)]), ones)
    assert drawn.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert drawn.mean() == pytest.approx(1, abs=0.004)
    for table in (drawn.flatten(1).T, drawn.flatten(1)[:400]):
        correlations = table.corrcoef().fill_diagonal_(0) * table.shape[1] ** 0.5
        assert correlations.abs().max() < 5.5 and correlations.std() == pytest.approx(1, abs=0.03)
    assert (drawn == 0).sum(2).float().var() == pytest.approx(200 * 0.3 * 0.7, rel=0.1)
    assert not together(lambda x: F.dropout(x, 1.0), ones).any()


def test_alpha_dropout_and_attention_give_pytorchs_values():
    ones = torch.ones(1, 500)
    found = looped(lambda x: F.alpha_dropout(x, 0.3, True), ones).unique()
    torch.testing.assert_close(found, F.alpha_dropout(ones, 0.3, True).unique())
    query, key, mask = torch.randn(1, 2, 4, 5, 3), torch.randn(2, 2, 6, 3), torch.rand(5, 6) > 0.5
    mask[0] = False
    for options in ({"attn_mask": mask}, {"attn_mask": mask.float(), "scale": 0.2}, {"is_causal": True}):

        def attend(query, p=1e-9, options=options):
            return F.scaled_dot_product_attention(query, key, key, dropout_p=p, enable_gqa=True, **options)

        torch.testing.assert_close(looped(attend, query)[0], attend(query[0], 0.0))


def test_compiled_code_and_transforms_keep_pytorchs_dropout_in_the_loop():
    compiled = torch.compile(nn.Dropout(), backend="eager", fullgraph=True)
    assert looped(compiled, torch.ones(2, 50)).unique().tolist() == [0, 2]
    (inner,) = looped(torch.vmap(F.dropout, randomness="different"), torch.ones(1, 2, 50))
    assert not torch.equal(*inner)


def test_a_checkpointed_block_drops_the_same_units_again():
    def gap(x):
        output = checkpoint(F.dropout, x.requires_grad_(), use_reentrant=False)
        return torch.autograd.grad(output.sum(), x)[0] - output

    assert not looped(gap, torch.ones(2, 50)).any()


@pytest.mark.parametrize("name", list(DROPS)[:-1])
def test_the_kernels_do_not_grow_with_the_population(name):
    def count(rows):
        x, rates = torch.ones(rows, 5, 6, 4), torch.full((rows,), 0.2)
        return kernels_of(lambda: together(DROPS[name], x, rates))

    count(2)
    assert count(3) == count(12)
