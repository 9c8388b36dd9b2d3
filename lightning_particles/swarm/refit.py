"""Trains one plain model anew, as the winner was trained."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_particles.data.passes import Passes
from lightning_particles.fit.report import SwarmObserver
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import Unsaved
from lightning_particles.fit.state import SwarmState
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.start import reset_layers
from lightning_particles.population.storage import is_inexact
from lightning_particles.population.world import as_real
from lightning_particles.replica.slots import placed
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import (
    LightningModule,
    SingleDeviceStrategy,
    Trainer,
    callbacks,
    rank_zero_warn,
)
from lightning_particles.runtime.namespaces import DATA_MODULES, TRAINERS, both
from lightning_particles.runtime.patches import without_process_group
from lightning_particles.search.history import schedule
from lightning_particles.swarm.replay import ScheduleReplay
from lightning_particles.swarm.starts import Untrained
from lightning_particles.swarm.trainers import trainer_like

# Of the steps. It was chosen on the validation split of `benchmarks/quality/refit.py`.
_AVERAGED_SHARE = 1 / 24


def refit(
    state: SwarmState, starts: Mapping[str, Untrained], data: Any, trainer: Trainer | None, earlier: Trainer | None
) -> Any:
    """`earlier` is the Trainer of the fit, if that ran in this process."""
    main, best = state.best()
    result = next(each for each in state.results if each.winner is best)
    _check(state, result, best, data)
    model = starts[result.species].model(main.name, state.architectures.get(main.name), earlier).train()
    trainer = trainer_like(model, result.training, limit_val_batches=0) if trainer is None else trainer
    _check_trainer(trainer, team_of(state))
    if not best.step:
        rank_zero_warn("The best is a particle as it started, so refit has no step to take.")
    if result.training.get("own_rates"):
        rank_zero_warn(
            "A hook or a callback gave each team rates of its own. refit repeats those of the team that led at each "
            "step, which may not have been the winner."
        )
    given, replay = trainer.callbacks, _Refit(state, result, best)  # type: ignore[attr-defined]
    trainer.callbacks = [replay, *(each for each in given if not isinstance(each, SwarmObserver))]  # type: ignore[attr-defined]
    try:
        replay.set_limits(trainer)
        # On one device it must not wait for the other ranks of the fit, as a metric would.
        with without_process_group() if isinstance(trainer.strategy, both(SingleDeviceStrategy)) else nullcontext():
            trainer.fit(model, **{"datamodule" if isinstance(data, DATA_MODULES) else "train_dataloaders": data})
    finally:
        replay.close()
        trainer.callbacks = [each for each in trainer.callbacks if each is not replay]  # type: ignore[attr-defined]
    lightning.note_hyperparameters(model)
    return model.eval()


def team_of(state: SwarmState) -> int:
    """How many different batches a step of the winner had."""
    best = state.best()[1]
    result = next(each for each in state.results if each.winner is best)
    return best.team if result.training.get("own_batches") else 1


def _check(state: SwarmState, result: IslandResult, best: Candidate, data: Any) -> None:
    if not state.settings.gradient:
        raise ValueError("refit repeats the winner's gradient steps, and gradient=False took none; use best_module().")
    if best.step is None or not result.training:
        raise ValueError(
            "The best comes from a checkpoint that does not say how it was trained; use ScheduleReplay with "
            "best_schedule, or fit again."
        )
    if isinstance(state.settings.init, Unsaved):
        raise ValueError(
            f"The checkpoint could not hold your init ({state.settings.init.name}); to refit, pass init= to "
            "load_from_checkpoint again."
        )
    if isinstance(data, (*TRAINERS, Tensor)) or (
        isinstance(data, torch.utils.data.Dataset) and not isinstance(data, torch.utils.data.IterableDataset)
    ):
        raise TypeError(
            f"data must be a DataLoader with the fit's batch size, or a data module; got a {type(data).__name__}."
        )


def _check_trainer(trainer: Trainer, team: int) -> None:
    if not isinstance(trainer, TRAINERS):
        raise TypeError(f"trainer must be a Trainer or None, got {trainer!r}.")
    if trainer.global_step or trainer.current_epoch:
        raise ValueError(f"trainer has already taken {trainer.global_step} steps; pass a new Trainer to refit.")
    if team % trainer.world_size:
        raise ValueError(
            f"A step of the winner had {team} batches, which the {trainer.world_size} ranks of trainer cannot divide "
            f"among them; use a number of devices that divides {team}."
        )


class _Refit(ScheduleReplay):
    """Beside the searched values it repeats the rates, the batches of a step, the averaging and the length."""

    def __init__(self, state: SwarmState, result: IslandResult, best: Candidate) -> None:
        settings, table = state.settings, state.mains[result.group].table
        evolving = best.trail.get("names", ())
        pairs = schedule(best.trail, best.hyperparameters, settings.search) if evolving else []
        super().__init__([(step, {name: values[name] for name in evolving}) for step, values in pairs])
        self.load_state_dict({"bases": result.training["bases"]})
        self._training, self._rates = result.training, result.rates
        self._length, self._team = best.step or 0, team_of(state)
        self._sharing = settings.particles[result.species] if settings.batches == "split" else 1
        self._init, self._index = settings.init, best.particle
        configs = dict(zip(table.names, table.configs, strict=True))
        self._bounds = {name: each.bounds for name, each in configs.items() if each.bounds}
        self._moved = {name: best.tensors[name].cpu() for name, each in configs.items() if each.operational}
        self._horizon = _horizon(result, best)
        self._averages: dict[str, Tensor] = {}
        self._settings: dict[tuple[int, str], Any] = {}
        self._applied = self._last_step = self._step_of_epoch = 0
        self._changes = ExitStack()

    def set_limits(self, trainer: Trainer) -> None:
        """The Trainer looks as long as the fit's did, since the model may anneal something over that length."""
        earlier, loop = self._training, trainer.fit_loop
        loop.max_epochs = earlier["max_epochs"] if self._length else 0
        loop.epoch_loop.max_steps = max(earlier["max_steps"], self._length) if earlier["max_steps"] >= 0 else -1
        loop.min_epochs = loop.epoch_loop.min_steps = None
        members = self._team // trainer.world_size
        trainer.accumulate_grad_batches = earlier["accumulate_grad_batches"] * members
        if isinstance(trainer.limit_train_batches, int):
            trainer.limit_train_batches *= members
        if trainer.gradient_clip_val is None:
            trainer.gradient_clip_val = earlier["gradient_clip_val"]
            trainer.gradient_clip_algorithm = earlier["gradient_clip_algorithm"]

    def close(self) -> None:
        self._changes.close()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        validates = bool(trainer.limit_val_batches) and lightning.validation_source(trainer).is_defined()

        def is_in_the_way(each: Any) -> bool:
            needs_scores = isinstance(each, both(callbacks.ModelCheckpoint)) and each.monitor and not validates
            return bool(needs_scores) or isinstance(each, both(callbacks.EarlyStopping))

        trainer.callbacks = [each for each in trainer.callbacks if not is_in_the_way(each)]  # type: ignore[attr-defined]
        if self._team > 1 or self._sharing > 1:
            wrap = partial(self._for_the_team, trainer, trainer.strategy.process_dataloader)
            self._changes.enter_context(placed([((vars(trainer.strategy), "process_dataloader"), wrap)]))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_weights(trainer, pl_module)
        # What a plateau scheduler did is among the rates, and it would ask for a validation.
        idle = [each.scheduler for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        for config in trainer.lr_scheduler_configs:
            config.reduce_on_plateau = False
        step = partial(_step_scheduler, pl_module.lr_scheduler_step, idle)
        self._changes.enter_context(placed([((vars(pl_module), "lr_scheduler_step"), step)]))
        super().on_fit_start(trainer, pl_module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_of_epoch = trainer.global_step
        self._set_rates(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._set_rates(trainer)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    @override
    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._last_step:
            return
        self._last_step = trainer.global_step
        self._keep_in_bounds(pl_module)
        averaged = _averaged_tensors(pl_module) if self._horizon > 1 else {}
        for name, tensor in averaged.items():
            self._averages.setdefault(name, tensor.clone()).lerp_(tensor, 1 / self._horizon)
        if trainer.global_step >= self._length:
            trainer.should_stop = True
            for name, tensor in averaged.items():
                tensor.copy_(self._averages[name])

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Less data has shorter epochs, and so needs more of them."""
        if trainer.current_epoch + 1 == trainer.max_epochs and self._step_of_epoch < trainer.global_step < self._length:
            trainer.fit_loop.max_epochs = trainer.current_epoch + 2

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close()
        if trainer.global_step < self._length:
            rank_zero_warn(f"refit was stopped after {trainer.global_step} of the winner's {self._length} steps.")

    def _for_the_team(self, trainer: Trainer, process: Any, loader: Any) -> Any:
        loader = process(loader)
        return Passes(loader, self._team, self._sharing, trainer.world_size) if trainer.training else loader

    @torch.no_grad()
    def _start_weights(self, trainer: Trainer, module: LightningModule) -> None:
        optimized = {id(each) for own in trainer.optimizers for group in own.param_groups for each in group["params"]}
        trained = [name for name, each in module.named_parameters() if each.requires_grad and id(each) in optimized]
        if callable(self._init):
            self._init(module, self._index)
        elif self._init == "reset":
            reset_layers(module, trained)
        if trainer.world_size > 1 and self._init not in ("perturb", "copy"):
            for parameter in module.parameters():
                parameter.copy_(trainer.strategy.broadcast(parameter.cpu()))
        for name, parameter in module.named_parameters():
            if name in self._moved and name not in trained:  # only the swarm could find these
                parameter.copy_(self._moved[name])
        self._keep_in_bounds(module)

    def _keep_in_bounds(self, module: LightningModule) -> None:
        for name, bounds in self._bounds.items():
            as_real(module.get_parameter(name).detach()).clamp_(*bounds)

    def _set_rates(self, trainer: Trainer) -> None:
        while self._applied < len(self._rates) and self._rates[self._applied][0] <= trainer.global_step:
            self._settings |= self._rates[self._applied][1]
            self._applied += 1
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        for (place, key), value in self._settings.items():
            if place < len(groups):
                own = groups[place].get(key)
                groups[place][key] = own.fill_(value) if isinstance(own, Tensor) else value


def _horizon(result: IslandResult, best: Candidate) -> float:
    """The steps over which the weights are averaged. A longer average stands in for one over several teams."""
    if best.label.startswith("particle"):
        return 1.0
    over_teams = _AVERAGED_SHARE * (best.step or 0) if best.team < result.count else 0.0
    return max(1.0, result.training["horizon"], over_teams)


def _step_scheduler(step: Any, idle: list[Any], scheduler: Any, metric: Any) -> None:
    """The rate that it sets is overwritten, but the model may read its count."""
    if not any(scheduler is each for each in idle):
        with suppress(ValueError):  # one that was built for less data refuses to go past its end
            step(scheduler, metric)


def _averaged_tensors(module: LightningModule) -> dict[str, Tensor]:
    statistics = {name: each for name, each in module.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return {
        name: each for name, each in module.named_parameters() if each.requires_grad and is_inexact(each)
    } | statistics
