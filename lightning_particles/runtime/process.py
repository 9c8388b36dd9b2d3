"""The package's printed lines, and the ranks that share this process's memory."""

import logging

from lightning_particles.runtime.lightning import Trainer

# A child of Lightning's logger, so that it is shown and silenced with Lightning's own lines.
console = logging.getLogger("lightning.pytorch.particles")


def ranks_on_device(trainer: Trainer) -> int:
    """How many ranks share this one's memory."""
    return trainer.num_devices if trainer.strategy.root_device.type == "cpu" else 1
