"""A user's script, for the tests of the launchers: `script.py STRATEGY DEVICES NODES [FAULT]`."""

import os
import signal
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_particles import SwarmModule
from tests.support.basics import Noisy, loader, trainer, val_loader


class Fault(L.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, *_):
        Path(f"pid_{os.getpid()}").touch()
        if trainer.global_step == 5 and self.kind[-1] == str(trainer.global_rank):
            if self.kind.startswith("raise"):
                raise ZeroDivisionError
            if self.kind.startswith("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.kind.startswith("term"):
                return os.kill(os.getpid(), signal.SIGTERM)
            torch.save = die_half_way


def die_half_way(checkpoint, file):
    file.write(b"half of a checkpoint")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def main(strategy="auto", devices=1, nodes=1, fault=None):
    L.seed_everything(1, verbose=False)
    swarm = SwarmModule(Noisy(), 3, every_n_steps=3, execution="loop")
    callbacks = [ModelCheckpoint(".", "last", every_n_train_steps=2, enable_version_counter=False)]
    if fault:
        callbacks += [Fault(fault), OnExceptionCheckpoint(".")]
    run = trainer(
        strategy=strategy, devices=int(devices), num_nodes=int(nodes), callbacks=callbacks, enable_checkpointing=True
    )
    run.fit(swarm, loader(shuffle=True), val_loader())
    if run.is_global_zero:
        population = torch.load("last.ckpt", weights_only=True)["swarm"]["population"]["particles"]
        torch.save(
            [swarm.best_fitness, dict(swarm.best_module().state_dict()), population, swarm.vectorized], "result.pt"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
