"""What evaluation steps leave in a module, and how that of several ranks adds up."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_particles.population.storage import checksums
from lightning_particles.replica import attributes
from lightning_particles.replica.metrics import MetricStates, read_metrics, write_metrics
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.state import same_deep
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.runtime.trees import map_tensors, on_cpu, tensors_in


@dataclass(frozen=True)
class Part:
    """What one rank's batches added.

    Attributes:
        obstacle: What they did that cannot be put together with the others'. It completes "The step ...".
        items: What was appended to each list, pickled, and which of its tensors were on the device.
        metrics: The states of the metrics that were updated.
        edits_weights: Whether a parameter has changed, which cannot be undone.
    """

    obstacle: str | None = None
    items: dict[str, tuple[bytes, list[bool]]] = field(default_factory=dict)
    metrics: MetricStates = field(default_factory=dict)
    edits_weights: bool = False


class Accumulated:
    """Notes the module's state. Steps may then append to its lists, and update metrics whose states add up."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._attributes = attributes.changes(module, {})
        self._own = {id(value) for value in attributes.entries(module).values()}
        lists = {id(each): (path, each) for path, each in attributes.values(module).items() if type(each) is list}
        self._lists = {path: (each, len(each)) for path, each in lists.values()}
        self._buffers = {name: each.clone() for name, each in module.named_buffers()}
        self._weights = self._checksums()
        self._metrics = {path: each for path, each in module.named_modules() if isinstance(each, Metric)}
        self._states = read_metrics(module)
        self._settings = {path: pytorch.metric_settings(each) for path, each in self._metrics.items()}

    def take(self) -> Part:
        """Take the appended items out of their lists. `add` or `undo` must follow."""
        appended = {}
        for path, (items, length) in self._lists.items():
            if len(items) > length:
                appended[path] = items[length:]
                del items[length:]
        if not torch.equal(self._weights, self._checksums()):
            return Part("changes a parameter", edits_weights=True)
        buffers = (name for name, each in self._module.named_buffers() if not same_deep(each, self._buffers.get(name)))
        if changed := [*attributes.changes(self._module, self._attributes), *buffers]:
            return Part(f"changes self.{changed[0]}")
        states = read_metrics(self._module)
        updated = {path: states.get(path) for path in self._metrics if self._was_updated(path, states)}
        for path in updated:
            if obstacle := self._against_adding(path, states):
                return Part(obstacle)
        try:
            return Part(None, {path: _packed(items) for path, items in appended.items()}, updated)
        except (pickle.PicklingError, TypeError, AttributeError):
            return Part(f"keeps what cannot be pickled in self.{' or self.'.join(appended)}")

    def add(self, parts: Sequence[Part]) -> None:
        """Leave the module as if it had run the batches of all ranks, in their order."""
        merged = {}
        for path in dict.fromkeys(path for part in parts for path in part.metrics):
            updates, start = self._start(path)
            ends: list[Any] = [part.metrics[path] for part in parts if path in part.metrics]
            kinds = pytorch.metric_reductions(self._metrics[path])
            states = {name: _merged(kinds[name], start[name], [end[name] for _, end in ends]) for name in start}
            merged[path] = updates + sum(count - updates for count, _ in ends), states
        write_metrics(self._module, merged)
        for part in parts:
            for path, packed in part.items.items():
                self._lists[path][0].extend(_unpacked(*packed, self._module.device))

    def undo(self) -> None:
        module = self._module
        earlier = {path: self._attributes.get(path, ABSENT) for path in attributes.changes(module, self._attributes)}
        attributes.assign(module, earlier, module.device, self._own)
        for name, before in self._buffers.items():
            owner, _, key = name.rpartition(".")
            if (buffer := getattr(module.get_submodule(owner), key)).shape == before.shape:
                buffer.copy_(before)
            else:
                setattr(module.get_submodule(owner), key, before)
        write_metrics(module, self._states)
        for path, settings in self._settings.items():
            vars(self._metrics[path]).update(settings)

    def _checksums(self) -> Tensor:
        return checksums(self._module, [name for name, _ in self._module.named_parameters()])

    def _start(self, path: str) -> tuple[int, dict[str, Any]]:
        return self._states.get(path) or (0, on_cpu(pytorch.metric_defaults(self._metrics[path])))

    def _was_updated(self, path: str, states: MetricStates) -> bool:
        return not same_deep(states.get(path, ABSENT), self._states.get(path))

    def _against_adding(self, path: str, states: MetricStates) -> str | None:
        metric, (updates, start), end = self._metrics[path], self._start(path), states.get(path)
        if end is None or end[0] < updates or pytorch.has_computed(metric):
            return f"reads or resets the metric self.{path}, or fills it with objects"
        kinds = pytorch.metric_reductions(metric)
        adds_up = all(
            kinds[name] in (("cat", "none") if isinstance(value, list) else ("sum", "max", "min"))
            or same_deep(value, start[name])
            for name, value in end[1].items()
        )
        if adds_up and pytorch.metric_settings(metric) == self._settings[path]:
            return None
        return f"updates the metric self.{path}, whose states do not add up"


def _merged(kind: str, start: Any, ends: list[Any]) -> Any:
    if isinstance(start, list):
        return start + [item for end in ends for item in end[len(start) :]]
    if kind == "sum":
        return reduce(lambda total, end: total + (end - start), ends)
    return reduce(torch.maximum if kind == "max" else torch.minimum, ends)


def _packed(items: list[Any]) -> tuple[bytes, list[bool]]:
    copies = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), items)
    return pickle.dumps(copies), [not tensor.is_cpu for tensor in tensors_in(items)]


def _unpacked(data: bytes, on_device: list[bool], device: torch.device) -> list[Any]:
    places = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(places) else tensor, pickle.loads(data))
