"""Turn the particles' `self.log` calls in training into one value a name: the mean over the whole population."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_particles import internals
from lightning_particles.execution.metrics import metric_at
from lightning_particles.execution.seat import Entry, alone
from lightning_particles.population.world import World, widest_float

# Values that travel with the logs but go to no logger.
LOSS = "(loss)"
_STOP = "(stop)"


class TrainingLog:
    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer, self._world = trainer, world
        self._values: dict[str, list[Tensor]] = {}
        self._options: dict[str, dict[str, Any]] = {}
        # The names for which all ranks have agreed on a place in the all-reduced vector.
        self._agreed: list[str] = [_STOP]
        self._epoch_metrics: dict[tuple[int, str], tuple[Sequence[nn.Module], Entry, bool]] = {}

    def add(self, entries: Iterable[Entry], modules: Sequence[nn.Module], stepwise: bool, rows: int = 1) -> None:
        """Take entries that each stand for `rows` of these modules. `stepwise` sets Lightning's defaults."""
        for entry in entries:
            name, options = entry.name, entry.options
            if entry.metric is not None:
                on_step, on_epoch = options.get("on_step"), options.get("on_epoch")
                on_step, on_epoch = (
                    stepwise if on_step is None else on_step,
                    not stepwise if on_epoch is None else on_epoch,
                )
                self._epoch_metrics[id(modules), name] = modules, entry, on_step and on_epoch
                entry.options = options | {"on_step": on_step, "on_epoch": on_epoch}
                if not on_step or entry.value is None:
                    continue
                name, options = f"{name}_step" if on_epoch else name, options | {"on_step": True, "on_epoch": False}
            self.put(name, entry.value, options, rows)

    def put(self, name: str, value: Any, options: dict[str, Any], rows: int = 1) -> None:
        if not isinstance(value, Tensor):
            value = torch.full((rows,), value, device=self._world.device)
        if value.numel() != rows:
            raise ValueError(f"self.log({name!r}, ...) needs one number, but the metric gives {value.numel() // rows}.")
        self._values.setdefault(name, []).append(value.detach().reshape(rows).to(self._world.device))
        self._options[name] = options

    def close_epoch(self) -> None:
        """Compute and reset the metric objects that were logged. Each particle has its own."""
        with alone(self._trainer):
            for modules, entry, forked in self._epoch_metrics.values():
                options = entry.options | {"on_step": False, "on_epoch": True}
                for module in modules if entry.options["on_epoch"] else ():
                    value = metric_at(module, str(entry.metric_path)).compute()
                    self.put(entry.name, value, options | {"logger": False, "prog_bar": False} if forked else options)
                    if forked:
                        self.put(f"{entry.name}_epoch", value, options)
            for modules, entry, _ in self._epoch_metrics.values():
                for module in modules:
                    metric_at(module, str(entry.metric_path)).reset()
        self._epoch_metrics.clear()

    def flush(self, swarm: LightningModule) -> Tensor | None:
        """Log the means, which leave out values that are not finite, and return the loss's. All ranks call this."""
        wide = widest_float(self._world.device)
        finite = {
            name: (parts[0] if len(parts) == 1 else torch.cat(parts)).to(wide).nan_to_num(*[torch.nan] * 3)
            for name, parts in self._values.items()
        }
        self._values = {}
        means = {name: each.nanmean() for name, each in finite.items()} if self._world.size == 1 else self._join(finite)
        loss = means.pop(LOSS, None)
        for name, mean in means.items():
            value, options = mean.to(torch.get_default_dtype()), self._options[name]
            if not internals.log_again(swarm, name, value, options.get("batch_size")):
                swarm.log(name, value, **options)
        return loss

    def _join(self, finite: dict[str, Tensor]) -> dict[str, Tensor]:
        """Ranks may log different names, so the last number of the vector asks for a new agreement."""
        device = self._world.device
        if self._trainer.should_stop:
            finite[_STOP] = torch.ones(1, device=device)
        while True:
            table = torch.zeros(len(self._agreed) + 1, 3, dtype=torch.float64, device=device)
            for row, name in enumerate(self._agreed):
                if name in finite:
                    table[row, 0], table[row, 1], table[row, 2] = (
                        finite[name].nansum(),
                        finite[name].isfinite().sum(),
                        1,
                    )
            new = {name: self._options[name] for name in finite if name not in self._agreed}
            table[-1, 2] = len(new)
            *present, renew = self._world.all_reduce(table)[:, 2].tolist()
            if not renew:
                break
            for options in self._world.gather_objects(new):
                self._agreed += [name for name in options if name not in self._agreed]
                self._options = options | self._options
        means = {name: table[row, 0] / table[row, 1] for row, name in enumerate(self._agreed) if present[row]}
        if means.pop(_STOP, None) is not None:
            self._trainer.should_stop = True
        return means
