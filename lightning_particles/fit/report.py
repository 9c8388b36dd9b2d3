"""The names under which a fit logs the swarm."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lightning_particles.fit.island import Evolution
from lightning_particles.runtime.lightning import Trainer


def report(trainer: Trainer, species: Sequence[Evolution], best_fitness: float) -> None:
    """Log the latest scoring. It goes straight to the loggers, since `log_every_n_steps` would drop most of them."""
    fitness = torch.cat([each.fitness for each in species])
    costs = torch.cat([each.judge.cost(each.fitness) for each in species])
    metrics = {
        "swarm/best_fitness": best_fitness,
        "swarm/mean_fitness": float(fitness.nanmean()),
        "swarm/worst_fitness": float(fitness[costs.masked_fill(fitness.isnan(), -torch.inf).argmax()]),
        "swarm/restarts": float(sum(each.deaths for each in species)),
    }
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    trainer.progress_bar_metrics["swarm/best_fitness"] = best_fitness
    for each in species if trainer.loggers else ():
        searched = each.view.searched if each.view else {}
        for name, positions in searched.items():
            for index, position in enumerate(positions.tolist(), each.shard.first_index):
                metrics[f"search_{name}/particle_{index:03}"] = each.space.search[name].at(position)
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
