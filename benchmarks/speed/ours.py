"""Our contender: an ordinary module in a `SwarmModule`, through `Trainer.fit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.speed.agreement import flat_weights
from benchmarks.speed.timing import Clock, Timing, batches_for, make_trainer
from benchmarks.speed.workloads import Workload
from lightning_particles import SwarmModule

# The peers take gradient steps and nothing else, so no swarm step may fall inside the fit.
_GRADIENT_STEPS_ONLY = {"rule": None, "every_n_steps": 10**9, "fitness_batches": 1, "batches": "shared"}


def check_path(swarm: SwarmModule, vectorized: bool) -> None:
    if swarm.vectorized is not vectorized:
        raise AssertionError(f"The swarm has vectorized={swarm.vectorized}, but {vectorized} was expected.")


def _stop(trainer: L.Trainer, swarm: SwarmModule) -> None:
    assert swarm._state.fit is not None
    if any(group.execution.stopped_compiling for group in swarm._state.fit.groups):
        raise AssertionError("The swarm stopped compiling, so its time is not that of execution='compiled'.")
    trainer.should_stop = True


def swarm_fit(
    workload: Workload,
    steps: int,
    device: str,
    *,
    module: Callable[[nn.Module], L.LightningModule] | None = None,
    loader: DataLoader | None = None,
    callbacks: Iterable[L.Callback] = (),
    trainer_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Timing:
    """`settings` are `SwarmModule`'s. The weights returned are those of this process's particles."""

    def init(particle: Any, index: int) -> None:
        particle.net.load_state_dict(workload.start(index).state_dict())

    loader = workload.ready_batches(batches_for(steps)) if loader is None else loader
    clock = Clock(device, steps)
    swarm = SwarmModule(
        (module or workload.module)(workload.start(0)),
        workload.particles,
        init=init,
        seed=0,
        **(_GRADIENT_STEPS_ONLY | settings),
    )
    # The first epoch of a long fit. A compiled one would check itself on its last step.
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: _stop(trainer, swarm))
    make_trainer(device, [clock, stop, *callbacks], max_epochs=1000, **(trainer_options or {})).fit(swarm, loader)
    check_path(swarm, workload.vectorized and settings.get("execution") != "loop")
    return clock.timing(flat_weights(map(swarm.particle, swarm.local_particles)))


def swarm_with_own_batches(workload: Workload, steps: int, device: str, execution: str = "auto") -> Timing:
    loader = workload.shuffled(batches_for(steps))
    # The peers keep their data on the device too.
    loader.dataset.tensors = tuple(each.to(device) for each in loader.dataset.tensors)
    return swarm_fit(workload, steps, device, loader=loader, batches="own", execution=execution)
