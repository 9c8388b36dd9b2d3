"""Numbers outside a model that its code sets: globals, class attributes, entries of a config, and Trainer settings.

Every particle runs that code, so `SCALE *= 0.9` would otherwise act once for each of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.variables import Bindings, Scope, put, scopes_of_model
from lightning_particles.runtime.callback_calls import loop_settings
from lightning_particles.runtime.lightning import Trainer

# The place of a scope, which is the same on every rank, and a name in it.
Place = tuple[int, Any]


class SharedNumbers:
    """Those of one copy of a model.

    Attributes:
        own: The real numbers and Trainer settings that it has set. Only its own calls find them, until one copy's are
            applied for all.
        counted: The whole numbers that it has changed. Those stay as it left them, since they may count calls.
    """

    def __init__(self, kind: type, trainer: Trainer) -> None:
        self._kind, self._trainer = kind, trainer
        self.own: dict[Place, Any] = {}
        self.counted: set[Place] = set()

    @contextmanager
    def kept_apart(self, is_trial: bool) -> Iterator[None]:
        """Around a call of the copy. One that `is_trial` leaves no count either."""
        scopes, settings = self._scopes(), len(loop_settings(self._trainer))
        bindings = Bindings(scopes)
        self.apply(self.own)
        try:
            yield
        finally:
            self.own = {}
            for scope, key, old, new in bindings.changes():
                place = next(at for at, each in enumerate(scopes) if each is scope), key
                is_new_entry = old is ABSENT and not isinstance(scope, type)
                if isinstance(new, bool) or not isinstance(new, int | float) or is_new_entry:
                    continue
                if isinstance(new, float) or place[0] < settings:
                    self.own[place] = new
                elif not is_trial:
                    self.counted.add(place)
                    continue
                put(scope, key, old)

    def apply(self, numbers: Mapping[Place, Any]) -> None:
        for (position, key), value in numbers.items():
            put(self._scopes()[position], key, value)

    def take(self) -> tuple[dict[Place, Any], set[Place]]:
        taken = self.own, self.counted
        self.own, self.counted = {}, set()
        return taken

    def _scopes(self) -> list[Scope]:
        """They are not kept, or a walk over the model would lead through its Trainer proxy to every global."""
        return [*loop_settings(self._trainer), *scopes_of_model(self._kind)]


def describe(place: Place) -> str:
    return "a variable of an enclosing function" if place[1] == "cell_contents" else repr(place[1])
