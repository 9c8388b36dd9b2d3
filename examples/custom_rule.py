"""A rule of one's own, which reads a tag: weights are drawn to the mean, and biases to the best particle."""

import argparse
from dataclasses import dataclass

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import SwarmModule, SwarmRule
from lightning_particles.rules import Candidate, SwarmView

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


@dataclass(frozen=True)
class BlendWeightsFollowBiases(SwarmRule):
    weight_pull: float = 0.5
    bias_pull: float = 0.9

    def propose(self, swarm: SwarmView) -> list[Candidate]:
        return [swarm.mean()]  # it is scored, so it can become the result

    def move(self, swarm: SwarmView) -> None:
        for block in swarm.blocks:
            if getattr(block.config, "is_bias", False):
                target, pull = swarm.best_particle, self.bias_pull
            else:
                target, pull = swarm.proposals[0], self.weight_pull
            block.position.add_(pull * (block.of(target) - block.position))


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a few seconds only")
    steps = 100 if parser.parse_args().quick else 500

    L.seed_everything(0)
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x))
    x, y = torch.tensor(x / 16, dtype=torch.float32)[order], torch.tensor(y)[order]
    train = DataLoader(TensorDataset(x[:1000], y[:1000]), batch_size=16, shuffle=True)
    validation = DataLoader(TensorDataset(x[1000:1300], y[1000:1300]), batch_size=300)
    model = Classifier()

    for name, rule in (("no rule, best of 8", None), ("custom rule", BlendWeightsFollowBiases())):
        swarm = SwarmModule(model, particles=8, rule=rule, every_n_steps=20, param_config={"*.bias": {"is_bias": True}})
        trainer = L.Trainer(max_steps=steps, devices=1, **QUIET)
        trainer.fit(swarm, train, validation)
        logits = swarm.best_module().net(x[1300:])
        accuracy = (logits.argmax(1) == y[1300:]).float().mean()
        print(f"{name}: test loss {cross_entropy(logits, y[1300:]):.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
