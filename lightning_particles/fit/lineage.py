"""The history as a family tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_particles.fit.history import records
from lightning_particles.fit.result import IslandResult


@dataclass(eq=False)
class Node:
    """One team at one scoring."""

    step: int
    particle: int
    species: str
    island: int
    fitness: float
    values: dict[str, Any]
    logged: dict[str, float]
    parent: "Node | None" = None
    children: "list[Node]" = field(default_factory=list, repr=False)

    def ancestry(self) -> "Iterator[Node]":
        """Itself, its parent, and so on."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


def generations(results: Sequence[IslandResult]) -> list[list[Node]]:
    """The teams of each step, in the order of their particles."""
    by_step: dict[int, dict[int, Node]] = {}
    earlier: dict[int, Node] = {}
    for result, record in records(results):
        step = record["step"]
        if step not in by_step:
            earlier = earlier | next(reversed(by_step.values()), {})
            by_step[step] = {}
        for team, particle in enumerate(record["particles"]):
            values, logged = ({name: each[team] for name, each in record[key].items()} for key in ("values", "logged"))
            parent = earlier.get(record["parents"][team])
            node = Node(step, particle, result.species, result.number, record["fitness"][team], values, logged, parent)
            by_step[step][particle] = node
            if parent:
                parent.children.append(node)
    return [list(each.values()) for each in by_step.values()]
