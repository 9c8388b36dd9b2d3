"""Fit a sum of sines, whose loss has a local minimum at nearly every frequency, with gradients, a swarm, and both."""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import PSO, SwarmModule

FREQUENCIES, AMPLITUDES, NOISE = (2.3, 5.9, 9.4, 13.1, 17.6), (1.0, -0.8, 0.9, 0.7, -1.1), 0.1
STEPS_BETWEEN = 10
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Sines(L.LightningModule):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.ones(count))
        self.amplitude = nn.Parameter(torch.ones(count))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return mse_loss(sines(batch[0], self.frequency, self.amplitude), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([{"params": [self.frequency], "lr": 0.03}, {"params": [self.amplitude], "lr": 0.3}])


def sines(time: Tensor, frequency: Tensor, amplitude: Tensor) -> Tensor:
    return (amplitude * torch.sin(time[:, None] * frequency)).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fit for a few seconds only")
    steps = 100 if parser.parse_args().quick else 1000

    L.seed_everything(0)
    time = torch.linspace(0, 8, 128)
    signal = sines(time, torch.tensor(FREQUENCIES), torch.tensor(AMPLITUDES)) + NOISE * torch.randn(len(time))
    loader = DataLoader(TensorDataset(time, signal), batch_size=len(time))
    bounds = {"frequency": {"bounds": (0.0, 20.0)}, "amplitude": {"bounds": (-2.0, 2.0)}}

    methods = {
        "gradient restarts": {"rule": None, "every_n_steps": STEPS_BETWEEN},
        "PSO alone": {"rule": PSO.classic(), "gradient": False},
        "PSO with gradient steps": {"rule": PSO.classic(), "every_n_steps": STEPS_BETWEEN},
    }
    print(f"truth: mean squared error about {NOISE**2:.3f}, frequencies {list(FREQUENCIES)}")
    for name, options in methods.items():
        # With no validation data, the fitness is the training loss.
        swarm = SwarmModule(Sines(len(FREQUENCIES)), particles=32, init="uniform", param_config=bounds, **options)
        trainer = L.Trainer(max_steps=steps, devices=1, **QUIET)
        trainer.fit(swarm, loader)
        found = sorted(round(each, 1) for each in swarm.best_module().frequency.tolist())
        print(f"{name}: mean squared error {swarm.best_fitness:.3f}, frequencies {found}")


if __name__ == "__main__":
    main()
