"""Metrics whose states are sums run once for all particles, with no wait for a value."""

import copy

import pytest
import torch
import torchmetrics as tm
from torch import nn

from lightning_particles.vmap.call import BatchedModule
from tests.support.kernels import kernels_of

CLASSES = {"task": "multiclass", "num_classes": 4}


def classes(rows):
    return torch.randn(rows, 9, 4), torch.randint(4, (rows, 9))


def padded(rows):
    logits, labels = classes(rows)
    return logits, labels.masked_fill(labels == 2, -100)


def binary(rows):
    """The first row's are probabilities, and the others' are logits."""
    return torch.cat([torch.rand(1, 9), torch.randn(rows - 1, 9)]), torch.randint(2, (rows, 9))


def with_gaps(rows):
    return (torch.randn(rows, 9).log(),)


METRICS = {
    "macro F1": (tm.F1Score(**CLASSES, average="macro"), classes),
    "weighted recall": (tm.Recall(**CLASSES, average="weighted", ignore_index=1), classes),
    "all counts": (tm.StatScores(**CLASSES, average=None, ignore_index=-100), padded),
    "micro counts": (tm.StatScores(**CLASSES, average="micro", ignore_index=-100), padded),
    "confusion": (tm.ConfusionMatrix(**CLASSES), classes),
    "Jaccard": (tm.JaccardIndex(**CLASSES), classes),
    "binary accuracy": (tm.Accuracy("binary"), binary),
    "binary confusion": (tm.ConfusionMatrix("binary"), binary),
    "mean": (tm.MeanMetric("ignore"), with_gaps),
    "sum": (tm.SumMetric("ignore"), with_gaps),
    "collection": (
        tm.MetricCollection([tm.Precision(**CLASSES, average="macro"), tm.Recall(**CLASSES, average="macro")]),
        classes,
    ),
}


def hosted(metric, rows):
    module, twins = nn.ModuleDict({"metric": copy.deepcopy(metric)}), []
    twins += [copy.deepcopy(module) for _ in range(rows)]
    batched = BatchedModule(
        module, rows, lambda path: [each.get_submodule(path) for each in twins], torch.device("cpu")
    )

    def call(method, batch):
        return batched.call(lambda own: getattr(module.metric, method)(*own), batch, {}, int)[0]

    return call, batched, [each.metric for each in twins]


@pytest.mark.parametrize("name", METRICS)
def test_each_particle_gets_the_values_of_a_metric_of_its_own(name):
    metric, draw = METRICS[name]
    torch.manual_seed(0)
    (call, batched, twins), alone = hosted(metric, 3), [copy.deepcopy(metric) for _ in range(3)]
    for method in ("update", "forward", "directly", "update", "update"):
        batch = draw(3)
        for row, each in enumerate(alone):
            expected = getattr(each, method, each.update)(*(part[row] for part in batch))
            if method == "directly":
                batched.metrics.flush()
                twins[row].update(*(part[row] for part in batch))
        if method != "directly" and (found := call(method, batch)) is not None:
            last = {key: value[-1] for key, value in found.items()} if isinstance(found, dict) else found[-1]
            torch.testing.assert_close(last, expected)
    batched.metrics.flush()
    torch.testing.assert_close([each.compute() for each in twins], [each.compute() for each in alone])


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", METRICS)
def test_the_kernels_do_not_grow_with_the_population(name, method):
    def count(rows):
        metric, draw = METRICS[name]
        call, batch = hosted(metric, rows)[0], draw(rows)
        call(method, batch)
        return kernels_of(lambda: call(method, batch))

    assert count(3) == count(12)
