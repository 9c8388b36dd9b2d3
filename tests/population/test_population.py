"""Shards, exact means and keyed draws, against plain arithmetic."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_particles.population.keys import uniform_rows
from lightning_particles.population.shard import split
from lightning_particles.population.world import World

CPU = torch.device("cpu")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 5))
def test_shards_cover_every_particle_once_and_evenly(counts, ranks):
    ranks = min(ranks, sum(counts))
    shards = [split(dict(zip("abcd", counts, strict=False)), rank, ranks) for rank in range(ranks)]
    held = [[index for shard in each.values() for index in shard.indices] for each in shards]
    assert sorted(index for each in held for index in each) == list(range(sum(counts)))
    for sizes in (list(map(len, held)), *([len(each[name].rows) for each in shards] for name in shards[0])):
        assert max(sizes) - min(sizes) <= 1


@quick
@given(
    st.integers(0, 99),
    st.sampled_from([(), (3,), (2, 30000)]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64]),
    st.integers(-12, 12),
)
def test_the_mean_is_accurate_skips_nan_and_ignores_the_order(seed, shape, dtype, exponent):
    generator = torch.Generator().manual_seed(seed)
    stack = torch.randn(6, *shape, generator=generator, dtype=dtype) * 10.0**exponent
    stack[2], chosen = torch.nan, torch.tensor([True, True, False, False, True, True])
    (mean,) = World(0, 1, CPU).mean([stack], chosen, 6)
    expected = stack[chosen].to(torch.promote_types(dtype, torch.float64)).mean(0).to(dtype)
    torch.testing.assert_close(mean, expected, rtol=torch.finfo(dtype).eps, atol=1e-14 * 10.0**exponent)
    order = torch.randperm(6, generator=generator)
    assert torch.equal(mean, World(0, 1, CPU).mean([stack[order]], chosen[order], 6)[0])


@quick
@given(st.integers(0, 99), st.sampled_from([2000, 50001]), st.integers(0, 4))
def test_draws_are_uniform_and_do_not_depend_on_the_split(key, size, cut):
    whole = uniform_rows(key, range(4), 4, (size,), CPU)
    parts = [uniform_rows(key, rows, 4, (size,), CPU) for rows in (range(cut), range(cut, 4))]
    assert torch.equal(torch.cat(parts), whole) and not torch.equal(whole[0], whole[1])
    assert whole.min() >= 0 and whole.max() < 1 and abs(whole.mean() - 0.5) < 0.02 and abs(whole.var() - 1 / 12) < 0.01
