"""Fits that need a process of their own: `script.py raise RANK`, or `script.py compile`."""

import os
import sys
from pathlib import Path

import lightning as L
import torch

from lightning_particles import SwarmModule
from tests.support.basics import Noisy, built, loader, trainer, val_loader


class Raises(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        Path(f"pid_{os.getpid()}").touch()
        if trainer.global_step == 5 and trainer.global_rank == int(sys.argv[2]):
            raise ZeroDivisionError


def fit_until_a_rank_raises():
    """The other rank then waits for it on its device, to pool their gradients."""
    fit = trainer(accelerator="cuda", devices=2, strategy="particle_ddp", callbacks=[Raises()])
    fit.fit(SwarmModule(built(Noisy), 4, team_size=4, seed=0), loader(shuffle=True), val_loader())


def fit_compiled():
    torch._logging.set_logs(cudagraphs=True, perf_hints=True)
    swarm = SwarmModule(built(Noisy), 4, execution="compiled", seed=0)
    trainer(accelerator="cuda", devices=1).fit(swarm, loader(shuffle=True), val_loader())


if __name__ == "__main__":
    {"raise": fit_until_a_rank_raises, "compile": fit_compiled}[sys.argv[1]]()
