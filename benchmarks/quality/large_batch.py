"""One model that gets all the particles' samples in one batch, in a bare loop, which is quicker than a Trainer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import chain, repeat

import torch
from torch import Tensor, nn

from benchmarks.quality.data import Data
from benchmarks.quality.ghost_norm import normalise_in_groups
from benchmarks.quality.models import Learner, loss_of
from benchmarks.quality.setups import Setup
from benchmarks.quality.task import Options
from benchmarks.quality.training import MOST_EPOCHS, Best, ShuffledBatches, changing_state

WARM_UP_SHARE = 1 / 12
# In steps. A short fit has a shorter one: the steps between two scorings.
AVERAGE_HORIZON = 20


class MovingAverage:
    """Of a network's trained weights and its statistics."""

    def __init__(self, net: nn.Module, horizon: int) -> None:
        self.live = [each for each in changing_state(net).values() if each.is_floating_point()]
        self.kept, self.horizon = [each.clone() for each in self.live], horizon

    def update(self) -> None:
        torch._foreach_lerp_(self.kept, self.live, 1 / self.horizon)

    def swap(self) -> None:
        """Exchanges the network's weights for their average, or back."""
        before = [each.clone() for each in self.live]
        torch._foreach_copy_(self.live, self.kept)
        self.kept = before


def train(model: Learner, setup: Setup, options: Options, strong: bool) -> float:
    """Leaves the model with the best weights that were scored, and returns their loss on the fitness data.

    `strong` adds a warm-up, a moving average that is scored too, and BatchNorm over one particle's batch.
    """
    data, interval, stopping = setup.load(options), setup.interval(options), setup.stopping(options)
    if strong:
        normalise_in_groups(model.net, setup.particles)
    configured, best, waited = model.configure_optimizers(), Best(), 0
    average = MovingAverage(model.net, min(AVERAGE_HORIZON, interval)) if strong else None
    for step, batch in enumerate(_batches(data, setup.pooled_batch_size, None if stopping else model.steps), 1):
        model.training_step(batch, step).backward()
        _update(configured, min(1.0, step / (WARM_UP_SHARE * model.steps)) if strong else 1.0)
        if average:
            average.update()
        if step % interval and (stopping or step < model.steps):
            continue
        before = best.cost
        if not math.isfinite(_offer(model.net, data, best)):
            break
        if average:
            average.swap()
            _offer(model.net, data, best)
            average.swap()
        if stopping:
            waited = 0 if best.cost < before - stopping.min_delta else waited + 1
            if waited >= stopping.patience:
                break
    best.restore(model.net)
    return best.cost


def _batches(data: Data, size: int, steps: int | None) -> Iterable[list[Tensor]]:
    if steps is not None:
        return ShuffledBatches(data.train, size, steps)
    return chain.from_iterable(repeat(ShuffledBatches(data.train, size, len(data.train[0]) // size), MOST_EPOCHS))


def _update(configured: Mapping, factor: float) -> None:
    """One step at `factor` times the rate. The scheduler never sees the factor."""
    optimizer = configured["optimizer"]
    (group,) = optimizer.param_groups
    rate, group["lr"] = group["lr"], group["lr"] * factor
    optimizer.step()
    optimizer.zero_grad()
    group["lr"] = rate
    if "lr_scheduler" in configured:
        configured["lr_scheduler"]["scheduler"].step()


@torch.no_grad()
def _offer(net: nn.Module, data: Data, best: Best) -> float:
    cost = float(loss_of(net.eval()(data.fitness[0]), data.fitness[1]))
    best.offer(cost, net.train())
    return cost
