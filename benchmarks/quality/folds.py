"""Cross-validated searches on small tables: one fit with `folds=`, beside Optuna over a plain fit for each fold."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import optuna
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from sklearn.model_selection import KFold, StratifiedKFold
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import lightning_particles as lp
from benchmarks.quality import store, tables
from benchmarks.quality.data import Data, Pair
from benchmarks.quality.large_batch import AVERAGE_HORIZON, MovingAverage
from benchmarks.quality.models import Tunable, WarmUpLearner, loss_of
from benchmarks.quality.report import table
from benchmarks.quality.task import Clock, Options, Outcome, Results, Task
from benchmarks.quality.training import Best, ShuffledBatches, quiet_trainer
from benchmarks.quality.trials import RATE_AND_DECAY, suggest

SPACE = RATE_AND_DECAY | {"dropout": lp.Uniform(0.0, 0.5)}
FOLDS, PARTICLES, BATCH_SIZE, STEPS, SEEDS = 5, 8, 32, 240, 3
# A plain fit is scored as often as the swarm is.
SCORINGS = 24
# Optuna's time, in multiples of the swarm's.
BUDGET = 12
SWARM, ONE_FOLD, OPTUNA = "swarm, all folds", "swarm, one fold", "Optuna over folds"
REAL_MLP, BOOSTING = "RealMLP", "boosting"
Folds = Sequence[tuple[np.ndarray, np.ndarray]]


class WarmedUp(Tunable):
    new_scheduler = WarmUpLearner.new_scheduler


class Scoring(Callback):
    """Gives a plain fit what the swarm has: a moving average of its weights, and the best of both that was scored.

    Args:
        should_stop: Is given the number of each scoring, and the best cost so far.
    """

    def __init__(self, model: Tunable, held_out: Pair, should_stop: Callable[[int, float], bool]) -> None:
        self.best, self.stopped = Best(), False
        self._held_out, self._should_stop = held_out, should_stop
        self._interval = max(1, model.steps // SCORINGS)
        self._average = MovingAverage(model.net, min(AVERAGE_HORIZON, self._interval))

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._average.update()
        if trainer.global_step % self._interval:
            return
        net, (x, y) = pl_module.net.eval(), self._held_out
        for _weights_then_average in range(2):
            self.best.offer(float(loss_of(net(x), y)), net)
            self._average.swap()
        net.train()
        self.stopped = trainer.should_stop = self._should_stop(trainer.global_step // self._interval, self.best.cost)


def swarm(name: str, options: Options, seed: int, count: int = FOLDS) -> Outcome:
    """Like the plain fits, it has no validation beside its scorings. With a `count` of 1 it takes the first fold."""
    data, clock = tables.load(name, options), Clock()
    loader = DataLoader(TensorDataset(*data.train), BATCH_SIZE, shuffle=True, drop_last=True)
    with clock.running():
        seed_everything(seed, verbose=False)
        model = _model(Tunable, data, options, {})
        fitted = lp.SwarmModule(model, PARTICLES, folds=_folds(data, seed)[:count], search=SPACE, fitness_batches=None)
        quiet_trainer(model.steps, limit_val_batches=0).fit(fitted, loader)
    return clock.outcome(_loss(fitted.ensemble().members, data))


def optuna_study(name: str, options: Options, seed: int) -> Outcome:
    """It ends when its best trial's ensemble is as good as the swarm's of this seed, or when its time is up.

    A trial can be pruned at every scoring of every fold.
    """
    data, clock, lowest = tables.load(name, options), Clock(), math.inf
    ours = store.rows_of(_task(name), SWARM, options, seed)[SWARM]
    budget, loss = BUDGET * ours.cpu_seconds, math.inf
    pruner = optuna.pruners.MedianPruner(n_warmup_steps=SCORINGS // 5)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    while loss > ours.score and clock.cpu_seconds < budget and len(study.trials) < options.trials(10_000):
        deadline = time.process_time() + budget - clock.cpu_seconds if study.trials else math.inf
        with clock.running():
            trial = study.ask()
            models, cost = _cross_validated(trial, data, options, seed, deadline)
            study.tell(trial, **{"values": cost} if models else {"state": optuna.trial.TrialState.PRUNED})
        if models and cost < lowest:
            lowest, loss = cost, _loss(models, data)
    return clock.outcome(loss)


def real_mlp(name: str, options: Options, seed: int) -> Outcome:
    """With its tuned defaults, as one model that stops early on a fifth of the rows. Classes get the log loss."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    data = tables.load(name, options)
    common = {"device": "cpu", "n_threads": 1, "random_state": seed, "n_epochs": options.trials(256)}
    if data.train[1].is_floating_point():
        return _estimated(RealMLP_TD_Regressor(**common), data)
    return _estimated(RealMLP_TD_Classifier(**common, val_metric_name="cross_entropy", use_ls=False), data)


