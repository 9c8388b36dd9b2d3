"""Other versions of Lightning, SLURM, NCCL and loggers, none of which the tests can really have."""

import atexit
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as old
import torch
import torch.distributed as dist
from lightning.fabric.utilities import distributed

from lightning_particles import SpeciesConfigLogger, SwarmModule
from lightning_particles.cli.sweep.process import trial_process
from lightning_particles.population import world
from lightning_particles.runtime import namespaces
from lightning_particles.swarm import strategy
from tests.support import ranks
from tests.support.basics import Net, built, loader, trainer, val_loader

SLURM_JOB = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "sweep", "SLURM_JOB_ID": "1", "SLURM_NODELIST": "127.0.0.1"}
SLURM_JOB |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")


def test_a_class_may_lack_its_twin(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_lightning.callbacks.timer", None)
    assert namespaces.both(L.pytorch.callbacks.Timer) == (L.pytorch.callbacks.Timer,)


def test_only_an_old_trainer_must_be_of_lightnings_release(monkeypatch):
    monkeypatch.setattr(old, "__version__", "2.3.3")
    trainer(max_steps=1).fit(SwarmModule(built(Net), 2), loader())
    with pytest.raises(RuntimeError, match=r"pytorch-lightning 2\.3\.3, but lightning is .*; install"):
        old.Trainer(logger=False, accelerator="cpu", max_steps=1).fit(SwarmModule(built(Net), 2), loader())


def test_a_trial_starts_its_own_ranks_in_a_slurm_job(tmp_path):
    os.environ.update(SLURM_JOB)
    with mock.patch.object(subprocess, "Popen", side_effect=InterruptedError) as popen, pytest.raises(InterruptedError):
        trial_process(tmp_path).__enter__()
    with mock.patch.dict(os.environ, popen.call_args.kwargs["env"], clear=True):
        assert not trainer(strategy="particle_ddp", devices=2).strategy.cluster_environment.creates_processes_externally


def one_task_for_two_devices():
    os.environ.update(SLURM_JOB)
    with pytest.warns(UserWarning, match="asks for 2 devices, but SLURMEnvironment has started 1"):
        trainer(strategy="particle_ddp", devices=2, max_steps=1).fit(SwarmModule(built(Net), 2), loader())


@pytest.mark.long
def test_idle_devices_are_warned_of():
    ranks.succeeding(1, one_task_for_two_devices)


def raises_as_under_nccl():
    """Rank 1 raises and lives on, while rank 0 waits for it in the host's group."""

    class Raises(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_rank == 1:
                raise ZeroDivisionError

    def destroy(group=None, destroy=dist.destroy_process_group):
        assert group is not None, "this would wait for the other ranks"
        destroy(group)

    dist.get_backend, dist.destroy_process_group = lambda group=None: "nccl", destroy
    strategy.join_job = lambda device, timeout: world.join_job(torch.device("cuda"), timeout)
    strategy._ROLL_CALL_SECONDS = 0.1
    with mock.patch.object(atexit, "unregister") as unregister, pytest.raises(Exception) as caught:
        ranks.trainer(callbacks=[Raises()]).fit(SwarmModule(built(Net), 2), loader())
    if caught.type is not ZeroDivisionError:
        Path("ended").touch()
    deadline = time.monotonic() + 20
    while not Path("ended").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return Path("ended").exists(), mock.call(distributed._destroy_dist_connection) in unregister.call_args_list


def test_under_nccl_a_failing_rank_frees_the_others_and_exits_without_waiting_for_them():
    assert ranks.succeeding(2, raises_as_under_nccl) == [(True, True)] * 2


class Remote(L.pytorch.loggers.Logger):
    """Like W&B's and MLflow's, it has one `save_dir` for all runs."""

    name, save_dir = "project", "shared"

    def __init__(self, run):
        self.run = run

    version = property(lambda self: self.run)

    def log_metrics(self, *args, **kwargs):
        pass

    log_hyperparams = log_metrics


def test_runs_that_share_a_loggers_folder_keep_their_own_species_config():
    for run in ("one", "two"):
        fit = trainer(logger=Remote(run), callbacks=[SpeciesConfigLogger()], max_steps=1)
        fit.fit(SwarmModule(built(Net), 2), loader(), val_loader())
    assert sorted(map(str, Path().rglob("*.json"))) == [
        f"shared/project/{run}/species_config.json" for run in ("one", "two")
    ]
