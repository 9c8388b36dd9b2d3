"""What both callbacks need: a swarm to observe, and somewhere to write."""

from typing import Any

from typing_extensions import override

from lightning_particles.fit.report import SwarmObserver
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.swarm.board import boards
from lightning_particles.swarm.module import SwarmModule


class SwarmCallback(SwarmObserver):
    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The same Trainer may go on to test `best_module()`, which is a plain module.
        if stage == "fit" and not isinstance(pl_module, SwarmModule):
            raise TypeError(
                f"{type(self).__name__} observes a SwarmModule, but the Trainer fits a {type(pl_module).__name__}; "
                "wrap it as SwarmModule(model), or remove the callback."
            )


def writers(trainer: Trainer) -> list[Any]:
    return [board.experiment for board in boards(trainer)]


def tag(species: str, name: str) -> str:
    """TensorBoard groups by what stands before the first slash, so each species gets a section."""
    return f"species_{species}/{name}"
