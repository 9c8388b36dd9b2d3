"""Where the fitness comes from: a function, a logged name or a loss."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.replica import attributes
from lightning_particles.replica.trainer_proxy import Entry, TrainerProxy
from lightning_particles.runtime.lightning import (
    LightningModule,
    latest_metrics,
    overrides,
    split_output,
    takes_batch_idx,
)
from lightning_particles.runtime.trees import fresh
from lightning_particles.vmap.metrics import metric_at

FitnessFunction = Callable[[Any, Any], Any]
_DEFAULT_NAMES = ("val_loss", "val/loss")
_LOSSES = {"loss", "error", "err", "mse", "mae", "rmse", "mape", "nll", "perplexity", "ppl", "wer", "cer", "fid"}
_SCORES = {"acc", "accuracy", "f1", "auc", "auroc", "auprc", "precision", "recall", "iou", "miou", "dice", "r2", "map"}
_SCORES |= {"ndcg", "mrr", "mcc", "kappa", "psnr", "ssim", "bleu", "rouge", "reward", "return", "pearson", "spearman"}
_INVERTING = {"neg", "negative", "minus", "inv", "inverse", "gap"}
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


@dataclass(frozen=True)
class Fitness:
    """Called with a scratch module in eval mode, it gives a scalar tensor. It runs as well under vmap.

    Attributes:
        logged: The names that the hooks which it runs have logged.
    """

    source: Literal["function", "step log", "epoch log", "validation loss", "training loss"]
    batches: list[FitnessBatch]
    name: str = ""
    function: FitnessFunction | None = None
    usual_mode: str | None = None
    logged: tuple[str, ...] = ()

    @property
    def validates(self) -> bool:
        return self.source not in ("function", "training loss")

    def describe(self) -> str:
        if self.source == "function":
            return f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"
        return f"the logged {self.name!r}" if self.name else f"the {self.source}"

    def __call__(self, module: LightningModule, proxy: TrainerProxy) -> Tensor:
        return self._measure(module, proxy)[0]

    def with_logged(self, module: LightningModule, proxy: TrainerProxy) -> list[Tensor]:
        """The fitness, and then the value of each logged name."""
        fitness, logs = self._measure(module, proxy)
        return [fitness, *(fitness if name == self.name else _or_nan(logs, name, module) for name in self.logged)]

    def _measure(self, module: LightningModule, proxy: TrainerProxy) -> tuple[Tensor, "Logs"]:
        if self.source in ("step log", "epoch log"):
            logs, _ = validate(module, proxy, self.batches, epoch_end=self.source == "epoch log")
            if self.name not in logs:
                raise RuntimeError(f"The model stopped logging the fitness {self.name!r}; log it in every validation.")
            return _reduce(logs[self.name], module), logs
        if self.source == "validation loss":
            logs, values = validate(module, proxy, self.batches, epoch_end=False)
        else:
            logs, values = {}, [self._value(module, proxy, batch) for batch in self.batches]
        pairs = [(value, batch.size) for value, batch in zip(values, self.batches, strict=True) if value is not None]
        if not pairs:
            raise ValueError(f"The fitness, {self.describe()}, is None on every batch; pass fitness=fn(module, batch).")
        return _weighted_mean(pairs), logs

    def _value(self, module: LightningModule, proxy: TrainerProxy, batch: FitnessBatch) -> Any:
        with proxy.real.precision_plugin.val_step_context():
            if self.function is not None:
                return self.function(module, fresh(batch.data))
            index = (batch.index,) if takes_batch_idx(module.training_step) else ()
            with torch.enable_grad():  # a training step may differentiate its own output
                return split_output(module.training_step(fresh(batch.data), *index))[0]


def resolve(
    wanted: str | FitnessFunction | None, batches: list[FitnessBatch], validated: bool, module: Any, proxy: TrainerProxy
) -> Fitness:
    """Find where the fitness comes from, by validating a scratch module.

    Args:
        validated: Whether the batches come from a validation loader.
    """
    first = [batch for batch in batches if not batch.loader]
    if callable(wanted):
        return Fitness("function", first, function=wanted, usual_mode=_direction(getattr(wanted, "__name__", ""), None))
    logged: list[str] = []
    if overrides(module, "validation_step") and (validated or wanted):
        logs, losses = validate(module, proxy, batches, epoch_end=False)
        in_steps = tuple(logs)
        if name := _find(wanted, logs):
            loaders = {batch.loader for _, batch in logs[name] if batch}
            used = [batch for batch in batches if batch.loader in loaders]
            names = tuple(each for each in logs if all(batch and batch.loader in loaders for _, batch in logs[each]))
            return Fitness("step log", used, name, None, _direction(name, logs[name][0][0]), names)
        try:
            _close_epoch(module, proxy, logs)
        except Exception as error:
            # The hook may need what only a real validation leaves, such as `callback_metrics`.
            if wanted is not None:
                error.add_note(f"Raised while looking for fitness={wanted!r}; validation_step logs {list(logs)}.")
                raise
        if name := _find(wanted, logs):
            return Fitness("epoch log", batches, name, None, _direction(name, logs[name][0][0]), tuple(logs))
        if wanted is None and isinstance(losses[0], Tensor) and losses[0].numel() == 1 and not _is_score(losses, logs):
            names = tuple(each for each in in_steps if not any(batch and batch.loader for _, batch in logs[each]))
            return Fitness("validation loss", first, logged=names)
        logged = list(logs)
    if wanted is not None:
        near = difflib.get_close_matches(wanted, logged) or logged
        hint = f"use {' or '.join(map(repr, near))}" if near else "log it in validation_step"
        raise ValueError(
            f"fitness={wanted!r} is never logged in validation; {hint}, or pass fitness=fn(module, batch)."
        )
    if not overrides(module, "training_step") or not module.automatic_optimization:
        raise ValueError(
            f"There is no default fitness for {type(module).__name__}: it gives no validation loss, and has no "
            "training_step that only returns one; log 'val_loss', or pass fitness=fn(module, batch)."
        )
    return Fitness("training loss", first)


Logs = dict[str, list[tuple[Entry, FitnessBatch | None]]]


def validate(
    module: Any, proxy: TrainerProxy, batches: Iterable[FitnessBatch], epoch_end: bool
) -> tuple[Logs, list[Any]]:
    """Run the validation hooks as Lightning would. Those at the end, which may plot or save, only if asked."""
    logs: Logs = {}
    losses = []
    passes_index = takes_batch_idx(module.validation_step)
    module.on_validation_model_eval()
    module.on_validation_start()
    module.on_validation_epoch_start()
    proxy.take_entries()
    for batch in batches:
        data = fresh(batch.data)
        index = (batch.index,) if passes_index else ()
        loader = () if batch.loader is None else (batch.loader,)
        module.on_validation_batch_start(data, batch.index, *loader)
        with proxy.real.precision_plugin.val_step_context():
            output = module.validation_step(data, *index, *loader)
        module.on_validation_batch_end(output, data, batch.index, *loader)
        losses.append(output.get("loss") if isinstance(output, Mapping) else output)
        for entry in proxy.take_entries():
            name = entry.name
            if loader and entry.options.get("add_dataloader_idx", True):
                name += f"/dataloader_idx_{batch.loader}"
            logs.setdefault(name, []).append((entry, replace(batch, data=None)))
    if epoch_end:
        _close_epoch(module, proxy, logs)
    return logs, losses


def validation_logs(batches: Iterable[FitnessBatch], module: Any, proxy: TrainerProxy) -> dict[str, float]:
    """What a validation of these batches would give Lightning, by name."""
    logs, _ = validate(module, proxy, batches, epoch_end=False)
    values = {name: _reduce(records, module) for name, records in logs.items()}
    # The closing hook may read them there, and may reset the metrics that they come from.
    vars(proxy)["callback_metrics"] = latest_metrics(proxy.real) | values
    closing: Logs = {}
    _close_epoch(module, proxy, closing)
    values |= {name: _reduce(records, module) for name, records in closing.items()}
    return {name: float(value) for name, value in values.items()}


def _close_epoch(module: Any, proxy: TrainerProxy, logs: Logs) -> None:
    module.on_validation_epoch_end()
    for entry in proxy.take_entries():
        logs.setdefault(entry.name, []).append((entry, None))


def _is_score(returned: list[Any], logs: Logs) -> bool:
    """Whether what `validation_step` returns is something like an accuracy, going by what it is logged as."""
    return any(
        _direction(name, records[0][0]) == "max"
        and attributes.same([entry.value for entry, _ in records], returned[: len(records)])
        for name, records in logs.items()
    )


def _direction(name: str, entry: Entry | None) -> str | None:
    """The `mode` that suits a logged value, where its metric or its name tells."""
    higher = None if entry is None else getattr(entry.metric, "higher_is_better", None)
    if higher is not None:
        return "max" if higher else "min"
    words = set(re.findall("f1|r2|[a-z]+", name.lower()))
    if words & _INVERTING:
        return None
    if words & _LOSSES:
        return "min"
    return "max" if words & _SCORES else None


def _find(wanted: str | None, logs: Logs) -> str | None:
    names = (wanted, wanted.removesuffix("_epoch")) if wanted else _DEFAULT_NAMES
    return next((each for name in names for each in (name, f"{name}/dataloader_idx_0") if each in logs), None)


def _reduce(records: list[tuple[Entry, FitnessBatch | None]], module: LightningModule) -> Tensor:
    last = records[-1][0]
    if last.metric_path is not None:
        return _scalar(metric_at(module, last.metric_path).compute())
    how = last.options.get("reduce_fx", "mean")
    if reduction := _REDUCTIONS.get(str(getattr(how, "__name__", how)).lower()):
        return reduction(torch.stack([_scalar(entry.value) for entry, _ in records]))
    return _weighted_mean(
        [(entry.value, entry.options.get("batch_size") or (batch.size if batch else 1)) for entry, batch in records]
    )


def _or_nan(logs: Logs, name: str, module: LightningModule) -> Tensor:
    """A number that is only reported must not kill a particle."""
    try:
        return _reduce(logs[name], module)
    except Exception:
        return torch.tensor(math.nan)


def _weighted_mean(pairs: list[tuple[Any, int]]) -> Tensor:
    values = torch.stack([_scalar(value) for value, _ in pairs])
    if len(pairs) == 1:
        return values[0]
    weights = torch.tensor([size for _, size in pairs], dtype=values.dtype, device=values.device)
    return (values * weights).sum() / weights.sum()


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            return torch.tensor(float(value), dtype=torch.float64)
        except (TypeError, ValueError):
            raise TypeError(f"fitness must give one number, got a {type(value).__name__}.") from None
    if value.numel() != 1:
        raise ValueError(
            f"fitness must give one number, got the shape {tuple(value.shape)}; reduce it, as with .mean()."
        )
    return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32))
