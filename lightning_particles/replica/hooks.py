"""A module's own checkpoint hooks, which get the dict that Lightning would give them in a plain fit."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import TRAINER, LightningModule, overrides
from lightning_particles.runtime.trees import on_cpu

HYPERPARAMETERS = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY
# The dicts in a checkpoint of which a hook edits single entries.
_TABLES = ("state_dict", HYPERPARAMETERS)


class DetachedCopies(TorchFunctionMode):
    """In the middle of an epoch, a live object may hold a result of the latest step, which `deepcopy` refuses.

    Of a particle's tensor, `deepcopy` would also copy the whole stack that it is a row of.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and type(args[0]) is Tensor and not (args[0].is_leaf and args[0].requires_grad):
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def own_checkpoint(module: LightningModule, optimization: Optimization | None = None) -> dict[str, Any]:
    """What a module saves beside its tensors: extra state, persistent metrics, the edits of `on_save_checkpoint`."""
    tensors = {id(tensor) for _, tensor in named_tensors(module)}
    extra = {key: value for key, value in module.state_dict(keep_vars=True).items() if id(value) not in tensors}
    saved: dict[str, Any] = {"extra_state": extra, "entries": {}}
    if overrides(module, "on_save_checkpoint"):
        given = plain_checkpoint(module, optimization)
        before = given | {key: dict(given[key]) for key in _TABLES if key in given}
        module.on_save_checkpoint(given)
        tables = [key for key in _TABLES if key in before and isinstance(given.get(key), dict)]
        saved["entries"] = {key: each for key, each in _changed(given, before).items() if key not in tables}
        saved["tables"] = {
            key: (_changed(given[key], before[key]), [*before[key].keys() - given[key]]) for key in tables
        }
    return saved


def load_own_checkpoint(module: LightningModule, saved: Mapping[str, Any], optimization: Optimization | None) -> None:
    # A hook may have saved a live object, such as a metric, which two copies must not come to share.
    with DetachedCopies():
        saved = copy.deepcopy(on_cpu(dict(saved), copy=True))
    if overrides(module, "on_load_checkpoint"):
        module.on_load_checkpoint(as_edited(plain_checkpoint(module, optimization), saved))
    if saved["extra_state"]:
        module.load_state_dict(saved["extra_state"], strict=False)
        for part in module.modules():
            if isinstance(part, Metric):  # it keeps the tensors that it loads
                part.to(module.device)


def as_edited(checkpoint: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Repeat what `on_save_checkpoint` did."""
    for key, (changed, removed) in saved.get("tables", {}).items():
        table = copy.copy(checkpoint.get(key, {}))
        table.update(changed)
        for name in removed:
            table.pop(name, None)
        checkpoint[key] = table
    return checkpoint | saved["entries"]


def plain_checkpoint(module: LightningModule, optimization: Optimization | None) -> dict[str, Any]:
    optimization = optimization or Optimization()
    return lightning.checkpoint_of(module, vars(module)[TRAINER]) | {
        "optimizer_states": [optimizer.state_dict() for optimizer in optimization.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in optimization.schedulers],
    }


def _changed(now: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if key not in before or before[key] is not value}
