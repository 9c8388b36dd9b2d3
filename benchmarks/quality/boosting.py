"""Gradient boosting, which is what most people would try first on a table."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.quality.setups import Setup
from benchmarks.quality.task import Clock, Options, Outcome
from benchmarks.quality.training import on_both_splits

MOST_ROUNDS = 1000


def boosted(setup: Setup, options: Options, seed: int) -> Outcome:
    """scikit-learn's, untuned, stopped early on the fitness data. The seed picks the features that a split sees."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    data, clock = setup.load(options), Clock()
    (x, y), (fitness_x, fitness_y) = data.train, data.fitness
    regression = y.is_floating_point()
    kind = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
    model = kind(max_iter=options.trials(MOST_ROUNDS), max_features=0.5, early_stopping=True, random_state=seed)

    def predict(inputs: Tensor) -> Tensor:
        outputs = (model.predict if regression else model.predict_proba)(inputs.numpy())
        return torch.tensor(outputs).float().view(len(inputs), -1)

    with threadpool_limits(1):
        with clock.running():
            model.fit(x.numpy(), y.flatten().numpy(), X_val=fitness_x.numpy(), y_val=fitness_y.flatten().numpy())
        return on_both_splits(predict, data, clock)
