"""`particle_ddp`: Lightning's launchers and process group, with particles in place of data split over the ranks."""

import atexit
import signal
import time
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_particles.checkpoint import files, folders
from lightning_particles.fit.feed import world_of
from lightning_particles.population.shard import ShardsParticles
from lightning_particles.population.world import join_job, leave_job
from lightning_particles.runtime import lightning, pytorch
from lightning_particles.runtime.lightning import LightningModule, SIGTERMException, Trainer, TrainerFn
from lightning_particles.runtime.namespaces import DATA_MODULES, REGISTRIES, EitherDDPStrategy, both
from lightning_particles.swarm.module import SwarmModule

# How long a failing rank waits to learn whether the others failed with it.
_ROLL_CALL_SECONDS = 3.0


class ParticleDDPStrategy(EitherDDPStrategy, ShardsParticles):
    """Gives each rank a shard of the particles and all of the data. It takes the arguments of `DDPStrategy` too.

    Args:
        save_distributed_checkpoint: Whether a checkpoint is a folder to which each rank writes its own particles.
            Otherwise it is a file, for which rank 0 collects them.

    Example:
        `Trainer(strategy=ParticleDDPStrategy(save_distributed_checkpoint=True), devices=4)`
    """

    strategy_name = "particle_ddp"
    _together: bool | None = None

    def __init__(self, *args: Any, save_distributed_checkpoint: bool = False, **kwargs: Any) -> None:
        if not isinstance(save_distributed_checkpoint, bool):
            raise TypeError(f"save_distributed_checkpoint must be True or False, got {save_distributed_checkpoint!r}.")
        super().__init__(*args, **kwargs)
        self.save_distributed_checkpoint = save_distributed_checkpoint

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    @property
    @override
    def launcher(self) -> Any:
        launcher = super().launcher
        return launcher if launcher is None or self._start_method == "popen" else _Terminable(launcher)

    @override
    def connect(self, model: LightningModule) -> None:
        if not isinstance(model, SwarmModule):
            raise TypeError(
                f"strategy='particle_ddp' shards a SwarmModule, but got a {type(model).__name__}; "
                "wrap it as SwarmModule(model), or use strategy='ddp'."
            )
        self._together = None
        super().connect(model)

    @override
    def setup(self, trainer: Trainer) -> None:
        """As for one device: DDP would wrap the model, and outside a fit overwrite it with rank 0's."""
        assert self.accelerator is not None and self.model is not None
        if self.save_distributed_checkpoint:
            self._check_distributed_checkpoints(trainer)
        lightning.keep_samplers(trainer)
        # Logged values are already equal on all ranks.
        warnings.filterwarnings("ignore", message=r"It is recommended to use `self\.log\(.*sync_dist=True")
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        join_job(self.root_device, self._timeout)
        if self.world_size < (asked := self.num_nodes * self.num_processes):
            lightning.rank_zero_warn(
                f"The Trainer asks for {asked} devices, but {type(self.cluster_environment).__name__} has started "
                f"{self.world_size} of the ranks, so the other devices are idle. Start a task for each device, or pass "
                "plugins=LightningEnvironment() to let the Trainer start them."
            )

    @override
    def process_dataloader(self, dataloader: object) -> object:
        lightning.seed_workers_as_rank_zero(dataloader)
        return dataloader

    @override
    def ranks_are_together(self) -> bool:
        trainer = getattr(self.lightning_module, lightning.TRAINER, None)
        if not trainer or not trainer.interrupted:
            return True
        if self._together is None:
            self._together = self._roll_call(f"particles/interrupted/{trainer.global_step}")
        return self._together

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.ranks_are_together():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return super().broadcast(obj, src) if self.ranks_are_together() else obj

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self.ranks_are_together():
            warnings.warn(
                f"{filepath} was not written, because the other ranks' particles cannot be reached.", stacklevel=1
            )
        elif self.save_distributed_checkpoint:
            assert self.lightning_module is not None
            if storage_options is not None:
                raise TypeError("save_distributed_checkpoint=True takes no storage_options; leave them out.")
            folders.write(checkpoint, filepath, world_of(self.lightning_module.trainer))
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def on_exception(self, exception: BaseException) -> None:
        """Close the connections, so that ranks waiting in a collective fail now even if this process lives on."""
        if not dist.is_initialized() or self.ranks_are_together():
            return
        with suppress(Exception):
            if dist.get_backend() == "gloo":
                dist.destroy_process_group()
                return
            # NCCL's cannot be closed while others are in a collective, and a rank that waits for its GPU hears nothing.
            lightning.exit_without_destroying_groups()
            if self._start_method == "popen" and self.launcher is not None:
                atexit.register(self.launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))
            leave_job()

    def _check_distributed_checkpoints(self, trainer: Trainer) -> None:
        if not isinstance(self.checkpoint_io, files.SafeCheckpointIO):
            raise ValueError(
                f"save_distributed_checkpoint=True writes its own files, so it cannot use the plugin "
                f"{type(self.checkpoint_io).__name__}; leave out one of the two."
            )
        for callback in trainer.checkpoint_callbacks:
            folders.check_path(getattr(callback, "dirpath", ""))

    def _roll_call(self, key: str) -> bool:
        """A collective would hang if some rank is still training, so ask through the store."""
        with suppress(Exception):  # the store goes with rank 0
            store, deadline = pytorch.default_store(), time.monotonic() + _ROLL_CALL_SECONDS
            present = store.add(key, 1)
            while present % self.world_size and time.monotonic() < deadline:
                time.sleep(0.02)
                present = store.add(key, 0)
            if present % self.world_size == 0:
                return True
            store.add(key, -1)
        return False

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        for suffix, start_method in (("", "popen"), ("_spawn", "spawn"), ("_notebook", "fork")):
            description = f"Particles sharded over ranks, with start_method={start_method!r}"
            name = cls.strategy_name + suffix
            strategy_registry.register(name, cls, description=description, override=True, start_method=start_method)


class _Terminable:
    """A launcher of workers. On SIGTERM Lightning's would end cleanly, with no hook run, and be waited for in vain."""

    def __init__(self, launcher: Any) -> None:
        self._launcher = launcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def launch(self, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if trainer is not None:
            # Lightning attaches the model and its data in the workers, but this process goes on to use both.
            vars(trainer.lightning_module)[lightning.TRAINER] = trainer
            if trainer.state.fn == TrainerFn.FITTING:
                _, training, validation, module = args[:4]
                module = training if isinstance(training, DATA_MODULES) else module
                trainer.lightning_module._keep_validation_data(validation if module is None else module)
        return self._launcher.launch(partial(_in_worker, trainer, function), *args, trainer=trainer, **kwargs)


def _in_worker(trainer: Trainer, function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except both(SIGTERMException) as exception:
        lightning.interrupt(trainer, exception)
        raise SystemExit(128 + signal.SIGTERM) from exception


for _registry in REGISTRIES:
    ParticleDDPStrategy.register_strategies(_registry)
