"""A few batches that stand for a whole loader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_particles.data.indexed import IndexedBatches
from lightning_particles.data.orders import is_stock, sampler_of
from lightning_particles.data.ranks import digest_of
from lightning_particles.runtime.pytorch import tree_flatten
from lightning_particles.runtime.trees import fresh, map_tensors

Groups = Sequence[Sequence[tuple[int, int]]]  # for each new batch, its rows as (batch index, place in that batch)


@dataclass(frozen=True)
class Sample:
    """Batches by their index in the loader, and what they leave out, if that is known."""

    batches: list[tuple[int, Any]]
    gap: str | None = None


def batch_limit(length: int | None, limit: int | float) -> int | None:
    """How many batches a Trainer's `limit_*_batches` leaves of a loader; None for all of an unknown number."""
    if isinstance(limit, int):
        return limit if length is None else min(limit, length)
    if not length:
        return length
    return max(1, int(length * limit))


def spread(length: int, count: int) -> list[int]:
    """Up to `count` places at even distances, the first and the last among them."""
    if length <= count:
        return list(range(length))
    if count == 1:
        return [length // 2]
    return [(2 * step * (length - 1) + count - 1) // (2 * (count - 1)) for step in range(count)]


def sample_indexed(source: IndexedBatches, length: int, count: int | None, horizon: int | None) -> Sample:
    """Stand for the first `length` batches, after looking at up to `horizon` of them."""

    def read(steps: Sequence[int]) -> Iterator[Any]:
        return (batches.shared for batches in source.steps(0, steps, None))

    if count is None or length <= count:
        return Sample(list(enumerate(read(range(length)))))
    surveyed = spread(length, max(horizon or length, 2))
    labels = []
    for batch in read(surveyed):
        labels.append(_whole_numbers(batch))
        if not labels[-1]:
            break
    # A collate function may drop or add rows, and then a label's place does not tell its row.
    sizes = {len(column) for each in labels[: len(surveyed) - 1] for column in each.values()}
    separable = is_stock(source.loader) and sizes == {sampler_of(source.loader).batch_size}
    return _chosen(surveyed, labels, count, read, source.regrouped if separable else None)


def sample_stream(begin: Callable[[], Iterator[Any]], loader: Any, count: int | None, horizon: int) -> Sample:
    """Stand for what `begin` yields, of which up to `horizon` batches are read."""
    head = [fresh(batch) for batch in islice(begin(), count)]
    if count is None or len(head) < count:
        return Sample(list(enumerate(head)))
    labels: list[dict[int, np.ndarray]] = []
    for batch in islice(begin(), horizon + 1):
        if not labels and digest_of(batch) != digest_of(head[0]):
            break
        labels.append(_whole_numbers(batch))
    if not labels:
        return Sample(list(enumerate(head)), f"are its first {count}, because it does not start over when read again")
    if len(labels) <= count:
        return Sample(list(enumerate(head)))

    def read(steps: Sequence[int]) -> Iterator[Any]:
        wanted = set(steps)
        return (fresh(batch) for step, batch in enumerate(islice(begin(), steps[-1] + 1)) if step in wanted)

    def regroup(groups: Groups) -> list[Any]:
        places: dict[int, list[int]] = {}
        for step, place in sorted(row for group in groups for row in group):
            places.setdefault(step, []).append(place)
        batches = zip(places, read(list(places)), strict=True)
        rows = {(step, place): _row(batch, place) for step, batch in batches for place in places[step]}
        return [default_collate([rows[row] for row in group]) for group in groups]

    stacked = isinstance(loader, DataLoader) and loader.collate_fn is default_collate
    separable = stacked and all(isinstance(leaf, Tensor) for leaf in tree_flatten(head[0])[0])
    sample = _chosen(range(min(len(labels), horizon)), labels[:horizon], count, read, regroup if separable else None)
    if len(labels) > horizon:
        return Sample(sample.batches, f"come from its first {horizon}, because it can only be read in turn")
    return sample


def _chosen(
    steps: Sequence[int],
    labels: list[dict[int, np.ndarray]],
    count: int,
    read: Callable[[Sequence[int]], Iterator[Any]],
    regroup: Callable[[Groups], list[Any]] | None,
) -> Sample:
    """Whole batches where they will do, since a step may rely on which rows come together."""
    chosen = spread(len(steps), count)
    gap = None
    classes = _Classes(labels, count)
    if not classes.are_fair_in(chosen):
        if regroup and classes.separable:
            groups = [[(steps[batch], place) for batch, place in group] for group in classes.stratified(count)]
            return Sample(list(enumerate(regroup(groups))))
        chosen = classes.covering(chosen)
        if missing := len(classes.missing_from(chosen)):
            gap = f"lack {missing} of its classes, because its batches cannot be taken apart"
    wanted = [steps[each] for each in chosen]
    return Sample(list(zip(wanted, read(wanted), strict=False)), gap)


class _Classes:
    """The labels of some batches. A label is a whole number for each row, with few enough values to sample them all."""

    def __init__(self, labels: list[dict[int, np.ndarray]], count: int) -> None:
        places = [place for place in labels[0] if all(place in each for each in labels)]
        self._columns: list[np.ndarray] = []  # each row's class, numbered through all columns
        self._owners: list[np.ndarray] = []  # each row's batch
        self._total = 0
        self.separable = True
        for place in places:
            parts = [each[place] for each in labels]
            values, column = np.unique(np.concatenate(parts), return_inverse=True)
            if len(places) > 1 and len(values) == len(parts) and all(np.ptp(part) == 0 for part in parts):
                self.separable = len(column) == len(parts)  # each batch is one query's or one user's
            elif 1 < len(values) <= count * len(parts[0]):
                self._columns.append(column + self._total)
                self._owners.append(np.repeat(np.arange(len(parts)), [len(part) for part in parts]))
                self._total += len(values)
        self.separable &= all(np.array_equal(each, self._owners[0]) for each in self._owners)
        self._all = self._counts(range(len(labels)))

    def are_fair_in(self, batches: Sequence[int]) -> bool:
        """Whether these hold every class, at between half and twice its share."""
        counts = self._counts(batches)
        ratios = counts * self._all.sum() / np.maximum(self._all * counts.sum(), 1)
        return bool(((ratios >= 0.5) & (ratios <= 2)).all())

    def missing_from(self, batches: Sequence[int]) -> np.ndarray:
        return np.flatnonzero(self._counts(batches) == 0)

    def covering(self, batches: list[int]) -> list[int]:
        """Trade batches that hold no class alone for ones that hold a missing class."""
        for wanted in self.missing_from(batches)[: len(batches)]:
            pairs = zip(self._columns, self._owners, strict=True)
            holder = int(np.bincount(np.concatenate([owners[column == wanted] for column, owners in pairs])).argmax())
            missing = len(self.missing_from(batches))
            for spare in sorted(batches, key=lambda each: abs(each - holder)):
                traded = sorted({*batches, holder} - {spare})
                if len(traded) == len(batches) and len(self.missing_from(traded)) < missing:
                    batches = traded
                    break
        return batches

    def stratified(self, count: int) -> Groups:
        """`count` batches of rows, in which each class has its share and at least one row."""
        owners = self._owners[0]
        table = np.stack(self._columns)
        starts = np.searchsorted(owners, owners)
        size = count * int(np.count_nonzero(owners == 0))
        by_class = np.lexsort(table[::-1])
        rows = by_class[spread(len(by_class), size)]
        for wanted in range(self._total):
            counts = np.bincount(table[:, rows].ravel(), minlength=self._total)
            if counts[wanted]:
                continue
            # The missing class replaces a row whose own classes have the most rows to spare.
            plenty = counts[table[:, rows]].min(0)
            if plenty.max() > 1:
                spare = np.flatnonzero(plenty == plenty.max())
                rows[spare[len(spare) // 2]] = (table == wanted).any(0).argmax()
        # Dealt out in turn, so that each batch is a small likeness of the whole.
        return [[(int(owners[row]), int(row - starts[row])) for row in sorted(rows[n::count])] for n in range(count)]

    def _counts(self, batches: Sequence[int]) -> np.ndarray:
        counts = np.zeros(self._total, np.int64)
        for column, owners in zip(self._columns, self._owners, strict=True):
            counts += np.bincount(column[np.isin(owners, batches)], minlength=self._total)
        return counts


def _whole_numbers(batch: Any) -> dict[int, np.ndarray]:
    """The tensors of a batch that have one whole number for each row, by their place among its tensors."""
    tensors: list[Tensor] = []
    apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
    columns = {
        place: tensor.detach().reshape(-1).cpu().double().numpy().copy()
        for place, tensor in enumerate(tensors)
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_complex())
        if tensor.numel() and tensor.shape[1:].numel() == 1
    }
    return {place: column for place, column in columns.items() if (column == column.round()).all()}


def _row(batch: Any, place: int) -> Any:
    return map_tensors(lambda tensor: tensor[place].clone(), batch)