def boosted(name: str, options: Options, seed: int) -> Outcome:
    """scikit-learn's, untuned, as one model that stops early on a fifth of the rows."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    data = tables.load(name, options)
    kind = HistGradientBoostingRegressor if data.train[1].is_floating_point() else HistGradientBoostingClassifier
    stopping = {"early_stopping": True, "validation_fraction": 0.2}
    with threadpool_limits(1):
        return _estimated(kind(max_iter=options.trials(1000), max_features=0.5, random_state=seed, **stopping), data)


def overview(results: Mapping[str, Results]) -> str:
    """A table's figures are medians over its seeds."""
    lines, leads, costs = [], [], []
    for name, each in results.items():
        if {SWARM, ONE_FOLD, OPTUNA} <= each.keys():
            ours = each[SWARM]
            pairs = zip(each[OPTUNA].outcomes, ours.outcomes, strict=True)
            by_seed = [(theirs.cpu_seconds / own.cpu_seconds, theirs.score > own.score) for theirs, own in pairs]
            leads.append(statistics.median_low(by_seed))
            costs.append(ours.cpu_seconds / each[ONE_FOLD].cpu_seconds)
            lines.append([name.removeprefix("folds-"), _lead(*leads[-1]), f"{costs[-1]:.1f}"])
    if not lines:
        return ""
    lines.append(["median", _lead(*statistics.median_low(leads)), f"{statistics.median(costs):.1f}"])
    header = ["table", "Optuna's time to the swarm's loss, over the swarm's", f"{FOLDS} folds' time over one's"]
    return f"### Cross-validated searches\n\n{table(header, lines)}\n"


def _lead(factor: float, is_bound: bool) -> str:
    return f"over {factor:.1f}" if is_bound else f"{factor:.1f}"


def _cross_validated(
    trial: optuna.Trial, data: Data, options: Options, seed: int, deadline: float
) -> tuple[list[Tunable], float]:
    """Each fold's model and their mean cost, or no model if the trial was stopped. Batches are a whole team's."""
    settings, models, costs = suggest(trial, SPACE), [], []

    def should_stop(scoring: int, cost: float) -> bool:
        trial.report(statistics.fmean([*costs, cost]), len(costs) * SCORINGS + scoring)
        return trial.should_prune() or time.process_time() > deadline

    for fold, (train, held_out) in enumerate(_folds(data, seed)):
        seed_everything(seed * FOLDS + fold, verbose=False)
        model = _model(WarmedUp, data, options, settings)
        scoring = Scoring(model, _rows(data.train, held_out), should_stop)
        batches = ShuffledBatches(_rows(data.train, train), PARTICLES * BATCH_SIZE, model.steps)
        quiet_trainer(model.steps, limit_val_batches=0, callbacks=[scoring]).fit(model, batches)
        if scoring.stopped:
            return [], math.inf
        scoring.best.restore(model.net)
        models.append(model)
        costs.append(scoring.best.cost)
    return models, statistics.fmean(costs)


def _estimated(estimator: Any, data: Data) -> Outcome:
    (x, y), (held_out_x, held_out_y), clock = data.train, data.held_out, Clock()
    with clock.running():
        estimator.fit(x.numpy(), y.flatten().numpy())
    if y.is_floating_point():
        outputs = torch.tensor(estimator.predict(held_out_x.numpy())).float().view(-1, 1)
    else:
        outputs = torch.tensor(estimator.predict_proba(held_out_x.numpy())).clamp(min=1e-15).log()
    return clock.outcome(100 * float(loss_of(outputs, held_out_y)))


def _folds(data: Data, seed: int) -> Folds:
    kind = KFold if data.train[1].is_floating_point() else StratifiedKFold
    return list(kind(FOLDS, shuffle=True, random_state=seed).split(*data.train))


def _rows(pair: Pair, rows: np.ndarray) -> Pair:
    return pair[0][rows], pair[1][rows]


def _model(kind: type[Tunable], data: Data, options: Options, settings: Mapping[str, Any]) -> Tunable:
    x, y = data.train
    return kind(x.shape[1], 1 if y.is_floating_point() else int(y.max()) + 1, options.steps(STEPS), **settings)


@torch.no_grad()
def _loss(models: Sequence[Any], data: Data) -> float:
    """That of their mean output."""
    outputs: Tensor = torch.stack([model.eval()(data.held_out[0]) for model in models]).mean(0)
    return 100 * float(loss_of(outputs, data.held_out[1]))


def _task(name: str) -> Task:
    methods = {
        SWARM: partial(swarm, name),
        ONE_FOLD: partial(swarm, name, count=1),
        REAL_MLP: partial(real_mlp, name),
        BOOSTING: partial(boosted, name),
        OPTUNA: partial(optuna_study, name),
    }
    setting = (
        f"{name} in {FOLDS} folds, searching {', '.join(SPACE)}; {STEPS} steps; {PARTICLES} particles a fold, or "
        f"trials until they reach the swarm's loss, for at most {BUDGET} times as long."
    )
    return Task(f"folds-{name}", setting, "100 times the loss", methods, SEEDS, needs={OPTUNA: SWARM})


TASKS = [_task(name) for name in tables.READERS]
