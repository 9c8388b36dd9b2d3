"""Attributes in which particles differ, while one of them stands for all. That is right while nothing uses them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from lightning_particles.runtime import lightning, patches, pytorch


@contextmanager
def noting_use(module: nn.Module, paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield a list that gets the name of each of these attributes that the block reads or sets.

    A path into a helper object counts as used when that object is.
    """
    used: list[str] = []
    with patches.noting_attributes({_holder(module, path) for path in paths}, used.append):
        yield used


def _holder(layer: nn.Module, path: str) -> tuple[nn.Module, str]:
    name, _, rest = path.partition(".")
    child = pytorch.children_table(layer).get(name)
    if rest and child is not None:
        return _holder(child, rest)
    return layer, lightning.HPARAMS if name == "hparams" else name
