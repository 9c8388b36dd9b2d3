"""A world of some of the ranks reduces among those alone."""

import os

import torch

from lightning_particles.population.world import World
from tests.support import ranks


def among_the_last_two():
    rank = int(os.environ["LOCAL_RANK"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=3)
    world = World(rank, 3, torch.device("cpu")).among([2, 1])
    found = None
    if world.is_member:
        mean = world.mean([torch.full((1, 2), float(rank))], torch.tensor([True]), 2)[0]
        found = world.position, mean.tolist(), world.gather_objects(rank), world.share_object(f"from {rank}", 2)
    torch.distributed.barrier()  # rank 0 hosts the store through which the others find each other
    return found


def test_the_other_ranks_take_no_part():
    expected = [1.5, 1.5], [1, 2], "from 2"
    assert ranks.succeeding(3, among_the_last_two) == [None, (0, *expected), (1, *expected)]


def test_a_mean_in_buckets_leaves_out_the_rows_that_are_not_chosen():
    stacks = [torch.randn(3, *shape) for shape in ((), (70_000, 3), (0,), (5,), (100_000,))]
    for stack in stacks:
        stack[1] = torch.nan
    for exact in (True, False):
        means = World(0, 1, torch.device("cpu")).means(stacks, torch.tensor([True, False, True]), 3, exact)
        for mean, stack in zip(means, stacks, strict=True):
            torch.testing.assert_close(mean, (stack[0] + stack[2]) / 2)
