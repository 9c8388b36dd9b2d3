"""Gradient boosting, which is what most people would try first on a table."""

from __future__ import annotations

import torch

from benchmarks.quality.models import error_of
from benchmarks.quality.setups import Setup
from benchmarks.quality.task import Clock, Options, Outcome

MOST_ROUNDS = 1000


def boosted(setup: Setup, options: Options, seed: int) -> Outcome:
    """scikit-learn's, untuned, stopped early on the fitness data. The seed picks the features that a split sees."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    data, clock = setup.load(options), Clock()
    (x, y), (fitness_x, fitness_y), (held_out_x, held_out_y) = data.train, data.fitness, data.held_out
    regression = y.is_floating_point()
    kind = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
    model = kind(max_iter=options.trials(MOST_ROUNDS), max_features=0.5, early_stopping=True, random_state=seed)
    with threadpool_limits(1):
        with clock.running():
            model.fit(x.numpy(), y.flatten().numpy(), X_val=fitness_x.numpy(), y_val=fitness_y.flatten().numpy())
        outputs = (model.predict if regression else model.predict_proba)(held_out_x.numpy())
    return clock.outcome(error_of(torch.tensor(outputs).float().view(len(held_out_y), -1), held_out_y))
