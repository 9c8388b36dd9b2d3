"""The labels and groups of a data set, for a splitter that needs them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

_LABEL_NAMES = ("targets", "labels", "target", "label", "y")
_GROUP_NAMES = ("groups", "group")

# One value for each row, and where that was found.
Column = tuple[np.ndarray, str]


def labels_of(dataset: Any) -> Column | None:
    """An attribute of the data set, a key of its rows, or the second part of rows that are pairs."""
    return _attribute(dataset, _LABEL_NAMES) or _entry(dataset, _LABEL_NAMES) or _second_of_pair(dataset)


def groups_of(dataset: Any) -> Column | None:
    """Only by name, since taking another column for the groups would let them cross folds unseen."""
    return _attribute(dataset, _GROUP_NAMES) or _entry(dataset, _GROUP_NAMES)


def _attribute(dataset: Any, names: tuple[str, ...]) -> Column | None:
    for name in names:
        values: Any = getattr(dataset, name, None)
        if hasattr(values, "__len__") and not isinstance(values, str | Mapping) and len(values) == len(dataset):
            return _array(values), f"the data set's {name!r}"
    if isinstance(dataset, Subset) and (whole := _attribute(dataset.dataset, names)):
        return whole[0][np.asarray(dataset.indices)], whole[1]
    return None


def _entry(dataset: Any, names: tuple[str, ...]) -> Column | None:
    first = dataset[0]
    name = next((each for each in names if each in first), None) if isinstance(first, Mapping) else None
    return None if name is None else (_part(dataset, name), f"each row's {name!r}")


def _second_of_pair(dataset: Any) -> Column | None:
    first = dataset[0]
    is_pair = isinstance(first, tuple | list) and len(first) == 2
    return (_part(dataset, 1), "the second part of each row") if is_pair else None


def _part(dataset: Any, key: Any) -> np.ndarray:
    if type(dataset) is TensorDataset:
        return _array(dataset.tensors[key])
    return _array([_array(dataset[row][key]) for row in range(len(dataset))])


def _array(values: Any) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if torch.is_tensor(values) else values)
    return array[:, 0] if array.shape[1:] == (1,) else array
