"""The memory that a fit on one device announces, beside the peak that it reaches."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.memory.meters import Meter, announced, count_only_live_tensors
from benchmarks.speed.processes import on_ranks
from benchmarks.speed.timing import make_trainer
from lightning_particles import PSO, LogUniform, SwarmModule

_RATE = {"lr": LogUniform(1e-4, 1e-3)}
# The layers' width, their number and the swarm's arguments. Most have about 10 million weights.
CASES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "1 particle": (1000, 10, {"particles": 1}),
    "4 particles": (1000, 10, {"particles": 4}),
    "16 particles": (1000, 10, {"particles": 16}),
    "8, one wide layer": (3162, 1, {"particles": 8}),
    "8, looped": (1000, 10, {"particles": 8, "execution": "loop"}),
    "8, no rule": (1000, 10, {"particles": 8, "rule": None}),
    "8, no gradient": (1000, 10, {"particles": 8, "gradient": False}),
    "8, rule auto": (1000, 10, {"particles": 8, "rule": "auto"}),
    "8, auto, looped": (1000, 10, {"particles": 8, "rule": "auto", "execution": "loop"}),
    "8, auto, a search": (1000, 10, {"particles": 8, "rule": "auto", "search": _RATE}),
    "8 in one team": (1000, 10, {"particles": 8, "team_size": 8}),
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
    data = DataLoader(TensorDataset(torch.randn(40, model.net[0].in_features)), 8, shuffle=True)
    make_trainer("cpu", []).fit(SwarmModule(model, every_n_steps=2, seed=0, **({"rule": PSO()} | options)), data)


def _measure(width: int, depth: int, options: dict[str, Any], live: bool) -> tuple[float, int]:
    fit(Wide(4, depth), options)  # loads the code
    if live:
        count_only_live_tensors()
    meter = Meter()
    with announced() as sizes:
        fit(Wide(width, depth), options)
    meter.end("fit", 0)
    return sizes[0], meter.stretches["fit", 0].peak


def show(names: Iterable[str], live: bool, shrink: int) -> None:
    """Each case runs in a new process, with layers that are `shrink` times narrower."""
    for name in names:
        width, depth, options = CASES[name]
        [(size, peak)] = on_ranks(1, partial(_measure, width // shrink, depth, options, live))
        print(f"{name:22}announced {size / 1e6:6.0f} MB   peak {peak / 1e6:6.0f} MB   {size / peak:.2f}", flush=True)
