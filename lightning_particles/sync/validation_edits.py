"""Tells what callbacks did to a main model in a validation from what the model's own hooks did."""

from typing import Any

from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.state import State, same_deep

_UNCHANGED = object()
# The name of a field of `State`, and a key in it.
Place = tuple[str, str]


class ValidationEdits:
    """Callbacks repeat their edits on the particles, while those of the model are carried over."""

    def __init__(self, main: MainModel) -> None:
        self.main = main
        self._are_mixed = False
        self._overwritten: set[Any] = set()  # the callbacks with an edit that the model has changed or taken back
        self._left: dict[Place, Any] = {}  # as the callbacks left it
        self._editors: dict[Place, set[Any]] = {}
        self._in_batches: set[Any] = set()

    def read(self) -> dict[Place, Any]:
        changes = self.main.changes()
        found: dict[Place, Any] = {("trainable", ""): changes.trainable} if changes.trainable is not None else {}
        found |= {("attributes", path): value for path, value in changes.attributes.items()}
        return found | {("tensors", name): tensor for name, tensor in changes.tensors.items()}

    def note(self, callback: Any, before: dict[Place, Any] | None) -> None:
        """A hook has edited the model. `before` is what `read` gave, which is too slow for a hook of each batch."""
        if before is None:
            self._in_batches.add(callback)
            return
        now = self.read()
        for place in _unlike(before, now):
            self._are_mixed |= not same_deep(before.get(place, _UNCHANGED), self._left.get(place, _UNCHANGED))
            self._left[place] = now.get(place, _UNCHANGED)
            self._editors.setdefault(place, set()).add(callback)

    def close(self) -> set[Any]:
        """Keep the callbacks' edits from being carried over. Return the callbacks whose edits have lasted."""
        if not self._editors and not self._in_batches:
            return set()
        now = self.read()
        lasting = now.keys() & self._editors.keys()
        changed = {place for place in self._editors if not same_deep(now.get(place, _UNCHANGED), self._left[place])}
        self._are_mixed = (bool(now) and (self._are_mixed or bool(self._in_batches))) or bool(changed & lasting)
        self._overwritten = {each for place in changed for each in self._editors[place]}
        self.main.accept(
            State(
                tensors={key: now[field, key] for field, key in lasting if field == "tensors"},
                attributes={key: now[field, key] for field, key in lasting if field == "attributes"},
                trainable=now["trainable", ""] if ("trainable", "") in lasting else None,
            )
        )
        return set().union(*(self._editors[place] for place in lasting), self._in_batches if now else ())

    def are_mixed(self) -> bool:
        """After `close`: whether both edited the same thing, or a callback did in each batch.

        The particles then have to repeat the whole validation. Copies make an edit even if the model has taken it back.
        """
        return self._are_mixed or any(each.has_copies for each in self._overwritten)


def _unlike(one: dict[Place, Any], other: dict[Place, Any]) -> list[Place]:
    places = one.keys() | other.keys()
    return [each for each in places if not same_deep(one.get(each, _UNCHANGED), other.get(each, _UNCHANGED))]
