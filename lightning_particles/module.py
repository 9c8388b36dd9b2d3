"""`SwarmModule`: when each kind of step happens."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from lightning_particles import internals, resume, support
from lightning_particles.checkpoint import SafeCheckpointIO
from lightning_particles.execution.colony import console
from lightning_particles.execution.particle_state import on_cpu
from lightning_particles.execution.seat import overrides, unseat
from lightning_particles.facades import facades
from lightning_particles.lineage import Lineage
from lightning_particles.particles import ParamConfig
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.report import report
from lightning_particles.results import Results
from lightning_particles.rules import PSO, SwarmRule
from lightning_particles.run import Position, Run, world_of
from lightning_particles.search import Distribution
from lightning_particles.settings import DEFAULT_INTERVAL, Settings, per_species, species_of

_DEFAULT_RULE = PSO()


class SwarmModule(Results):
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
        self._seed = _global_seed() if seed is None else int(seed)
        self._adopt(models)
        self._late_configs = self._configure(param_config or {}, final=False)
        self._last_step = 0
        self._closing_epoch = False
        internals.set_hyperparameters(self, self._settings.hyperparameters() | self._model_hyperparameters())

    # The algorithm: step, score, agree, move.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        run = self._fit
        loss = run.gradient_step(batch_idx) if self._settings.gradient else None
        for _ in range(0 if self.automatic_optimization else run.take_manual_steps()):
            internals.count_manual_step(self.trainer)
        return torch.zeros((), device=self.device) if loss is None else loss

    def _finish_batch(self, batch_idx: int) -> None:
        run, trainer = self._fit, self.trainer
        run.call("on_train_batch_end", lambda each, batches, row: (each.colony.output(row), batches.of(row), batch_idx))
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        run.position = Position(trainer.current_epoch, batch_idx + 1, run.position.total + 1, last, validated=False)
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
            run.refresh(scheduled=internals.validation_is_due(self.trainer))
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
        lineage.face_changes()
        lineage.forget_shown()

    # The start of a fit.

    def configure_callbacks(self) -> list[Callback]:
        own = next(iter(self._lineages.values())).face.configure_callbacks()
        return [*([own] if isinstance(own, Callback) else own), _BeforeCheckpoints()]

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        support.check_strategy(trainer)
        self._park()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()
        self._set_up, self._evaluated = True, None
        self._seat_faces()
        self._on_all_faces("setup", stage)
        if self._seed is None:
            self._seed = _global_seed()
        self._seed = world_of(trainer).share_object(
            int(torch.randint(2**62, ())) if self._seed is None else self._seed, 0
        )
        if stage == "fit":
            self._run = Run(self, list(self._lineages.values()), self._settings, self._seed)

    def train_dataloader(self) -> Any:
        return self._fit.feed()

    def configure_optimizers(self) -> Any:
        run = self._fit
        support.check_fit(
            self.trainer, [lineage.face for lineage in self._lineages.values()], self._settings, run.has_data
        )
        for lineage in self._lineages.values():
            lineage.follow_structure()
            lineage.forget_shown()
        self._late_configs = self._configure({} if run.resumed else self._late_configs, final=True)
        self._show_best()
        run.build()
        return facades([each.colony for each in run.species], self.automatic_optimization)

    def on_fit_start(self) -> None:
        run = self._fit
        self._seed = run.seed
        run.call("on_fit_start")
        self._on_all_faces("on_fit_start")
        for each in run.species:
            each.note_frozen()
        if run.resumed or resume.can_continue(run, self._parked):
            assert self._parked is not None
            resume.restore(run, self._parked)
        else:
            if any(lineage.result for lineage in self._lineages.values()) and self.trainer.is_global_zero:
                console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
            run.scatter()
        for each in run.species:
            each.settle()
        run.reseed("start")

    def on_train_start(self) -> None:
        run, earlier = self._fit, self._parked
        run.call("on_train_start")
        run.fix_fitness()
        self._last_step, self._parked, self._resume_point = self.trainer.global_step, None, None
        if run.resumed and earlier:
            resume.settle_trainer(self.trainer, earlier)
            run.note_resume()
        if not (run.resumed and earlier and earlier["fitness_digest"] == run.fitness_digest):
            resume.rescore(run)
            run.assess(scheduled=True)
            report(self.trainer, run.species, self.best_fitness)
            for each in run.species:
                if each.rule and each.view:
                    each.rule.begin(each.view)
        run.started = True
        run.tell("on_swarm_start")

    # The user's training hooks, on every particle.

    def on_train_epoch_start(self) -> None:
        self._fit.call("on_train_epoch_start")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        run = self._fit
        run.take_batches(batch, batch_idx)
        if not any(overrides(lineage.face, "on_train_batch_start") for lineage in self._lineages.values()):
            return None
        answers = run.call("on_train_batch_start", lambda each, batches, row: (batches.own(row), batch_idx))
        return -1 if run.world.maximum(-1 in answers) else None

    def on_train_epoch_end(self) -> None:
        run, trainer = self._fit, self.trainer
        whole = run.position.last or trainer.is_last_batch
        hooks = ("on_train_epoch_end", "on_train_end", "on_fit_end")
        if not whole and any(overrides(each.lineage.face, hook) for each in run.species for hook in hooks):
            self._resume_point = on_cpu(resume.export(run), copy=True)
        run.call("on_train_epoch_end")
        run.close_epoch()
        if whole:
            # Lightning would do this after its checkpoints are saved, and not at all in a resumed epoch.
            self._closing_epoch = True
            internals.step_plateau_schedulers(trainer)
            self._closing_epoch = False
            run.position = Position(trainer.current_epoch + 1, 0, run.position.total)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        colony = next(each.colony for each in self._fit.species if each.name == scheduler.species)
        config = colony.shown.schedulers[scheduler.position]
        if self._closing_epoch or not (config.reduce_on_plateau and config.interval == "epoch"):
            colony.step_scheduler(scheduler.position, metric)

    def on_train_end(self) -> None:
        run = self._fit
        run.call("on_train_end")
        run.refresh(scheduled=False)
        report(self.trainer, run.species, self.best_fitness)

    def on_fit_end(self) -> None:
        self._fit.call("on_fit_end")

    def teardown(self, stage: str) -> None:
        self._on_all_faces("teardown", stage)
        self._park()
        self._show_best()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [each for each in callbacks if not isinstance(each, _BeforeCheckpoints)]

    # The particles run their own backward passes and clipping.

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        pass

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def _fit(self) -> Run:
        assert self._run is not None, "this hook belongs to Trainer.fit"
        return self._run

    def _park(self) -> None:
        """Keep the population as plain data, and let go of everything that belongs to the Trainer."""
        if self._run and self._run.started:
            self._note_paths()
            self._parked = resume.export(self._run)
        if self._run:
            self._run.close()
        self._run, self._set_up = None, False
        for lineage in self._lineages.values():
            lineage.table.roles = None
            unseat(lineage.face)

    def __getstate__(self) -> dict[str, Any]:
        if self._set_up and self.trainer.state.status == "running":
            raise RuntimeError("A SwarmModule cannot be copied while it runs; use best_module() or particle(i).")
        self._park()
        return super().__getstate__()

    def __setattr__(self, name: str, value: Any) -> None:
        """A callback written for the plain model would otherwise set an attribute that no particle reads."""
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

    def _configure(self, configs: Mapping[str, Mapping[str, Any]], final: bool) -> dict[str, Mapping[str, Any]]:
        """Apply `param_config`, and return what must wait for layers that `setup` builds."""
        if not isinstance(configs, Mapping) or not all(isinstance(each, Mapping) for each in configs.values()):
            raise TypeError(f"param_config must look like {{'backbone.*': {{'operational': False}}}}, got {configs!r}.")
        late = not final and any(lineage.builds_late for lineage in self._lineages.values())
        for name, options in configs.items():
            ParamConfig(**options) if late else self.set_param_config(name=name, **options)
        return dict(configs) if late else {}

    def _model_hyperparameters(self) -> dict[str, Any]:
        return {
            f"{name}/{key}": value
            for name, lineage in self._lineages.items()
            for key, value in lineage.face.hparams.items()
            if isinstance(value, int | float | str) and not key.startswith("_")
        }


class _BeforeCheckpoints(Callback):
    """Lightning runs this after the other callbacks but before `ModelCheckpoint`, and the module's hooks after it."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(pl_module, SwarmModule):
            pl_module._finish_batch(batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, SwarmModule):
            pl_module._end("on_validation_end")


def _global_seed() -> int | None:
    """What `seed_everything` was given."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)
