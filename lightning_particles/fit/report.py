"""What loggers and the package's callbacks see of a fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit import fold_means
from lightning_particles.fit.candidates import score_particles
from lightning_particles.fit.island import Island
from lightning_particles.fit.result import fittest
from lightning_particles.rules.view import Block
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.namespaces import EitherCallback
from lightning_particles.search.distributions import as_number


class Report:
    """A read-only window on one island. Its tensors may be views, and must not be edited."""

    # See `Island`.
    _SHOWN = frozenset({"name", "result", "shard", "main", "rule", "space", "sign", "fitness", "cost", "view", "moves"})

    def __init__(self, island: Island, folds: Sequence[Island] = ()) -> None:
        self._island, self.world = island, island.group.world
        self._folds = folds or [island]

    def __getattr__(self, name: str) -> Any:
        if name not in self._SHOWN:
            raise AttributeError(name)
        return getattr(self._island, name)

    @property
    def deaths(self) -> int:
        """The restarts so far, and those that the next move will make."""
        return self._island.restarts + self._island.dead

    def blocks(self) -> list[Block]:
        return self._island.blocks(self._island.trained)

    def fitness_now(self) -> Tensor:
        """Score every particle again, with no effect on the fit. This is collective."""
        own = {each: score_particles(each.group, each.scorer, each.rows)[0][:, 0] for each in self._folds}
        return torch.stack([self.world.gather_rows(fitness, each.shard) for each, fitness in own.items()]).mean(0)


class SwarmObserver(EitherCallback):
    """Every rank gets each call, so an observer may use collectives. It must change nothing."""

    def on_swarm_start(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        """The particles are in place, new or resumed. Resumed ones have not been scored."""

    def on_regrouped(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        """Teams have joined, or architectures were pruned, so these islands replace the earlier ones."""

    def on_before_move(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        """A swarm step has scored the particles."""

    def on_after_move(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        """It has restarted the dead ones, and the rule has moved them all."""


class Reporter:
    def __init__(self, trainer: Trainer, islands: Sequence[Island]) -> None:
        self._trainer, self._islands = trainer, islands

    def tell(self, event: str) -> None:
        """Call that method of every `SwarmObserver`."""
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SwarmObserver):
                getattr(callback, event)(self._trainer, self._reports())

    def log_scoring(self) -> None:
        """It goes straight to the loggers, since `log_every_n_steps` would drop most swarm steps."""
        trainer, metrics = self._trainer, self.show_scoring()
        if trainer.loggers:
            metrics |= self._searched_values()
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)

    def show_scoring(self) -> dict[str, float]:
        """Give callbacks and the progress bar the numbers of the latest scoring, and return them."""
        trainer, islands = self._trainer, self._islands
        best_fitness = islands[0].sign * fittest(*(each.result.bests.winner for each in islands)).cost
        # A resumed island has its results, but no scores of its own yet.
        by_team = [each.fitness if each.scores else each.result.scores.get("fitness", each.fitness) for each in islands]
        fitness = torch.cat(by_team)
        costs = islands[0].cost(fitness)
        metrics = {
            "swarm/best_fitness": best_fitness,
            "swarm/mean_fitness": float(fitness.nanmean()),
            "swarm/worst_fitness": float(fitness[costs.masked_fill(fitness.isnan(), -torch.inf).argmax()]),
            "swarm/restarts": float(sum(each.restarts + each.dead for each in islands)),
        }
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        trainer.progress_bar_metrics["swarm/best_fitness"] = best_fitness
        return metrics

    def _reports(self) -> list[Report]:
        """The first fold stands for all."""
        by_fold = [Report(folds[0], folds) for folds in fold_means.by_group(self._islands)]
        return by_fold or [Report(island) for island in self._islands]

    def _searched_values(self) -> dict[str, float]:
        return {
            f"search_{name}/particle_{index:03}": as_number(island.space.ranges[name], value)
            for island in self._islands
            if not island.result.fold
            for name, values in island.result.scores["values"].items()
            for index, value in enumerate(values, island.shard.first_index)
        }
