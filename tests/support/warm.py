"""What the server of `processes.py` does once, so that the processes which it forks need not."""

# ruff: noqa: F401
import gc

import pytest
import torch._dynamo
import torch.distributed.run
import torch.utils.tensorboard

import lightning_particles.cli.sweep.command
import lightning_particles.demos

gc.freeze()  # a collection would otherwise copy every page of the server
