"""The strongest control: one model that gets all the population's samples in one batch, tuned by Optuna."""

from __future__ import annotations

import optuna
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.quality.data import Data
from benchmarks.quality.models import Learner, loss_of
from benchmarks.quality.setups import PARTICLES, Setup
from benchmarks.quality.task import Clock, Options, Rows
from benchmarks.quality.training import Best, ShuffledBatches, fit_plain, held_out_error
from benchmarks.quality.trials import OTHER_START, RATE_AND_DECAY, suggest
from lightning_particles.fit.settings import DEFAULT_INTERVAL

TUNED = "one model, large batch, tuned"
TRIALS = 16
# Optuna's default of 10 would leave TPE few trials.
RANDOM_TRIALS = 6
AVERAGE_EVERY, AVERAGE_DECAY = 10, 0.8


def tuned(setup: Setup, options: Options, seed: int) -> Rows:
    data, size, clock, averaging, again = setup.load(options), PARTICLES * setup.batch_size, Clock(), Clock(), Clock()
    best, best_average = Best(), Best()
    with clock.running():
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed))
        for _ in range(options.trials(TRIALS)):
            trial = study.ask()
            model = setup.model(options, seed, **suggest(trial, RATE_AND_DECAY))
            study.tell(trial, _train(model, data, size, best, best_average, averaging))
    with again.running():
        model = setup.model(options, seed + OTHER_START, **study.best_params)
        fit_plain(model, data, size)
    return {
        TUNED: (clock - averaging).outcome(held_out_error(best.restore(setup.net()), data)),
        "the same with a moving average": clock.outcome(held_out_error(best_average.restore(setup.net()), data)),
        "its best setting in one Lightning fit": again.outcome(held_out_error(model, data)),
    }


def _train(model: Learner, data: Data, size: int, best: Best, best_average: Best, averaging: Clock) -> float:
    """A bare loop, which is quicker than a Trainer. Returns the lowest cost of the weights that it trained.

    Training does not depend on the moving average, so one pass serves both rows, and `averaging` times the difference.
    """
    configured, lowest = model.configure_optimizers(), torch.inf
    optimizer, scheduler = configured["optimizer"], configured["lr_scheduler"]["scheduler"]
    average = AveragedModel(model.net, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY), use_buffers=True)
    for step, batch in enumerate(ShuffledBatches(data.train, size, model.steps), 1):
        optimizer.zero_grad()
        model.training_step(batch, step).backward()
        optimizer.step()
        scheduler.step()
        if step % AVERAGE_EVERY == 0:
            with averaging.running():
                average.update_parameters(model.net)
        if step % DEFAULT_INTERVAL == 0 or step == model.steps:
            lowest = min(lowest, _offer(model.net, data, best))
            with averaging.running():
                _offer(average.module, data, best_average)
    return lowest


@torch.no_grad()
def _offer(net: nn.Module, data: Data, best: Best) -> float:
    cost = float(loss_of(net.eval()(data.fitness[0]), data.fitness[1]))
    best.offer(cost, net.train())
    return cost
