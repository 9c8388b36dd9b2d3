"""Turn the particles' `self.log` calls in training into one value a name: the mean over the whole population."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_particles.population.world import World, widest_float
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.patches import alone
from lightning_particles.vmap.metrics import metric_at

# Values that travel with the logs but go to no logger.
LOSS = "(loss)"
_STOP, _EVENTS = "(stop)", "(news)"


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
                on_step = stepwise if on_step is None else on_step
                on_epoch = not stepwise if on_epoch is None else on_epoch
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

    def forget(self, modules: Sequence[nn.Module]) -> None:
        """These particles are gone. Those that follow them log their metric objects anew."""
        self._epoch_metrics = {key: each for key, each in self._epoch_metrics.items() if each[0] is not modules}

    def close_epoch(self) -> None:
        """Compute and reset the metric objects that were logged. Each particle has its own."""
        with alone(self._trainer):
            for modules, entry, forked in self._epoch_metrics.values():
                if not entry.options["on_epoch"]:
                    continue
                options = entry.options | {"on_step": False, "on_epoch": True}
                for module in modules:
                    value = metric_at(module, str(entry.metric_path)).compute()
                    self.put(entry.name, value, options | {"logger": False, "prog_bar": False} if forked else options)
                    if forked:
                        self.put(f"{entry.name}_epoch", value, options)
            for modules, entry, _ in self._epoch_metrics.values():
                for module in modules:
                    metric_at(module, str(entry.metric_path)).reset()
        self._epoch_metrics.clear()

    def flush(self, events: bool = False) -> tuple[Tensor | None, bool]:
        """Log the means, which leave out values that are not finite. All ranks call this.

        Returns:
            The mean loss, and whether any rank has `events`, which travels along to save a collective.
        """
        if events:
            self.put(_EVENTS, 1.0, {})
        wide = widest_float(self._world.device)
        columns = {name: parts[0] if len(parts) == 1 else torch.cat(parts) for name, parts in self._values.items()}
        self._values = {}
        # One table for all names, so that the cost hardly grows with their number.
        length = max(map(len, columns.values()), default=0)
        rows = [
            each if len(each) == length else F.pad(each.to(wide), (0, length - len(each)), value=torch.nan)
            for each in columns.values()
        ]
        table = torch.stack(rows).to(wide) if rows else torch.zeros(0, 0, dtype=wide, device=self._world.device)
        table = table.nan_to_num(torch.nan, torch.nan, torch.nan)
        names, (sums, counts) = self._join(list(columns), table.nansum(1), (table == table).sum(1))
        means = dict(zip(names, (sums / counts).to(torch.get_default_dtype()).unbind(), strict=True))
        if means.pop(_STOP, None) is not None:
            self._trainer.should_stop = True
        loss, events = means.pop(LOSS, None), means.pop(_EVENTS, None) is not None
        swarm = self._trainer.lightning_module
        for name, value in means.items():
            options = self._options[name]
            if not lightning.log_again(swarm, name, value, options.get("batch_size")):
                swarm.log(name, value, **options)
        return loss, events

    def _join(self, names: list[str], sums: Tensor, counts: Tensor) -> tuple[list[str], Sequence[Tensor]]:
        """Add up the sums and counts of all ranks. They may log different names: the last flag asks to agree anew."""
        if self._world.size == 1:
            return names, (sums, counts)
        totals, world = torch.stack([sums, counts]), self._world
        while True:
            new = {name: self._options[name] for name in names if name not in self._agreed}
            flags = [self._trainer.should_stop, *(name in names for name in self._agreed[1:]), len(new)]
            blank = totals.new_zeros(2)
            table = torch.stack([totals[:, names.index(name)] if name in names else blank for name in self._agreed], 1)
            if table.is_cpu:
                packed = world.all_reduce(torch.cat([table.flatten(), table.new_tensor(flags)]))
                table, counted = packed[: table.numel()].view_as(table), packed[table.numel() :]
            else:  # the flags go apart, since reading them from the device would wait for it
                table, counted = world.all_reduce(table), world.all_reduce(torch.tensor(flags, dtype=torch.int64))
            *present, renew = counted.tolist()
            if not renew:
                kept = [place for place, count in enumerate(present) if count]
                columns = [table[:, place] for place in kept]
                return [self._agreed[place] for place in kept], (
                    torch.stack(columns, 1) if kept else table[:, :0]
                ).unbind()
            for options in world.gather_objects(new):
                self._agreed += [name for name in options if name not in self._agreed]
                self._options = options | self._options
