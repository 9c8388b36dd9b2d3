"""An island that lies within one rank works alone. This tells the others, at first without the weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from lightning_particles.fit.island import Island
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.world import World
from lightning_particles.runtime.trees import on_cpu

_SHOWN = ("best_particle", "leader", "best")


def tell_scores(islands: Sequence[Island], world: World) -> None:
    """Give every rank each island's candidates, with no tensors in them."""
    if not (apart := [each for each in islands if each.owner_rank is not None]):
        return
    without_weights, own = cache(lambda candidate: candidate and candidate.without_weights()), {}
    for island in (each for each in apart if each.is_here):
        view = island.view
        own[island.name] = (
            {key: without_weights(each) for key, each in vars(island.champion).items()},
            view and {key: without_weights(getattr(view, key)) for key in _SHOWN},
            (island.trained, island.unbegun),
        )
    told = {name: each for message in world.gather_objects(own) for name, each in message.items()}
    for island in (each for each in apart if not each.is_here):
        champion, shown, (island.trained, island.unbegun) = told[island.name]
        vars(island.champion).update(champion)
        island.view = shown and island.view_of(**shown)


def tell_weights(islands: Sequence[Island], world: World) -> None:
    """Bring each island's record up to date on every rank. What a record holds already does not travel again."""
    for island in islands:
        if island.owner_rank is None:
            continue
        known, message = vars(island.record.champion), None
        if island.is_here:
            places, portable = {id(each): key for key, each in known.items()}, cache(_portable)
            message = {key: places.get(id(each)) or portable(each) for key, each in vars(island.champion).items()}
        message = world.share_object(message, island.owner_rank)
        if not island.is_here:
            vars(island.champion).update(
                {key: known[each] if type(each) is str else each for key, each in message.items()}
            )
        known.update(vars(island.champion))


def _portable(candidate: Candidate | None) -> Candidate | None:
    return candidate and replace(candidate, tensors=on_cpu(candidate.tensors, copy=True))
