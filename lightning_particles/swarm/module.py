"""`SwarmModule`: its arguments, and when each kind of step happens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_particles.fit.face import Lineage
from lightning_particles.fit.fit import Position
from lightning_particles.fit.report import report
from lightning_particles.fit.settings import DEFAULT_INTERVAL, Settings, per_species, species_of
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.rules import PSO, SwarmRule
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.search.space import Distribution
from lightning_particles.swarm.lifecycle import Lifecycle, global_seed

_DEFAULT_RULE = PSO()


class SwarmModule(Lifecycle):
    """Trains a population of copies of an unmodified LightningModule, with gradient steps and swarm steps in turn.

    Args:
        model: The module to train, or several by species name. It is copied, and left untouched.
        particles: The size of each species, or a size for each name.
        rule: How a swarm step moves the particles, or a rule for each name. None leaves them independent.
        every_n_steps: The optimizer steps between swarm steps. The default is 50, and 1 with ``gradient=False``.
        fitness: A name that validation logs, or ``fn(module, batch)``. The default is the validation loss.
        mode: Whether a lower or a higher fitness is better.
        fitness_batches: How many batches a scoring uses; None for all.
        gradient: False takes swarm steps alone, which need no optimizer and no data.
        init: How particles start: "perturb", "copy", "reset", "uniform", or ``fn(module, index)`` editing in place.
        batches: Whether each particle has its own shuffle of the training set.
        search: Hyperparameters that each particle carries: settings of the optimizer, or numeric attributes.
        param_config: Switches and tags by parameter name or glob, as for ``set_param_config``.
        execution: "auto" vectorizes where a probe shows that this gives the loop's result.
        seed: Keys all randomness. None follows ``seed_everything``.
    """

    def __init__(
        self,
        model: LightningModule | Mapping[str, LightningModule],
        particles: int | Mapping[str, int] = 8,
        *,
        rule: SwarmRule | Mapping[str, SwarmRule | None] | None = _DEFAULT_RULE,
        every_n_steps: int | None = None,
        fitness: str | Callable[[Any, Any], Any] | None = None,
        mode: Literal["min", "max"] = "min",
        fitness_batches: int | None = 16,
        gradient: bool = True,
        init: Literal["perturb", "copy", "reset", "uniform"] | Callable[[Any, int], object] = "perturb",
        batches: Literal["own", "shared"] = "own",
        search: Mapping[str, Distribution] | None = None,
        param_config: Mapping[str, Mapping[str, Any]] | None = None,
        execution: Literal["auto", "vectorized", "loop"] = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        models = species_of(model)
        self._settings = Settings(
            particles=per_species("particles", particles, list(models)),
            rule=per_species("rule", rule, list(models)),
            every_n_steps=(DEFAULT_INTERVAL if gradient else 1) if every_n_steps is None else every_n_steps,
            fitness=fitness,
            mode=mode,
            fitness_batches=fitness_batches,
            gradient=gradient,
            init=init,
            batches=batches,
            search={} if search is None else search,  # type: ignore[arg-type]
            execution=execution,
            seed=seed,
        )
        self._seed = global_seed() if seed is None else int(seed)
        self._adopt(models)
        self._late_configs = self._configure(param_config or {}, final=False)
        lightning.set_hyperparameters(self, self._settings.hyperparameters() | self._model_hyperparameters())

    # The algorithm: step, score, agree, move.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        run = self._fit
        loss = run.gradient_step(batch_idx) if self._settings.gradient else None
        for _ in range(0 if self.automatic_optimization else run.take_manual_steps()):
            lightning.count_manual_step(self.trainer)
        return torch.zeros((), device=self.device) if loss is None else loss

    def _finish_batch(self, batch_idx: int) -> None:
        run, trainer = self._fit, self.trainer
        run.call("on_train_batch_end", lambda each, batches, row: (each.colony.output(row), batches.of(row), batch_idx))
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        total = trainer.fit_loop.total_batch_idx + 1
        run.position = Position(trainer.current_epoch, batch_idx + 1, total, last, validated=False)
        interval = self._settings.every_n_steps
        if trainer.global_step // interval > self._last_step // interval:
            run.assess(scheduled=True)
            report(trainer, run.species, self.best_fitness)
            run.move()
        self._last_step = trainer.global_step

    def _enter_evaluation(self) -> Lineage:
        """During a fit the current leader is validated; otherwise the best."""
        run = self._run
        if run and run.started:
            run.refresh(scheduled=lightning.validation_is_due(self.trainer))
            run.position.validated = True
            leading = [each for each in self._lineages.values() if each.leader]
            lineage = min(leading, key=lambda each: each.leader.cost if each.leader else 0)
            lineage.show(lineage.leader)
        else:
            lineage = self._show_best()
        seed_all(derive(self._seed or 0, "evaluation", self.trainer.global_step), self.device)
        return lineage

    def _leave_evaluation(self, lineage: Lineage) -> None:
        if self._run and not (self._run.resumed and self.trainer.sanity_checking):
            self._run.pass_on_validation(lineage)
        lineage.forget_shown()

    def __setattr__(self, name: str, value: Any) -> None:
        """A callback written for the plain model would otherwise set an attribute that no particle reads."""
        if name == lightning.CURRENT_HOOK:  # Lightning sets this some 45 times in each step
            vars(self)[name] = value
            return
        faces = (lineage.face for lineage in vars(self).get("_lineages", {}).values())
        foreign = not name.startswith("_") and name not in vars(self) and not hasattr(type(self), name)
        if foreign and not callable(value) and any(name in vars(face) for face in faces):
            raise AttributeError(
                f"Setting {name!r} on the swarm would not reach its particles; set it in a hook of the model."
            )
        super().__setattr__(name, value)

    def _adopt(self, models: Mapping[str, LightningModule]) -> None:
        for name, model in models.items():
            if isinstance(model, SwarmModule):
                raise TypeError("model is already a SwarmModule; pass the plain model, or its best_module().")
            if hasattr(self, name):
                raise ValueError(f"The species name {name!r} is an attribute of every SwarmModule; choose another.")
        self._lineages = {name: Lineage(name, model) for name, model in models.items()}
        faces = [lineage.face for lineage in self._lineages.values()]
        for name, face in zip(models, faces, strict=True):
            self.add_module(name, face)
        self.automatic_optimization = faces[0].automatic_optimization or not self._settings.gradient
        self.prepare_data_per_node = faces[0].prepare_data_per_node
        self._mirror_hooks()

    def _model_hyperparameters(self) -> dict[str, Any]:
        return {
            f"{name}/{key}": value
            for name, lineage in self._lineages.items()
            for key, value in lineage.face.hparams.items()
            if isinstance(value, int | float | str) and not key.startswith("_")
        }
