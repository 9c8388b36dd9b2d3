"""Paths that lead into a container, such as `hparams.betas[0]` or `options[loss][weight]`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lightning_particles.runtime.trees import members, with_members

# A larger or deeper container is data, not settings.
_MOST_ITEMS = 256
_DEPTH = 5


def split(path: str) -> tuple[str, list[str]]:
    """The path of the container, and the keys within it."""
    if not path.endswith("]"):
        return path, []
    base, *keys = path.replace("]", "").split("[")
    return base, keys


def dotted(path: str) -> str:
    """As users write it."""
    base, keys = split(path)
    return ".".join([base, *keys])


def walk(
    path: str, value: Any, opens: Callable[[Any], bool] = lambda value: False, depth: int = _DEPTH
) -> Iterator[tuple[str, Any, bool]]:
    """The value and all within it, each with its path and whether it is a leaf. `opens` admits other objects."""
    parts = vars(value) if opens(value) else _keywords(value) or members(value)
    if not parts or not depth or len(parts) > _MOST_ITEMS:
        yield path, value, True
        return
    yield path, value, False
    for key, part in parts.items():
        yield from walk(f"{path}[{key}]", part, opens, depth - 1)


def parts_of(container: Any) -> dict[Any, Any]:
    """Its items, fields or keywords."""
    return _keywords(container) or members(container) or dict(getattr(container, "__dict__", {}))


def with_item(container: Any, keys: Sequence[str], value: Any) -> Any:
    """A copy that has the value under these keys. A container that lacks them stays as it is."""
    if not keys:
        return value
    parts = parts_of(container)
    for key, part in parts.items():
        if str(key) == keys[0]:
            changed = {key: with_item(part, keys[1:], value)}
            if type(container) is partial:
                return partial(container.func, *container.args, **parts | changed)
            # A tuple is built anew, so it needs all its items.
            return with_members(container, parts | changed if isinstance(container, tuple) else changed)
    return container


def _keywords(value: Any) -> dict[str, Any] | None:
    return dict(value.keywords) if type(value) is partial else None
