"""Many particles as one tree of stacked tensors. A file with a dict for each takes seconds to write and to open."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def join(rows: Sequence[Any]) -> tuple[str, Any]:
    """Whatever the rows have in common, in structure or in value, stands once."""
    first, kind = rows[0], type(rows[0])
    if all(type(row) is kind for row in rows):
        if kind is dict and all(list(row) == list(first) for row in rows):
            return "dict", {key: join([row[key] for row in rows]) for key in first}
        if kind in (list, tuple) and all(len(row) == len(first) for row in rows):
            return kind.__name__, [join(column) for column in zip(*rows, strict=True)]
        if kind is Tensor and all(
            (row.shape, row.dtype, row.layout) == (first.shape, first.dtype, torch.strided) for row in rows
        ):
            return "stack", torch.stack(list(rows))
        if kind in (bool, int, float, str, type(None)) and all(row == first for row in rows):
            return "same", first
    return "each", list(rows)


def split(joined: tuple[str, Any], count: int) -> list[Any]:
    how, content = joined
    if how == "dict":
        columns = [split(each, count) for each in content.values()]
        return [{key: column[row] for key, column in zip(content, columns, strict=True)} for row in range(count)]
    if how in ("list", "tuple"):
        columns = [split(each, count) for each in content]
        return [(list if how == "list" else tuple)(column[row] for column in columns) for row in range(count)]
    return [content] * count if how == "same" else list(content)
