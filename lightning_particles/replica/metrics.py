"""The states of a module's torchmetrics objects."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_particles.replica import attributes
from lightning_particles.runtime import pytorch

# For each metric that has been updated, by dotted path: how often, and its states. None stands for a reset one.
MetricStates = Mapping[str, tuple[int, dict[str, Any]] | None]


def read_metrics(module: nn.Module) -> MetricStates:
    found: dict[str, Any] = {}
    for path, part in module.named_modules():
        if isinstance(part, MetricCollection):
            part.items(copy_state=False)  # it may keep one member's state in another
        elif isinstance(part, Metric):
            with suppress(TypeError):
                states = {name: getattr(part, name) for name in pytorch.metric_defaults(part)}
                found[path] = (part.update_count, attributes.plain(states)) if _used(part, states) else None
    return found


def write_metrics(module: nn.Module, saved: MetricStates) -> None:
    if not saved:
        return
    for path, part in module.named_modules():
        if path in saved and isinstance(part, Metric):
            Metric.reset(part)
            updates, states = saved[path] or (0, {})
            for name, value in states.items():
                setattr(part, name, pytorch.tree_map_only(Tensor, _mover(part), value))
            pytorch.count_updates(part, updates)


def _used(metric: Metric, states: Mapping[str, Any]) -> bool:
    return bool(metric.update_count) or not attributes.same(states, pytorch.metric_defaults(metric))


def _mover(metric: Metric) -> Any:
    return lambda tensor: tensor.to(metric.device, copy=True)
