"""The sketch and the record of paths, without a Trainer."""

import pytest
import torch

from lightning_particles.callbacks.paths import MOST_FRAMES, MOST_PARTICLES, Paths
from lightning_particles.callbacks.sketch import WIDTH, Sketch, project


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_projection_keeps_lengths(dtype):
    table = torch.zeros(3, 1200, 256)
    table[0].normal_(generator=torch.Generator().manual_seed(0))
    table[1] = 1
    table[2, :, 5] = 1
    table = table.flatten(1).to(dtype)
    projected = project(table, 7)
    assert projected.shape == (3, WIDTH)
    torch.testing.assert_close(projected.norm(dim=1), table.double().norm(dim=1), rtol=0.15, atol=0)
    torch.testing.assert_close(project(table[1:], 7), projected[1:])


def test_a_long_fit_keeps_few_frames_from_first_to_last():
    paths = Paths()
    for step in range(1000):
        paths.add(Sketch(torch.full((256, 3), float(step), dtype=torch.float64), ("x",), 3))
    frames = paths.frames()
    assert MOST_FRAMES // 2 <= len(frames) <= MOST_FRAMES and frames.shape[1] == MOST_PARTICLES + 1
    steps = frames[:, 0, 0]
    assert (steps[0], steps[-1]) == (0, 999) and len(steps.diff()[:-1].unique()) == 1


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("scale", [0.0, 1e38, torch.nan])
def test_still_huge_and_dead_particles_can_be_drawn(size, scale):
    paths = Paths()
    for _ in range(2):
        paths.add(Sketch(scale * torch.randn(3, size, dtype=torch.float64), ("x",), size))
    assert [each.shape for each in paths.pictures().values()] == [(350, 350, 3)] * 2
