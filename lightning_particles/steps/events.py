"""What happened in some particles' isolated calls, brought to all ranks."""

import traceback
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import World
from lightning_particles.replica.attributes import same
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.packing import pack, unpack
from lightning_particles.replica.shared_numbers import Place, describe
from lightning_particles.replica.shared_objects import Edits
from lightning_particles.steps.particles import Particles


class Faults:
    """An exception kills one particle. One that strikes a whole species is a bug, and is raised.

    Attributes:
        rivals: Those of the species' other architectures.
        failure: The traceback of the exception that struck all particles of this one.
    """

    def __init__(self, name: str, world: World, total: int) -> None:
        self._name, self._world, self._total = name, world, total
        self._epoch, self._warned = -1, False
        self._struck: set[int] = set()
        self.rivals: list[Faults] = []
        self.failure: str | None = None

    def agree(self, errors: Mapping[int, Exception], survivors: bool, epoch: int, pooled: bool = False) -> None:
        """Takes this rank's errors by particle, and whether any of its particles lives. This is collective.

        A `pooled` particle takes its team along. The last team restarts from its best, unless one member raises twice.
        """
        texts = {index: "".join(traceback.format_exception(error)) for index, error in errors.items()}
        told = self._world.gather_objects((texts, survivors))
        if not (texts := {index: text for own, _ in told for index, text in own.items()}):
            return
        # A bad example meets each particle in another batch, but all of them within an epoch.
        earlier = self._struck if epoch == self._epoch else set()
        self._epoch, self._struck = epoch, texts.keys() | earlier
        first, goes_on = min(texts), any(alive for _, alive in told) or (pooled and earlier.isdisjoint(texts))
        if len(self._struck) == self._total or not goes_on:
            if any(each.failure is None for each in self.rivals):
                self.failure = self.failure or texts[first]
                return
            raise errors[min(errors)] if errors else RuntimeError(f"Particle {first} raised:\n{texts[first]}")
        if not self._warned and self._world.rank == 0:
            self._warned = True
            warnings.warn(
                f"Particle {first} of {self._name} raised an exception, so it counts as dead and restarts from the "
                f"leader; 'swarm/restarts' counts any further ones.\n{texts[first]}",
                stacklevel=1,
            )


def share_edits(particles: Particles, edits: Edits, world: World) -> None:
    """Make particle 0's edits to the shared objects on every rank. Its layers become the main model's."""
    main, message = particles.main.module, None
    around = main.trainer.shared_objects()
    if edits:
        as_rank_zero = particles.modules[0]
        names = {id(part): name for name, part in (*as_rank_zero.named_modules(), *named_tensors(as_rank_zero))}
        message = next(iter(edits)), pack(edits, names | {id(each): key for key, each in around.objects.items()}, True)
    place, data = world.share_object(message, 0)
    if data is not None:
        parts = dict((*main.named_modules(), *named_tensors(main))) | around.objects
        edits = unpack(data, parts.__getitem__, world.device)
    elif world.size > 1:
        raise RuntimeError(
            f"The model put something into {'.'.join(map(str, place))} that cannot be pickled, so it cannot reach the "
            "other ranks; make that edit in a Callback."
        )
    around.apply(edits)


def take_numbers(particles: Particles, has_any: bool) -> list[dict[Place, Any]]:
    """What each particle of this rank has set outside itself, or only the first if none has."""
    taken = [proxy.numbers.take() for proxy in (particles.proxies if has_any else particles.proxies[:1])]
    counts = Counter(place for _, counted in taken for place in counted)
    for place in (place for place, count in counts.items() if count > 1):
        _warn_of_number(particles.main, place, "every particle does so in turn")
    return [own for own, _ in taken]


def share_numbers(main: MainModel, numbers: Sequence[Mapping[Place, Any]]) -> None:
    """`numbers` has those of a group's particles. The first one's stand, as rank 0's would."""
    main.module.trainer.numbers.apply(numbers[0])
    for place in {place for own in numbers for place in own if not same(own[place], numbers[0].get(place))}:
        _warn_of_number(main, place, "the particles disagree on it, and the first one's value counts for all")


def _warn_of_number(main: MainModel, place: Place, consequence: str) -> None:
    warnings.warn(
        f"{type(main.module).__name__} changes {describe(place)}, which is outside the model, so {consequence}. Keep "
        "it in an attribute of the model, of which each particle has its own.",
        stacklevel=1,
    )
