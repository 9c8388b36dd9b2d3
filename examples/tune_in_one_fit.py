"""Find a learning rate and a weight decay while training, beside a random search with as many trials."""

import argparse

import lightning as L
import torch
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import LogUniform, SwarmModule

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 8))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())  # search= replaces its lr and weight_decay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a few seconds only")
    steps = 100 if parser.parse_args().quick else 1000

    L.seed_everything(0)
    x, y = make_classification(12000, n_informative=12, n_classes=8, n_clusters_per_class=3, random_state=0)
    x, y = torch.tensor(x, dtype=torch.float32), torch.tensor(y)
    train = DataLoader(TensorDataset(x[:6000], y[:6000]), batch_size=64, shuffle=True)
    validation = DataLoader(TensorDataset(x[6000:7000], y[6000:7000]), batch_size=1000)
    model = Classifier()

    # Without a rule, the particles keep the values that they drew, and never meet: that is a random search.
    for name, rule in (("random search", None), ("swarm", "auto")):
        search = {"lr": LogUniform(1e-4, 1e-1), "weight_decay": LogUniform(1e-4, 1.0)}
        swarm = SwarmModule(model, particles=8, rule=rule, search=search)
        trainer = L.Trainer(max_steps=steps, devices=1, **QUIET)
        trainer.fit(swarm, train, validation)

        # The swarm chose by the validation data, so only other data gives an unbiased score.
        accuracy = (swarm.best_module().net(x[7000:]).argmax(1) == y[7000:]).float().mean()
        found = ", ".join(f"{key} {value:.2g}" for key, value in swarm.best_hyperparameters.items())
        print(f"{name}: test accuracy {accuracy:.1%} with {found}")


if __name__ == "__main__":
    main()
