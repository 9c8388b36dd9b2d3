"""Which rows each fold trains on, and which it holds out."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_particles.data.labels import groups_of, labels_of
from lightning_particles.population.keys import keyed
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu

_CPU = torch.device("cpu")
_KINDS = "a number, a splitter of scikit-learn, or a list of (train rows, held-out rows)"
_AS_LIST = "pass folds=list(splitter.split(X, y, groups))"
# For each fold, its training rows and its held-out rows.
Pairs = list[tuple[Tensor, Tensor]]
# A config's parser makes an object of a `class_path` here. Splitters have no common base class to name.
FoldsArgument: TypeAlias = Any


@dataclass(frozen=True)
class SavedFolds:
    """Stands for the splitter or list of a checkpoint's run. The checkpoint holds the rows that came of it."""

    count: int


@dataclass(frozen=True)
class Partition:
    """The folds of one data set. Checkpoints hold the fields.

    Attributes:
        size: The rows of the data set.
        key: Seeded the splitter.
        digest: That of a few rows, to tell other data of the same size.
    """

    pairs: Pairs
    size: int
    key: int
    digest: str


class Folds:
    """The argument `folds`, checked.

    Attributes:
        partition: Once it has met the data. It then stays, since the particles have trained on those rows.
        source: Gives the latest fit's training loader, for `out_of_fold`.
    """

    def __init__(self, given: Any) -> None:
        self.partition: Partition | None = None
        self.source: Any = None
        self._given = given
        if isinstance(given, SavedFolds):
            self.count = given.count
        elif isinstance(given, numbers.Integral) and not isinstance(given, bool):
            self.count = int(given)
            if self.count < 2:
                raise ValueError(f"folds={given} is too few to hold rows out; use folds>=2, or leave it out.")
        elif hasattr(given, "split") and hasattr(given, "get_n_splits"):
            self.count = _count_of(given)
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
            self._given = _checked(given)
            self.count = len(self._given)
        else:
            raise TypeError(f"folds must be {_KINDS}; got {given!r}.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}

    @property
    def is_explicit(self) -> bool:
        """Whether the argument says more than how many folds there are."""
        return not isinstance(self._given, numbers.Integral | SavedFolds)

    def for_checkpoint(self) -> int | SavedFolds:
        """The argument as a checkpoint holds it."""
        return self.count if isinstance(self._given, numbers.Integral) else SavedFolds(self.count)

    def pairs_for(self, dataset: Any, key: int) -> Pairs:
        given, size = self._given, len(dataset)
        if isinstance(given, SavedFolds):
            raise ValueError("The checkpoint was saved before its folds were made; pass folds= again.")
        if size < self.count and not isinstance(given, list):
            raise ValueError(
                f"The training data set has {size} rows, which is too few for {self.count} folds; use fewer folds."
            )
        if isinstance(given, numbers.Integral):
            return _shuffled(size, self.count, key)
        with keyed(key, _CPU):
            pairs = given if isinstance(given, list) else _checked(_split_by(given, dataset))
        if len(pairs) != self.count:
            raise ValueError(f"The splitter in folds gave {len(pairs)} folds, but its get_n_splits() is {self.count}.")
        for number, pair in enumerate(pairs):
            if (last := max(int(rows.max()) for rows in pair)) >= size:
                raise ValueError(
                    f"folds[{number}] has the row {last}, but the training data set has {size} rows; count rows from "
                    "0, within the data set of the training loader."
                )
        return pairs


def state_of(folds: Folds | None) -> dict[str, Any] | None:
    if folds is None:
        return None
    return {"count": folds.count, "partition": folds.partition and dict(vars(folds.partition))}


def load_state(folds: Folds | None, saved: Mapping[str, Any] | None) -> None:
    count = saved["count"] if saved else None
    if count != (folds.count if folds else None):
        raise ValueError(
            f"The checkpoint was made with folds={count}, and its models have trained on those rows; use the same."
        )
    if folds and saved:
        folds.partition = saved["partition"] and Partition(**on_cpu(saved["partition"], copy=True))


def _count_of(splitter: Any) -> int:
    try:
        return int(splitter.get_n_splits())
    except (TypeError, ValueError) as error:
        name = splitter.__name__ if isinstance(splitter, type) else type(splitter).__name__
        remedy = f"pass an instance, {name}()" if isinstance(splitter, type) else _AS_LIST
        raise ValueError(f"folds={name} cannot tell its number of folds before it sees the data; {remedy}.") from error


def _shuffled(size: int, count: int, key: int) -> Pairs:
    fold_of = torch.randperm(size, generator=torch.Generator().manual_seed(key)) % count
    return [((fold_of != fold).nonzero()[:, 0], (fold_of == fold).nonzero()[:, 0]) for fold in range(count)]


def _split_by(splitter: Any, dataset: Any) -> list[Any]:
    """The splitter gets groups and labels only if it raises without, since finding them may read every row."""
    name, places = type(splitter).__name__, np.arange(len(dataset))[:, None]
    columns: dict[str, tuple[np.ndarray, str]] = {}
    failure = None
    for argument, find in (("", lambda _: None), ("groups", groups_of), ("y", labels_of)):
        if column := find(dataset):
            columns[argument] = column
        try:
            pairs = list(splitter.split(places, **{key: values for key, (values, _) in columns.items()}))
        except (TypeError, ValueError) as error:
            failure = error
            continue
        if columns:
            console.info(f"{name} gets {' and '.join(f'{key} from {origin}' for key, (_, origin) in columns.items())}.")
        return pairs
    found = " and ".join(f"{key} from {origin}" for key, (_, origin) in columns.items()) or "no labels or groups"
    raise ValueError(
        f"folds={name} could not split the training data set, given {found}: {failure} If it lacks labels or groups, "
        f"give the data set an attribute `targets` or `groups` with one value for each row, or {_AS_LIST}."
    ) from failure


def _checked(given: Iterable[Any]) -> Pairs:
    pairs = []
    for number, pair in enumerate(given):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"folds must be {_KINDS}, but folds[{number}] is no such pair.")
        train, held_out = _rows(pair[0], number, "train"), _rows(pair[1], number, "held-out")
        if len(both := held_out[torch.isin(held_out, train)]):
            raise ValueError(
                f"folds[{number}] both trains on and holds out the row {int(both[0])}; take it out of one of the two."
            )
        pairs.append((train, held_out))
    if not pairs:
        raise ValueError(f"folds is empty; pass {_KINDS}. A generator of splits can be read only once.")
    return pairs


def _rows(given: Any, number: int, kind: str) -> Tensor:
    rows = np.asarray(given.cpu() if torch.is_tensor(given) else given)
    if not rows.size:
        raise ValueError(f"folds[{number}] has no {kind} rows; give it one at least.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise TypeError(
            f"The {kind} rows of folds[{number}] must be a list of whole numbers, got {rows.dtype} in the shape "
            f"{rows.shape}. For a mask, pass np.flatnonzero(mask)."
        )
    if rows.min() < 0:
        raise ValueError(f"folds[{number}] has the row {rows.min()}; count rows from 0.")
    return torch.from_numpy(rows.astype(np.int64))
