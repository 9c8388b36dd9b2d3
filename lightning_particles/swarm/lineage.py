"""Pictures of a search: the fitness and each searched value over time, with who joined whom."""

import colorsys
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_particles.fit.lineage import Node
from lightning_particles.search.distributions import Distribution, LogUniform, all_numbers

# In pixels. TensorBoard shows 350 and garbles larger ones. Drawing larger and reducing smooths the lines.
_WIDTH, _HEIGHT, _ZOOM = 350, 280, 3
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 338, 26, 226
_GREY, _GRID = (110, 110, 110), (228, 228, 228)
_LEGEND = "Black: the best's ancestors. Dotted: a team joins another."
# Gives a height from 0 to 1, or NaN. Its ticks are heights with their labels.
Axis = tuple[Callable[[Node], float], list[tuple[float, str]]]


def pictures(
    generations: Sequence[list[Node]], search: Mapping[str, Distribution], best: Node | None, sign: float
) -> dict[str, np.ndarray]:
    """`[height, width, 3]` images by name; none before there is a line to draw."""
    if len(generations) < 2:
        return {}
    nodes = [node for each in generations for node in each]
    axes = {f"values/{name}": (name, _value_axis(nodes, name, each)) for name, each in search.items()}
    if axis := _fitness_axis(nodes, sign):
        axes["fitness"] = f"fitness ({'lower' if sign > 0 else 'higher'} is better)", axis
    return {tag: _picture(generations, best, title, axis) for tag, (title, axis) in axes.items()}


def _fitness_axis(nodes: list[Node], sign: float) -> Axis | None:
    """The worst tenth is drawn on the edge, or one diverged team would flatten all the others."""
    costs = sorted(sign * node.fitness for node in nodes if math.isfinite(node.fitness))
    if not costs:
        return None
    low, high = sorted((sign * costs[0], sign * costs[len(costs) * 9 // 10]))
    return _numeric_axis(lambda node: node.fitness, low, high, log=high > 5 * low > 0)


def _value_axis(nodes: list[Node], name: str, given: Distribution) -> Axis:
    values = [node.values[name] for node in nodes if name in node.values]
    if all_numbers(given) and values and all(isinstance(each, int | float) for each in values):
        log = isinstance(given, LogUniform) and min(values) > 0
        return _numeric_axis(lambda node: node.values.get(name, math.nan), min(values), max(values), log)
    texts = list(dict.fromkeys(map(str, values)))
    heights = {text: (place + 0.5) / len(texts) for place, text in enumerate(texts)}
    ticks = [(height, text[-9:]) for text, height in heights.items()][:: 1 + len(texts) // 16]
    return (lambda node: heights.get(str(node.values.get(name)), math.nan)), ticks


def _numeric_axis(value: Callable[[Node], float], low: float, high: float, log: bool) -> Axis:
    if low == high:
        return (lambda node: 0.5 + 0 * value(node)), [(0.5, f"{low:.3g}")]

    def height(node: Node) -> float:
        inside = min(max(value(node), low), high)  # in this order, NaN stays
        return math.log(inside / low) / math.log(high / low) if log else (inside - low) / (high - low)

    marks = (np.geomspace if log else np.linspace)(low, high, 5)
    return height, [(place / 4, f"{mark:.3g}") for place, mark in enumerate(marks)]


def _picture(generations: Sequence[list[Node]], best: Node | None, title: str, axis: Axis) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_WIDTH * _ZOOM, _HEIGHT * _ZOOM), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(11 * _ZOOM)
    (height, ticks), first, last = axis, generations[0][0].step, generations[-1][0].step

    def x_of(step: float) -> float:
        """Most is decided early, so the early steps get more room."""
        return (_LEFT + (_RIGHT - _LEFT) * math.sqrt((step - first) / (last - first))) * _ZOOM

    def y_of(share: float) -> float:
        return (_BOTTOM - 4 - (_BOTTOM - _TOP - 8) * share) * _ZOOM

    pen.text((6 * _ZOOM, 4 * _ZOOM), " ".join(title.split()), "black", ImageFont.load_default(13 * _ZOOM))
    pen.text((_WIDTH * _ZOOM / 2, (_HEIGHT - 6) * _ZOOM), _LEGEND, _GREY, font, "ms")
    pen.text(((_LEFT + _RIGHT) * _ZOOM / 2, (_BOTTOM + 28) * _ZOOM), "optimizer step", _GREY, font, "ms")
    for share, label in ticks:
        pen.line([_LEFT * _ZOOM, y_of(share), _RIGHT * _ZOOM, y_of(share)], _GRID, _ZOOM)
        pen.text(((_LEFT - 6) * _ZOOM, y_of(share)), " ".join(label.split()), _GREY, font, "rm")
    for step in {round(first + (last - first) * (place / 4) ** 2) for place in range(5)}:
        pen.line([x_of(step), _TOP * _ZOOM, x_of(step), _BOTTOM * _ZOOM], _GRID, _ZOOM)
        pen.text((x_of(step), (_BOTTOM + 14) * _ZOOM), str(step), _GREY, font, "rs" if step == last else "ms")
    points = {node: (x_of(node.step), y_of(height(node))) for each in generations for node in each}
    _draw(pen, generations, {node: point for node, point in points.items() if not math.isnan(point[1])}, best)
    return np.array(image.reduce(_ZOOM))


def _draw(pen: Any, generations: Sequence[list[Node]], points: Mapping[Node, Any], best: Node | None) -> None:
    """A line has the colour of the team that it started as, and ends in a dot."""
    colours = {node: _colour(place / len(generations[0])) for place, node in enumerate(generations[0])}
    for before, after in pairwise(generations):
        firsts = [node.particle for node in after]
        for node in (each for each in before if not each.children and each in points):
            joined = after[max(0, bisect_right(firsts, node.particle) - 1)]
            if joined in points:
                start, end = np.array(points[node]), np.array(points[joined])
                for point in np.linspace(start, end, 2 + int(np.hypot(*(end - start)) / (5 * _ZOOM))):
                    pen.circle(tuple(point), 0.7 * _ZOOM, colours[node])
        for node in after:
            colours[node] = colours[node.parent] if node.parent else _GREY
            if node.parent and node in points and node.parent in points:
                pen.line([points[node.parent], points[node]], colours[node], _ZOOM + 1)
    for node, point in points.items():
        if not node.children:
            pen.circle(point, 2.5 * _ZOOM, colours[node])
    if line := [points[each] for each in (best.ancestry() if best else ()) if each in points]:
        pen.line(line, "black", 2 * _ZOOM, "curve")
        pen.circle(line[0], 3.5 * _ZOOM, "black")


def _colour(share: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.85 * share, 0.85, 0.8))
