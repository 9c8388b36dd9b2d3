"""Tells a swarm that is in trouble from one that explores or has converged."""

from collections import deque

from torch import Tensor

from lightning_particles.callbacks.sketch import Sketch
from lightning_particles.fit.report import Report
from lightning_particles.runtime.lightning import rank_zero_warn

# Particles count as one when their spread is below this share of the way that their mean went since the last move.
_COLLAPSED = 1e-3
_COLLAPSED_FOR = 3
# A mean that goes less than this share of its own size has come to rest.
_AT_REST = 1e-5
# A move hurts when it costs the median particle more than this share of the fitness, or of the fit's gain if larger.
# On the digits, the default PSO's push ahead costs up to 0.2, and textbook PSO 1 to 20.
_HURT = 0.5
_HURTS, _OUT_OF = 5, 8


class Health:
    """Watches one species that has a rule, and gives each warning once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._earlier: tuple[int, Sketch] | None = None
        self._ways_as_one: deque[float] = deque(maxlen=_COLLAPSED_FOR)
        self._hurts: deque[bool] = deque(maxlen=_OUT_OF)
        self._first_cost: float | None = None

    def check_spread(self, species: Report, before: Sketch, after: Sketch) -> None:
        """Takes the positions before and after a move."""
        earlier = self._earlier
        self._earlier = species.moves, after
        if species.shard.total == 1:
            return
        if not _is_trained(species):
            # Without gradients, coming together is how a run ends. Only starting so is a fault.
            if species.moves == 1 and not species.space.search and _is_one_point(before):
                self._warn(
                    "collapsed",
                    f"The swarm of {species.name!r} has collapsed: its particles start at one point, so the rule has "
                    "no direction for them. Use init='perturb', or init='uniform' with bounds.",
                )
        elif earlier is not None and earlier[1].names == before.names:
            way = before.length(before.centre - earlier[1].centre) / (species.moves - earlier[0])
            collapsed = way > _AT_REST * before.length(before.centre) and before.diversity < _COLLAPSED * way
            ways = self._ways_as_one
            ways.append(way if collapsed else 0.0)
            # Particles that settle into one minimum come together too, but they slow down as they do.
            if len(ways) == _COLLAPSED_FOR and min(ways) > max(ways) / 2:
                self._warn(
                    "collapsed",
                    f"The swarm of {species.name!r} has collapsed: its {species.shard.total} particles train as one "
                    f"model (diversity {before.diversity:.1g}). Give them different batches (batches='own' and a "
                    "loader with shuffle=True), weaken the rule's pull, or raise every_n_steps.",
                )

    def check_move(self, species: Report, before: Tensor, after: Tensor) -> None:
        """Takes every particle's fitness before and after a move."""
        if not _is_trained(species):
            return  # a search without gradients has to try worse points
        old, new = (float(species.cost(each[before.isfinite()]).median()) for each in (before, after))
        if self._first_cost is None:
            self._first_cost = old
        self._hurts.append(new - old > _HURT * max(abs(old), self._first_cost - old))
        if sum(self._hurts) >= _HURTS and self._hurts[-1]:
            self._warn(
                "hurting",
                f"The swarm steps of {species.name!r} keep hurting: {sum(self._hurts)} of the last {len(self._hurts)} "
                f"made the median particle much worse, the latest from {before.nanmedian():.4g} to "
                f"{after.nanmedian():.4g}. Lower the rule's coefficients (PSO() suits networks, PSO.classic() does "
                "not), or use init='perturb' if the particles start far apart.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            rank_zero_warn(message)


def _is_trained(species: Report) -> bool:
    return any(block.trained for block in species.blocks())


def _is_one_point(sketch: Sketch) -> bool:
    return sketch.diversity <= 1e-12 * sketch.length(sketch.centre)
