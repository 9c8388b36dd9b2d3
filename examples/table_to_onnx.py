"""From a table to a cross-validated search, its importances, a calibrated ensemble and an ONNX file.

It needs scikit-learn, optuna, onnxscript and onnxruntime.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import onnxruntime
import optuna
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import LogUniform, SwarmModule, Uniform

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Classifier(L.LightningModule):
    """Takes the table's raw numbers, and gives one logit for each row."""

    def __init__(self, columns: int, lr: float = 1e-3, dropout: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(columns, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 1))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("std", torch.ones(columns))

    def on_train_start(self) -> None:
        # This loader has only the training rows of the model's own fold.
        x = torch.cat([x for x, _ in self.trainer.train_dataloader])
        self.mean.copy_(x.mean(0))
        self.std.copy_(x.std(0))

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x - self.mean) / self.std)[:, 0]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def predict_step(self, batch: list[Tensor]) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class Calibrated(nn.Module):
    """Turns a model's logits into probabilities, by Platt scaling."""

    def __init__(self, model: nn.Module, logits: Tensor, labels: Tensor) -> None:
        super().__init__()
        fitted = LogisticRegression().fit(logits[:, None], labels)
        self.model, self.slope, self.offset = model, fitted.coef_.item(), fitted.intercept_.item()

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * self.model(x) + self.offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a few seconds only")
    parser.add_argument("--output", type=Path, default=Path("model.onnx"))
    args = parser.parse_args()

    L.seed_everything(0)
    x, y = (each.astype(np.float32) for each in load_breast_cancer(return_X_y=True))
    x, test_x, y, test_y = train_test_split(x, y, stratify=y, random_state=0)
    x, y = torch.tensor(x), torch.tensor(y)

    search = {"lr": LogUniform(1e-4, 1e-1), "dropout": Uniform(0.0, 0.5)}
    swarm = SwarmModule(Classifier(x.shape[1]), particles=8, folds=StratifiedKFold(5, shuffle=True), search=search)
    trainer = L.Trainer(max_epochs=2 if args.quick else 20, devices=1, **QUIET)
    trainer.fit(swarm, DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True))
    winner = swarm.results[0]
    print(f"Cross-validated loss {winner['fitness']:.3f} ± {winner['fitness_std']:.3f}: {swarm.best_hyperparameters}")

    for name, share in optuna.importance.get_param_importances(swarm.to_optuna()).items():
        print(f"{name} has the importance {share:.2f}")

    # No model has trained on the row that it predicts here, so these logits are as sure as those of new rows.
    model = Calibrated(swarm.ensemble(), swarm.out_of_fold(), y).eval()
    free_batch_size = ({0: torch.export.Dim("rows")},)
    torch.onnx.export(model, (x[:2],), args.output, dynamic_shapes=free_batch_size, external_data=False, verbose=False)

    # From here on, neither this package nor PyTorch is needed.
    (probabilities,) = onnxruntime.InferenceSession(args.output).run(None, {"x": test_x})
    loss, auroc = log_loss(test_y, probabilities), roc_auc_score(test_y, probabilities)
    print(f"{args.output} has the test loss {loss:.3f} and the AUROC {auroc:.3f}")


if __name__ == "__main__":
    main()
