"""The places where a module holds its values, and putting others there for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.runtime import pytorch

Slot = tuple[dict[str, Any], str]
NOTHING = object()


def tensor_slots(module: nn.Module) -> dict[str, list[Slot]]:
    """Every place where the module holds each parameter and buffer. A tied one has several."""
    names = {id(tensor): name for name, tensor in named_tensors(module)}
    slots: dict[str, list[Slot]] = {name: [] for name in names.values()}
    for layer in module.modules():
        for table in pytorch.tensor_tables(layer):
            for key, tensor in table.items():
                if tensor is not None:
                    slots[names[id(tensor)]].append((table, key))
    return slots


@contextmanager
def placed(assignments: Iterable[tuple[Slot, Any]]) -> Iterator[None]:
    """Put values into dicts for the block. `NOTHING` takes a key out."""
    earlier = []
    for (table, key), value in assignments:
        earlier.append((table, key, table.get(key, NOTHING)))
        _put(table, key, value)
    try:
        yield
    finally:
        for table, key, value in reversed(earlier):
            _put(table, key, value)


def _put(table: dict[str, Any], key: str, value: Any) -> None:
    if value is NOTHING:
        table.pop(key, None)
    else:
        table[key] = value
