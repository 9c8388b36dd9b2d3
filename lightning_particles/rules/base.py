"""The base of all rules."""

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

    def between_steps(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        """Internal: act after a batch that ends in no swarm step, and return whether the particles changed."""
        return False
