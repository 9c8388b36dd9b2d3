"""A signal in the middle of a step waits for its end, and the job then resumes exactly."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_particles import SwarmModule
from tests.support.basics import Noisy, assert_same, built, loader, val_loader
from tests.support.ranks import succeeding, trainer


def fit(number=None, at=None, resume=None, **options):
    class Signalled(Noisy):
        def training_step(self, batch, batch_idx):
            if self.global_step == at and os.environ.get("LOCAL_RANK", "1") == "1":
                signal.raise_signal(number)
            return super().training_step(batch, batch_idx)

    swarm, run = SwarmModule(built(Signalled), 3, every_n_steps=3, seed=0), trainer(**options)
    run.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    assert swarm.vectorized
    run.save_checkpoint("end.ckpt")
    return torch.load("end.ckpt")["swarm"]["population"]["particles"]


def test_slurms_requeue_signal(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        expected = fit(signal.SIGUSR1, 2, plugins=[SLURMEnvironment()])
    scontrol.assert_called_once_with(["scontrol", "requeue", "7"])
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 3
    assert_same(fit(resume="hpc_ckpt_1.ckpt"), expected)


def terminated(at):
    with pytest.raises(SystemExit):
        fit(signal.SIGTERM, at, callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True)


@pytest.mark.parametrize(
    ("ranks", "at"), [(1, 1), (1, 4), (2, 6)], ids=["mid-epoch", "before validation", "one rank of two"]
)
def test_sigterm(ranks, at):
    succeeding(ranks, terminated, at) if ranks > 1 else terminated(at)
    assert torch.load("on_exception.ckpt")["global_step"] == at + 1
    assert_same(fit(resume="on_exception.ckpt"), fit(), exact=ranks == 1)


def test_a_notebook_does_not_hang_on_sigterm(start):
    process = start(Path(__file__).parents[1] / "support/script.py", "particle_ddp_notebook", 2, 1, "term1")
    assert process.wait(90) != 0
    assert torch.load("on_exception.ckpt")["global_step"] == 6
