"""A species' model as it was before any training."""

import weakref
from functools import partial
from typing import Any

from lightning_particles.fit import architectures
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.trainer_proxy import plain_copy
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search import provenance
from lightning_particles.search.factory import Recipe
from lightning_particles.search.source import Architecture, SourceModel

# Of a model with more trainable weights than this, a swarm keeps no further copy.
_MOST_BYTES = 1 << 22
# Up to this size it keeps the user's own model alive, which costs nothing while the user holds that too.
_MOST_BYTES_HELD = 1 << 26


class Untrained:
    """A fit overwrites the main model. So this has a copy of a small one, and the way back to what the user passed."""

    def __init__(self, source: SourceModel, given: Any) -> None:
        self._source, self._copy, self._held = source, None, None
        self._is_instance = isinstance(given, MODULES)
        self._given = weakref.ref(given) if self._is_instance else None
        self._writes = provenance.writes(given) if self._is_instance else {}
        module = source.main.module
        self._names = set(dict(named_tensors(module)))
        frozen = {id(each): each for each in module.parameters() if not each.requires_grad}
        sizes = {id(each): each.numel() * each.element_size() for _, each in named_tensors(module)}
        if sum(sizes.values()) <= _MOST_BYTES:
            self._copy = plain_copy(module)
        elif sum(size for key, size in sizes.items() if key not in frozen) <= _MOST_BYTES:
            self._copy = plain_copy(module, frozen)
        elif sum(size for key, size in sizes.items() if key not in frozen) <= _MOST_BYTES_HELD:
            self._held = given

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": None, "_held": None}

    def model(self, group: str, architecture: Architecture | None, trainer: Trainer | None) -> Any:
        """A new one, with the weights from which that group's particles started. `trainer` is the swarm's."""
        source = self._source
        is_set_up = self._names != set(dict(named_tensors(source.main.module)))
        finish = partial(architectures.set_up, trainer if is_set_up else None, "fit")
        if architecture:  # these are built from a main model that never trains
            factory, recipe = source.factory(finish, architecture.key), Recipe(**architecture.recipe)
            return plain_copy(source.mains({group: recipe}, factory, with_weights=True)[0].module)
        if self._copy is not None:
            return plain_copy(self._copy)
        if not self._is_instance:
            factory = source.factory(finish, 0)
            return factory.construct(factory.given)
        given = self._given() if self._given else None
        if given is None or provenance.writes(given) != self._writes:
            raise RuntimeError(
                "refit starts from the model that you passed, which is too large to keep a copy of, and which is gone "
                "or has been changed. Keep it in a variable, or load a checkpoint with a new one, and refit that swarm."
            )
        return plain_copy(given)
