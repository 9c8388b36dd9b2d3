"""Which rows each fold gets, and in which batches."""

import numpy as np
import pytest
import torch
from sklearn import model_selection as sk
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_particles import SwarmModule
from lightning_particles.data.fold_loader import FoldBatches, Stream
from lightning_particles.data.folds import Folds, Partition
from lightning_particles.data.split import Split
from tests.support.basics import Net, trainer
from tests.support.folds import ROWS, numbered, rows_loader

X, Y, NUMBERS = numbered().tensors
GROUPS = NUMBERS // 4


def with_attributes(dataset, **values):
    vars(dataset).update(values)
    return dataset


def as_lists(pairs):
    return [[rows.tolist() for rows in pair] for pair in pairs]


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("splitter", "dataset"),
    [
        (sk.TimeSeriesSplit(3), numbered()),
        (sk.StratifiedKFold(3), TensorDataset(X, Y.float()[:, None])),
        (sk.StratifiedKFold(3), list(zip(X, Y.tolist(), strict=True))),
        (sk.StratifiedKFold(3), with_attributes(numbered(), targets=Y.tolist())),
        (sk.GroupKFold(3), Subset(with_attributes(numbered(72), groups=GROUPS.repeat_interleave(2)), range(0, 72, 2))),
        (sk.StratifiedGroupKFold(3), [{"x": x, "label": y, "group": g} for x, y, g in zip(X, Y, GROUPS, strict=True)]),
    ],
)
def test_a_splitter_gets_the_labels_and_groups_of_the_data_set(splitter, dataset):
    assert as_lists(Folds(splitter).pairs_for(dataset, 0)) == as_lists(splitter.split(X, Y, GROUPS))


def test_a_number_deals_the_rows_out_evenly_by_the_seed():
    one, again, other = (as_lists(Folds(5).pairs_for(numbered(), key)) for key in (0, 0, 1))
    assert one == again != other
    assert sorted(row for _, held_out in one for row in held_out) == list(range(ROWS))
    assert all(sorted(train + held_out) == list(range(ROWS)) and len(held_out) in (7, 8) for train, held_out in one)


def epoch_of(loader, trains, streams, epoch=0, **options):
    """Each stream's rows."""
    pairs = [(torch.tensor(rows), torch.zeros(0)) for rows in trains]
    steps = list(FoldBatches(loader, 0, Partition(pairs, ROWS, 0, ""), **options).epoch(epoch, 0, streams))
    return [[row for each in steps for row in each.of(place)[2].tolist()] for place in range(len(streams))]


@pytest.mark.parametrize("dataset", [numbered(), list(numbered())], ids=["in memory", "by row"])
def test_a_short_fold_starts_over(dataset):
    trains, streams = [[4, 2, 9], range(10, 17)], [Stream(0, 0), Stream(1, 0)]
    assert epoch_of(rows_loader(dataset, 3), trains, streams) == [[4, 2, 9, 4, 2, 9, 4], list(range(10, 17))]
    assert len(epoch_of(rows_loader(dataset, 3, drop_last=True), trains, streams)[1]) == 6
    first, second = (epoch_of(rows_loader(dataset, 3, shuffle=True), trains, streams, epoch) for epoch in range(2))
    assert first != second and sorted(first[0][3:6]) == [2, 4, 9] and sorted(first[1]) == list(range(10, 17))


def test_the_particles_of_a_fold_can_split_its_rows():
    streams = [Stream(1, share) for share in range(3)]
    shares = epoch_of(rows_loader(batch_size=2, shuffle=True), [range(5), range(10, 22)], streams, split=Split(3))
    assert sorted(row for each in shares for row in each) == list(range(10, 22))


def test_a_weighted_sampler_keeps_its_weights_within_a_fold():
    sampler = WeightedRandomSampler([float(row % 4) for row in range(ROWS)], 100 * ROWS)
    (rows,) = epoch_of(rows_loader(batch_size=100, sampler=sampler), [[4, 5, 7]], [Stream(0, 0)])
    assert len(rows) == 300 and set(rows) == {5, 7} and 50 < rows.count(5) < 100


@pytest.mark.parametrize(
    ("folds", "error", "message"),
    [
        (1, ValueError, "folds>=2"),
        (True, TypeError, "a number, a splitter"),
        ("5", TypeError, "a number, a splitter"),
        (2.0, TypeError, "a number, a splitter"),
        ([], ValueError, "folds is empty"),
        ([[0, 1, 2]], TypeError, r"folds\[0\] is no such pair"),
        ([([0, 1], [2]), ([0, 1], [1])], ValueError, r"folds\[1\] both trains on and holds out the row 1"),
        ([([0], [])], ValueError, "no held-out rows"),
        ([([-1], [0])], ValueError, "the row -1"),
        ([(np.array([True, False]), np.array([False, True]))], TypeError, "flatnonzero"),
        (sk.KFold, ValueError, "pass an instance"),
        (sk.LeaveOneGroupOut(), ValueError, r"list\(splitter.split"),
    ],
)
def test_bad_folds_are_refused_at_once(folds, error, message):
    with pytest.raises(error, match=message):
        SwarmModule(Net(), folds=folds)


class Endless(IterableDataset):
    def __iter__(self):
        raise AssertionError("it must not be read")


@pytest.mark.parametrize(
    ("folds", "loader", "message"),
    [
        (3, DataLoader(Endless()), "can be indexed, but its data set is iterable"),
        (3, {"a": rows_loader()}, "can be indexed, but a dict"),
        (3, rows_loader(numbered(2)), "2 rows, which is too few for 3 folds"),
        (3, rows_loader(batch_size=30, drop_last=True), "too few for batch_size=30"),
        (3, rows_loader(sampler=SubsetRandomSampler(range(9))), "cannot apply the SubsetRandomSampler"),
        (3, rows_loader(sampler=RandomSampler(range(9))), "cannot apply the RandomSampler"),
        (3, DataLoader(numbered(), batch_sampler=[[0, 1]]), "cannot apply the list"),
        (3, rows_loader(batch_size=None), "cannot apply batch_size=None"),
        ([([0], [ROWS])], rows_loader(), "the row 36, but the training data set has 36"),
        (sk.GroupKFold(3), rows_loader(), "attribute `targets` or `groups`"),
        (sk.StratifiedKFold(3), rows_loader(), "attribute `targets` or `groups`"),
        (sk.StratifiedGroupKFold(3), rows_loader(TensorDataset(X, Y)), "attribute `targets` or `groups`"),
    ],
)
def test_data_that_cannot_be_folded_is_refused_before_training(folds, loader, message):
    with pytest.raises((TypeError, ValueError), match=message):
        (fit := trainer()).fit(SwarmModule(Net(), 1, folds=folds), loader)
    assert not fit.global_step
