"""How the package's callbacks hear of swarm steps."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_particles.fit.island import Evolution
from lightning_particles.runtime.lightning import Callback, Trainer


class SwarmObserver(Callback):
    """Every rank gets each call, so an observer may use collectives. It must change nothing."""

    def on_swarm_start(self, trainer: Trainer, species: Sequence[Evolution]) -> None:
        """The particles are in place, new or resumed. Resumed ones have not been scored."""

    def on_before_move(self, trainer: Trainer, species: Sequence[Evolution]) -> None:
        """A swarm step has scored the particles."""

    def on_after_move(self, trainer: Trainer, species: Sequence[Evolution]) -> None:
        """It has restarted the dead ones, and the rule has moved them all."""
