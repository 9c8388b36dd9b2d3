"""Every way to start the ranks, and the ways in which they end."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.support import script
from tests.support.basics import assert_same
from tests.support.ranks import free_port


def assert_result_is_the_single_device_one():
    result = torch.load("result.pt")
    os.remove("last.ckpt")
    script.main()
    assert_same(result, torch.load("result.pt"))


@pytest.mark.parametrize("strategy", ["particle_ddp", "particle_ddp_spawn", "particle_ddp_notebook"])
def test_the_launching_process_ends_with_the_single_device_result(strategy, start):
    assert start(script.__file__, strategy, 2).wait(200) == 0
    assert_result_is_the_single_device_one()


@pytest.mark.long
def test_torchrun_with_two_nodes(start):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [start(*torchrun, f"--node-rank={node}", script.__file__, "particle_ddp", 1, 2) for node in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_result_is_the_single_device_one()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.parametrize("fault", ["raise1", "kill1", "save0"])
def test_a_failing_rank_ends_the_job_leaves_no_orphan_and_spoils_no_checkpoint(fault, start):
    assert start(script.__file__, "particle_ddp", 2, 1, fault).wait(200) != 0
    marks = list(Path().glob("pid_*"))
    assert len(marks) == 2
    deadline = max(mark.stat().st_mtime for mark in marks) + 60  # the group's own timeout is 30 minutes
    while any(is_running(mark.name.removeprefix("pid_")) for mark in marks):
        assert time.time() < deadline
        time.sleep(0.1)
    assert time.time() < deadline
    checkpoint = torch.load("last.ckpt", weights_only=True)
    assert (checkpoint["global_step"], list(checkpoint["swarm"]["population"]["particles"])) == (4, [0, 1, 2])
