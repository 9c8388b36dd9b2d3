"""The memory that a fit announces, beside the peak that it reaches: `python -m benchmarks.peak_memory`."""

import argparse
import multiprocessing
import resource
from typing import Any
from unittest import mock

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.machine import describe_machine
from benchmarks.speed.memory import resident_bytes
from benchmarks.speed.timing import make_trainer, prepare_process
from lightning_particles import PSO, SwarmModule
from lightning_particles.population import memory

# The layers' width, their number and the swarm's arguments. The first six have about 10 million weights.
CASES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "4 particles": (1000, 10, {"particles": 4}),
    "16 particles": (1000, 10, {"particles": 16}),
    "8, one wide layer": (3162, 1, {"particles": 8}),
    "8, looped": (1000, 10, {"particles": 8, "execution": "loop"}),
    "8, no rule": (1000, 10, {"particles": 8, "rule": None}),
    "8, no gradient": (1000, 10, {"particles": 8, "gradient": False}),
    "32 of 1M weights": (500, 4, {"particles": 32}),
    "256 of 100k weights": (160, 4, {"particles": 256}),
    "2 of 30M weights": (2240, 6, {"particles": 2}),
}


class Wide(L.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def fit(model: Wide, options: dict[str, Any]) -> None:
    data = DataLoader(TensorDataset(torch.randn(40, model.net[0].in_features)), 8)
    make_trainer("cpu", []).fit(SwarmModule(model, every_n_steps=2, seed=0, **({"rule": PSO()} | options)), data)


def measure(width: int, depth: int, options: dict[str, Any]) -> tuple[int, int]:
    """The estimate, and how far the resident memory rose above that of the process with the user's model."""
    prepare_process()
    fit(Wide(4, depth), options)  # loads the code
    model = Wide(width, depth)
    before = resident_bytes()
    with mock.patch.object(memory, "shortage", wraps=memory.shortage) as check:
        fit(model, options)
    return check.call_args.args[0], 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peak_memory", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="CASE", choices=list(CASES), default=CASES, help="of %(choices)s")
    names = parser.parse_args().only
    print(describe_machine("cpu"), flush=True)
    # A new process for each, because the peak remembers what ran before.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in names:
            estimate, peak = pool.apply(measure, CASES[name])
            print(f"{name:<20}estimate {estimate / 1e6:6.0f} MB   peak {peak / 1e6:6.0f} MB   {estimate / peak:.2f}")


if __name__ == "__main__":
    main()
