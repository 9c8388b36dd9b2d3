"""The particles' paths: a record of bounded size, and its pictures."""

import colorsys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.callbacks.sketch import Sketch

MOST_FRAMES, MOST_PARTICLES = 64, 32
# In pixels. TensorBoard shows 350 and garbles larger ones. Drawing larger and reducing smooths the lines.
_SIDE, _MARGIN, _CAPTION, _ZOOM = 350, 10, 20, 3


class Paths:
    """Covers the whole fit with at most `MOST_FRAMES` frames, by dropping every other one when it is full."""

    def __init__(self) -> None:
        self._frames: list[Tensor] = []
        self._latest: Sketch | None = None
        self._count = 0
        self._stride = 1

    def add(self, sketch: Sketch) -> None:
        if self._latest is not None and self._latest.names != sketch.names:
            self._frames = []
            self._count = 0
            self._stride = 1
        if self._count % self._stride == 0:
            self._frames.append(_frame(sketch))
            if len(self._frames) == MOST_FRAMES:
                self._frames = self._frames[::2]
                self._stride *= 2
        self._latest = sketch
        self._count += 1

    def frames(self) -> Tensor:
        """`[frames, shown particles + 1, numbers]`, from the first to the latest. The last row is the mean of all."""
        assert self._latest is not None
        kept = (self._count - 1) % self._stride == 0
        return torch.stack(self._frames if kept else [*self._frames, _frame(self._latest)])

    def pictures(self) -> dict[str, np.ndarray]:
        """`[height, width, 3]` images by name; none while there is no path."""
        if self._latest is None or self._count < 2:
            return {}
        frames = self.frames()
        total = len(self._latest.points)
        shown = f"Particles: {total}" if total <= MOST_PARTICLES else f"Particles: {MOST_PARTICLES} of {total}"
        # Trained particles travel together, which hides how they move among themselves.
        views = {"paths": frames, "paths_around_mean": frames - frames[:, -1:]}
        return {name: _picture(points, f"{shown}. Black: their mean. Dots: now.") for name, points in views.items()}


def _picture(points: Tensor, caption: str) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_SIDE * _ZOOM, _SIDE * _ZOOM), "white")
    pen = ImageDraw.Draw(image)
    pen.text((_MARGIN * _ZOOM, (_SIDE - _CAPTION) * _ZOOM), caption, "black", ImageFont.load_default(13 * _ZOOM))
    extent = torch.tensor([_SIDE, _SIDE - _CAPTION]) - 2 * _MARGIN
    _draw(pen, (_MARGIN + _in_unit_square(_plane(points)) * extent) * _ZOOM)
    return np.array(image.reduce(_ZOOM))


def _frame(sketch: Sketch) -> Tensor:
    return torch.cat([sketch.points[:MOST_PARTICLES], sketch.centre[None]])


def _plane(points: Tensor) -> Tensor:
    """The two directions in which the points differ most. One or two weights are shown as they are."""
    if points.shape[-1] == 1:
        time = torch.arange(len(points)).to(points)[:, None, None].expand_as(points)
        return torch.cat([time, points], dim=-1)
    if points.shape[-1] == 2:
        return points
    centred = points - points.flatten(0, 1).nanmean(0)
    rows = centred.flatten(0, 1).nan_to_num(0, 0, 0)
    rows = rows / rows.abs().max().clamp(min=1e-300)
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, [-1, -2]]
    # An eigenvector's sign is arbitrary, and would mirror one picture against the next.
    flat = centred @ axes
    return flat * torch.where(flat[0, 0] > 0, -1, 1)


def _in_unit_square(points: Tensor) -> Tensor:
    """Each axis fills the square, and the second points up."""
    rows = points.flatten(0, 1)
    low, high = rows.nan_to_num(torch.inf).amin(0), rows.nan_to_num(-torch.inf).amax(0)
    return 0.5 + (points - (low + high) / 2) / (high - low).clamp(min=1e-300) * torch.tensor([1, -1])


def _draw(pen: Any, pixels: Tensor) -> None:
    """Lines darken with time and end in a dot. A particle leaves a gap where it was dead."""
    paths = pixels.transpose(0, 1).tolist()
    alive = pixels.isfinite().all(-1).T.tolist()
    for frame in range(1, len(pixels)):
        for row, path in enumerate(paths):
            if alive[row][frame - 1] and alive[row][frame]:
                colour = _colour(row, len(paths), 0.3 + 0.7 * frame / (len(pixels) - 1))
                pen.line(path[frame - 1] + path[frame], colour, 2 * _ZOOM if row == len(paths) - 1 else _ZOOM + 1)
    for row, path in enumerate(paths):
        if alive[row][-1]:
            x, y = path[-1]
            radius = 4 * _ZOOM
            pen.ellipse([x - radius, y - radius, x + radius, y + radius], _colour(row, len(paths), 1), "white")


def _colour(row: int, rows: int, strength: float) -> tuple[int, ...]:
    full = (0.0, 0.0, 0.0) if row == rows - 1 else colorsys.hsv_to_rgb(row / (rows - 1), 0.85, 0.8)
    return tuple(round(255 * (1 - strength * (1 - part))) for part in full)
