"""The base of all rules."""

from torch import Tensor

from lightning_particles.population.candidate import Candidate
from lightning_particles.rules.view import Clock, IslandBetweenSteps, SwarmView


# No dataclass itself: LightningCLI takes a dataclass in a type hint to stand for itself alone.
class SwarmRule:
    """Subclass this as a frozen dataclass, and write `move`.

    A rule holds settings only. Its state lives in the view, which saves, shards and restores it. Every rank runs the
    same code, so calls of `swarm.mean` and `swarm.replace` must not depend on which particles a rank holds.
    """

    def begin(self, swarm: SwarmView) -> None:
        """Called once, when the starting particles have been scored."""

    def propose(self, swarm: SwarmView) -> list[Candidate]:
        """Points to score beside the particles. This also runs before validation, so it must change no state."""
        return []

    def move(self, swarm: SwarmView) -> None:
        """Edit `block.position` in place for the blocks of `swarm.blocks`. Bounds are enforced afterwards."""
        raise NotImplementedError(f"{type(self).__name__} must define move(self, swarm).")

    # The rest is internal, and serves the package's own rules. Every rank must give the same answers.

    def between_steps(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        """Act after any batch, and return whether the weights changed."""
        return False

    def schedule(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        """Set the searched values for the next batch, and return whether they changed."""
        return False

    def scores_averages(self) -> bool:
        """Whether the moving averages in the rule's state are scored too."""
        return False

    def survivors(self, cost: Tensor) -> list[int] | None:
        """The teams that the others join after a swarm step, or None if all stay as they are."""
        return None
