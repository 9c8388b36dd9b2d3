"""Refuse, before training, the Trainer set-ups under which a swarm would be wrong."""

from collections.abc import Sequence
from typing import Any

from lightning_particles.fit.settings import Settings
from lightning_particles.population.shard import ShardsParticles
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import (
    TRANSFER_HOOKS,
    LightningModule,
    SingleDeviceStrategy,
    Trainer,
    callbacks,
    is_param_in_hook_signature,
    overrides,
)
from lightning_particles.runtime.namespaces import DATA_MODULES, OLD, both, check_versions, namespace_of

# Each with its remedy.
_REFUSED_CALLBACKS = {
    "ModelPruning": "adds a mask to each weight, which a running fit cannot; use it on best_module() afterwards",
    "LearningRateFinder": "tries rates on a single model; use search={'lr': LogUniform(...)} in its place",
    "BatchSizeFinder": "tries batches on a single model; find the size with a plain Trainer first",
}


def check_namespaces(trainer: Any, modules: Sequence[LightningModule]) -> None:
    """A model of `pytorch_lightning` runs under either Trainer, since libraries leave their users no choice."""
    check_versions(trainer)
    own, sources = namespace_of(trainer), (lightning.train_source(trainer), *lightning.evaluation_sources(trainer))
    data = [each.instance for each in sources if isinstance(each.instance, DATA_MODULES)]
    for item in [*data, *modules] if own == OLD else data:
        if (other := namespace_of(item)) not in (own, None):
            raise TypeError(
                f"{type(item).__name__} comes from {other}, but the Trainer from {own}, and the two do not mix; write "
                f"`from {other} import Trainer`, and take the callbacks and loggers from there too."
            )


def check_strategy(trainer: Trainer) -> None:
    if not isinstance(trainer.strategy, (*both(SingleDeviceStrategy), ShardsParticles)):
        raise ValueError(
            f"A SwarmModule cannot run under {type(trainer.strategy).__name__}, which would mix different particles "
            "across ranks; use Trainer(strategy='particle_ddp'), or devices=1."
        )


def check_fit(trainer: Trainer, mains: Sequence[LightningModule], settings: Settings, has_data: bool) -> None:
    settings.check_complete()
    if lightning.syncs_batchnorm(trainer):
        raise ValueError(
            "sync_batchnorm=True would mix the statistics of different particles; leave it off, since every particle "
            "sees whole batches."
        )
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise ValueError("overfit_batches cannot reach a swarm's loader; use limit_train_batches with shuffle=False.")
    check_callbacks(trainer)
    for main in mains:
        _check_model(main, settings)
        if any(getattr(type(main), hook) is not getattr(type(mains[0]), hook) for hook in TRANSFER_HOOKS):
            raise ValueError(
                "The species transfer batches differently, but they are given the same ones; move that code into "
                "their steps, or into a LightningDataModule."
            )
    if settings.gradient and not has_data:
        raise ValueError("There is no training data; pass a loader or a data module to fit, or use gradient=False.")


def check_callbacks(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, problem in _REFUSED_CALLBACKS.items():
            if isinstance(callback, both(getattr(callbacks, kind))):
                raise ValueError(f"{type(callback).__name__} {problem}.")


def _check_model(main: LightningModule, settings: Settings) -> None:
    name = type(main).__name__
    for hook in ("training_step", "configure_optimizers"):
        if settings.gradient and not overrides(main, hook):
            raise ValueError(f"{name} has no {hook}; define it, or use gradient=False for swarm steps alone.")
    for step in (main.training_step, main.validation_step):
        if step is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise ValueError(f"{name} takes a dataloader_iter, which particles cannot share; take a batch instead.")
    if settings.asks_for_teams and not main.automatic_optimization:
        raise ValueError(
            f"{name} uses manual optimization, so its gradients cannot be pooled before its updates; leave out "
            "team_size, and use rule=PSO() in place of Halving."
        )
    if not any(True for _ in main.parameters()):
        raise ValueError(f"{name} has no parameters, so there is nothing to optimise; add an nn.Parameter.")
