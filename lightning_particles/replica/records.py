"""Attributes in which particles differ, while one of them stands for all. That is right while nothing uses them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica import attributes
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.state import same_deep
from lightning_particles.runtime import graph, lightning, patches, pytorch


def differences(modules: Sequence[nn.Module], ignored: Collection[str]) -> set[str]:
    """The paths of the attributes and layers on which these copies of one model disagree."""
    first, found = _contents(modules[0]), set[str]()
    ignored = {*ignored, *attributes.derived(modules[0])}
    for module in modules[1:]:
        other = _contents(module)
        if first.keys() == other.keys() and all(map(is_, first.values(), map(other.get, first))):
            continue
        for path in (first.keys() | other.keys()) - ignored - found:
            one, two = first.get(path, ABSENT), other.get(path, ABSENT)
            if one is not two and not same_deep(
                [one, _loose_weights(one, modules[0])], [two, _loose_weights(two, module)]
            ):
                found.add(path)
    return found


def _contents(module: nn.Module) -> dict[str, Any]:
    return attributes.values(module) | {path: type(layer).__qualname__ for path, layer in module.named_modules()}


def _loose_weights(value: Any, module: nn.Module) -> list[Tensor]:
    """Those in it that the module has not registered, such as a teacher's in a list. No stack has rows for them."""
    parts = graph.walk([value], lambda each: [(None, *item) for item in graph.items(each)])
    held = [each for _, _, each in parts if isinstance(each, nn.Module | nn.Parameter)]
    tensors = [
        each for part in held for each in ([part] if isinstance(part, Tensor) else dict(named_tensors(part)).values())
    ]
    own = {id(each) for _, each in named_tensors(module)} if tensors else ()
    return [each.detach() for each in tensors if id(each) not in own]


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
