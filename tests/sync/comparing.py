"""A swarm of equal particles beside a plain fit, on one rank and on two."""

import warnings

import lightning as L
import torch
from torch import nn

from lightning_particles import SwarmModule
from tests.support import basics, ranks
from tests.support.basics import assert_same, built, loader, val_loader


class Ramp(L.LightningModule):
    """`w` starts at 0, and each step adds a tenth to it."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.w

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", -self.w)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Case:
    """Subclasses set `model`, and override what else they need. `seen` collects what callbacks and hooks observe."""

    vectorized = True
    options = {}  # noqa: RUF012

    def __init__(self):
        self.seen = []

    def data(self, model):
        return loader(), val_loader()

    def callbacks(self):
        return []

    def start(self, module, index):
        pass

    def read(self, module):
        return None

    def after(self, run):
        return None


def twins(model, particles=3, **options):
    return SwarmModule(model, particles, **{"rule": None, "init": "copy", "batches": "shared", "seed": 0} | options)


def outcome(kind, index=None):
    """Of a swarm or, with an index, of the plain fit that starts where that particle does."""
    case, model = kind(), built(kind.model)
    make = ranks.trainer if index is None else basics.trainer
    run, data = make(**{"max_epochs": 3, "callbacks": case.callbacks()} | case.options), case.data(model)
    if index is None:
        swarm = twins(model, init=case.start, every_n_steps=4, **getattr(case, "settings", {}))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.fit(swarm, *data)
        assert not [each.message for each in caught if "lightning_particles" in each.filename]
        assert swarm.vectorized == case.vectorized
        modules = {each: swarm.particle(each) for each in swarm.local_particles}
    else:
        with torch.no_grad():
            case.start(model, index)
        run.fit(model, *data)
        modules = {index: model}
    particles = {each: [dict(module.state_dict()), case.read(module)] for each, module in modules.items()}
    return particles, case.seen, case.after(run)


def outcomes(kinds):
    return {kind.__name__: outcome(kind) for kind in kinds}


def assert_as_in_plain_fits(kind, found):
    particles, *observed = found
    for index, particle in particles.items():
        expected, *theirs = outcome(kind, index)
        assert_same(particle, expected[index], exact=False)
    if kind.start is Case.start:
        assert_same(observed, theirs, exact=False)
