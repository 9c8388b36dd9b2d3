"""What loggers and the package's callbacks see of a fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.island import Island, own_scores
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.namespaces import EitherCallback
from lightning_particles.search.distributions import as_number


class Report:
    """A read-only window on one island. Its tensors may be views, and must not be edited."""

    # See `Island`.
    _SHOWN = frozenset({"name", "record", "shard", "main", "rule", "space", "sign", "fitness", "view", "moves"})

    def __init__(self, island: Island) -> None:
        self._island, self.cost, self.blocks, self.world = island, island.cost, island.blocks, island.group.world

    def __getattr__(self, name: str) -> Any:
        if name not in self._SHOWN:
            raise AttributeError(name)
        return getattr(self._island, name)

    @property
    def deaths(self) -> int:
        """The restarts so far, and those that the next move will make."""
        return self._island.restarts + self._island.dead

    def fitness_now(self) -> Tensor:
        """Score every particle again, with no effect on the fit. This is collective."""
        island = self._island
        return self.world.gather_rows(own_scores(island.group, island.scorer, island.rows), self.shard)


class SwarmObserver(EitherCallback):
    """Every rank gets each call, so an observer may use collectives. It must change nothing."""

    def on_swarm_start(self, trainer: Trainer, species: Sequence[Report]) -> None:
        """The particles are in place, new or resumed. Resumed ones have not been scored."""

    def on_pruned(self, trainer: Trainer, species: Sequence[Report]) -> None:
        """Shapes have given up their particles, so these islands replace the earlier ones. None has been scored."""

    def on_before_move(self, trainer: Trainer, species: Sequence[Report]) -> None:
        """A swarm step has scored the particles."""

    def on_after_move(self, trainer: Trainer, species: Sequence[Report]) -> None:
        """It has restarted the dead ones, and the rule has moved them all."""


def log_scoring(trainer: Trainer, species: Sequence[Report], best_fitness: float) -> None:
    """Log the latest scoring. It goes straight to the loggers, since `log_every_n_steps` would drop most of them."""
    fitness = torch.cat([each.fitness for each in species])
    costs = torch.cat([each.cost(each.fitness) for each in species])
    metrics = {
        "swarm/best_fitness": best_fitness,
        "swarm/mean_fitness": float(fitness.nanmean()),
        "swarm/worst_fitness": float(fitness[costs.masked_fill(fitness.isnan(), -torch.inf).argmax()]),
        "swarm/restarts": float(sum(each.deaths for each in species)),
    }
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    trainer.progress_bar_metrics["swarm/best_fitness"] = best_fitness
    for each in species if trainer.loggers else ():
        for name, values in each.record.scores["values"].items():
            for index, value in enumerate(values, each.shard.first_index):
                metrics[f"search_{name}/particle_{index:03}"] = as_number(each.space.ranges[name], value)
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
