"""Each row's prediction by the model that never trained on it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_particles.data.fold_loader import check_loader, over_rows, some_rows
from lightning_particles.data.folds import Folds
from lightning_particles.data.indexed import IndexedBatches
from lightning_particles.data.ranks import as_only_rank
from lightning_particles.fit.fold_feed import check_same_data
from lightning_particles.population.keys import derive, keyed
from lightning_particles.population.storage import is_inexact
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.runtime.lightning import TRANSFER_HOOKS, Trainer, overrides, takes_batch_idx
from lightning_particles.runtime.namespaces import DATA_MODULES, as_new
from lightning_particles.runtime.trees import map_tensors, members, with_members


def out_of_fold(models: Sequence[Any], folds: Folds, data: Any, trainer: Trainer | None) -> Any:
    """`models` has each fold's. `data` is the training loader, or what has a `train_dataloader` that gives it."""
    data, partition = _training_data(models[0], folds) if data is None else data, folds.partition
    if data is None or partition is None:
        raise ValueError(
            "This swarm was loaded, or fitted in other processes, so it lacks its data; pass the training loader or "
            "the data module, as in out_of_fold(loader)."
        )
    datamodule = data if isinstance(data, DATA_MODULES) else getattr(trainer, "datamodule", None)
    outputs: list[Any] = []
    rows: list[Tensor] = []
    with as_only_rank(trainer) if trainer else nullcontext(), keyed(partition.key, models[0].device):
        if hasattr(data, "train_dataloader"):
            data.setup("fit")
            data = data.train_dataloader()
        check_loader(whole := as_new(data))
        check_same_data(whole, some_rows(whole), partition)
        for fold, (model, (_, held_out)) in enumerate(zip(models, partition.pairs, strict=True)):
            loader = over_rows(whole, held_out)
            batches = IndexedBatches(loader, derive(partition.key, fold)).epoch(0, 0, None)
            outputs += _predictions(model, (each.shared for each in batches), trainer, datamodule)
            rows += held_out.split(loader.batch_size)
    return _in_order(outputs, rows, partition.size)


def _training_data(model: Any, folds: Folds) -> Any:
    if folds.source is not None:
        return folds.source
    return plain_copy(model) if overrides(model, "train_dataloader") else None


@torch.no_grad()
def _predictions(model: Any, batches: Any, trainer: Trainer | None, datamodule: Any) -> list[Any]:
    """The hooks that `Trainer.predict` would call. A Trainer of its own would disturb the ranks of the user's."""
    if trainer:
        TrainerProxy(trainer, model, False, trial=True).predicting = True
    before, transfer, after = (
        getattr(datamodule if datamodule and overrides(datamodule, hook) else model, hook) for hook in TRANSFER_HOOKS
    )
    passes_index, outputs = takes_batch_idx(model.predict_step), []
    model.on_predict_start()
    model.on_predict_epoch_start()
    for index, batch in enumerate(batches):
        if model.dtype != torch.get_default_dtype():  # as a precision such as "64-true" does
            batch = map_tensors(lambda each: each.to(model.dtype) if each.is_floating_point() else each, batch)
        batch = after(transfer(before(batch, 0), model.device, 0), 0)
        try:
            with trainer.precision_plugin.predict_step_context() if trainer else nullcontext():
                output = model.predict_step(batch, index) if passes_index else model.predict_step(batch)
        except Exception as error:
            error.add_note("out_of_fold() calls predict_step with batches like those of training_step.")
            raise
        outputs.append(map_tensors(Tensor.cpu, output))
    return outputs


def _in_order(outputs: Sequence[Any], rows: Sequence[Tensor], size: int) -> Any:
    """Join the batches' outputs into one of the same structure, with an entry for each row of the data set."""
    first = outputs[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        joined = _in_order([torch.tensor(each) for each in outputs], rows, size)
        return joined.numpy() if isinstance(joined, Tensor) else joined
    is_array = isinstance(first, np.ndarray | Tensor) and first.ndim > 0
    has_rows = (is_array or type(first) is list) and [len(each) for each in outputs] == [len(each) for each in rows]
    # A list of as many tensors as the batch has rows is still a list of columns, if each of them has that many too.
    if has_rows and type(first) is list and all(torch.is_tensor(each) and each.ndim for each in first):
        has_rows = any(len(part) != len(own) for each, own in zip(outputs, rows, strict=True) for part in each)
    if has_rows and isinstance(first, Tensor) and len({each.shape[1:] for each in outputs}) == 1:
        return _placed(torch.cat(list(outputs)), torch.cat(list(rows)), size)
    if has_rows:
        found: list[Any] = [None] * size
        for output, own in reversed(list(zip(outputs, rows, strict=True))):
            for row, item in zip(own.tolist(), output, strict=True):
                found[row] = item
        return found
    if parts := members(first):
        columns = [members(each) or {} for each in outputs]
        return with_members(first, {key: _in_order([each[key] for each in columns], rows, size) for key in parts})
    got = f"a tensor of the shape {tuple(first.shape)}" if isinstance(first, Tensor) else f"a {type(first).__name__}"
    raise ValueError(
        f"out_of_fold() needs one entry for each row in all that predict_step returns, but it gave {got} for a batch "
        f"of {len(rows[0])} rows."
    )


def _placed(values: Tensor, rows: Tensor, size: int) -> Tensor:
    """A row that no fold held out is NaN. One that several did has their mean or, of whole numbers, the first's."""
    counts = torch.bincount(rows, minlength=size).view(-1, *[1] * (values.dim() - 1))
    if is_inexact(values):
        return values.new_zeros(size, *values.shape[1:]).index_add_(0, rows, values) / counts
    places = torch.zeros(size, dtype=torch.int64)
    places.scatter_reduce_(0, rows, torch.arange(len(rows)), "amin", include_self=False)
    return values[places] if counts.all() else values[places].double().masked_fill_(counts == 0, torch.nan)
