"""Gradients train a detector of a rare class, while the swarm moves its threshold for F1, which has no gradient."""

import argparse
from itertools import product

import lightning as L
import torch
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import PSO, SwarmModule

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Detector(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
        self.threshold = nn.Parameter(torch.zeros(()), requires_grad=False)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return binary_cross_entropy_with_logits(self.net(batch[0]), batch[1].float())

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_f1", self.f1(*batch))

    def f1(self, x: Tensor, true: Tensor) -> Tensor:
        said = self.net(x) > self.threshold
        return 2 * (said & true).sum() / (said.sum() + true.sum()).clamp(min=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.net.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a few seconds only")
    steps, seeds = (150, 1) if parser.parse_args().quick else (1000, 3)

    x, y = make_classification(
        40000, n_informative=10, weights=[0.95], class_sep=0.5, n_clusters_per_class=3, random_state=0
    )
    x, y = torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.bool)
    train = DataLoader(TensorDataset(x[:10000], y[:10000]), batch_size=64, shuffle=True)
    # One batch, since a logged number is averaged over batches, and the mean of F1 scores is not the F1 score.
    validation = DataLoader(TensorDataset(x[10000:15000], y[10000:15000]), batch_size=5000)

    movable = {"threshold": {"operational": True, "bounds": (-4.0, 4.0)}}
    methods = (("gradient alone, best of 8", None, None), ("swarm", PSO(), movable))
    # F1 on a rare class is noisy, so one seed says little.
    for seed, (name, rule, param_config) in product(range(seeds), methods):
        L.seed_everything(seed)
        swarm = SwarmModule(Detector(), particles=8, rule=rule, fitness="val_f1", mode="max", param_config=param_config)
        trainer = L.Trainer(max_steps=steps, devices=1, **QUIET)
        trainer.fit(swarm, train, validation)
        best = swarm.best_module()
        score = best.f1(x[15000:], y[15000:])
        print(f"seed {seed}, {name}: test F1 {score:.3f} at threshold {best.threshold.item():.2f}")


if __name__ == "__main__":
    main()
