"""Models that read what changes, for the compiled step."""

import itertools
import os
import random
import time
import types
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics as tm

from lightning_particles import LogUniform, SwarmModule, Uniform
from tests.support import zoo
from tests.support.basics import Net, Noisy, built, loader, particles, trainer, val_loader

SCALE, TABLE = 1.0, {"scales": [1.0]}
SETTINGS, ARRAY, TENSOR = types.SimpleNamespace(scale=1.0), np.ones(1, dtype=np.float32), torch.ones(())
VIEWED = {}
VIEW = types.MappingProxyType(VIEWED)
CONFIG = types.ModuleType("config")

SHORT = 24  # three batches an epoch
# For tests of the step alone: the cheapest scoring, and no validation.
STEPS_ONLY = {"rule": None, "every_n_steps": 100, "fitness": lambda module, batch: next(module.parameters()).sum()}


def fitted(model, execution, size=40, swarm=STEPS_ONLY, ckpt_path=None, **options):
    data = [loader(size, shuffle=True), *[val_loader()] * (swarm is not STEPS_ONLY)]
    options = {"limit_val_batches": 1} | options
    swarm = SwarmModule(model, 3, execution=execution, seed=0, **{"every_n_steps": 4, "fitness_batches": 1, **swarm})
    run = trainer(**options)
    run.fit(swarm, *data, ckpt_path=ckpt_path)
    assert swarm.vectorized
    return [{index: dict(state) for index, state in particles(swarm).items()}, dict(run.callback_metrics)]


def scaled(scale, change=lambda module: None):
    """A model whose loss is multiplied by `scale(module, batch_idx)`. SGD keeps the factor from cancelling."""

    class Model(Net):
        factor = 1.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) * scale(self, batch_idx)
            self.log("scaled", loss, on_epoch=True)
            return loss

        def on_train_epoch_start(self):
            change(self)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Model


class Counted(Noisy):
    def __init__(self):
        super().__init__()
        self.accuracy, self.smoothing = zoo.accuracy(), 0.1
        self.f1, self.auroc = (
            tm.F1Score("multiclass", num_classes=3, average="macro"),
            tm.AUROC("multiclass", num_classes=3),
        )

    def training_step(self, batch, batch_idx):
        logits = self(batch[0] + 0.1 * torch.randn_like(batch[0]) + torch.normal(batch[0] * 0, 0.1))
        self.accuracy(logits, batch[1])
        self.f1.update(logits, batch[1])
        self.auroc.update(logits, batch[1])
        self.log_dict({"f1": self.f1, "auroc": self.auroc}, on_step=False, on_epoch=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        return {"loss": F.cross_entropy(logits, batch[1], label_smoothing=self.smoothing), "logits": logits, "n": 1}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("largest", outputs["logits"].max() + outputs["n"], on_epoch=True)


SEARCH = {"lr": LogUniform(5e-3, 5e-2), "weight_decay": LogUniform(1e-2, 1), "smoothing": Uniform(0, 0.3)}


def closure():
    value = 1.0

    def change(module):
        nonlocal value
        value = level(module)

    return lambda *_: value, change


def imported():
    from tests.support import zoo as again

    return again.scale


class Patched:
    pass


PATCHED = Patched()


def patch(owner, name, factor):
    setattr(owner, name, lambda *args: factor * args[-1])


def level(module):
    return 1.0 + module.current_epoch


def reads_and_sets(read, holder, name):
    return read, lambda module: setattr(holder(module), name, level(module))


RARE_CHANGES = {
    "attribute": reads_and_sets(lambda self, _: self.factor, lambda self: self, "factor"),
    "class attribute": reads_and_sets(lambda self, _: self.factor, type, "factor"),
    "computed name": reads_and_sets(lambda self, _: getattr(self, "".join("fac") + "tor"), lambda self: self, "factor"),
    "namespace": reads_and_sets(lambda *_: SETTINGS.scale, lambda _: SETTINGS, "scale"),
    "module": reads_and_sets(lambda *_: CONFIG.scale, lambda _: CONFIG, "scale"),
    "hparams": reads_and_sets(lambda self, _: self.hparams.scale, lambda self: self.hparams, "scale"),
    "global": (lambda *_: SCALE, lambda self: globals().update(SCALE=level(self))),
    "nested": (lambda *_: TABLE["scales"][0], lambda self: TABLE["scales"].__setitem__(0, level(self))),
    "array": (lambda *_: torch.from_numpy(ARRAY)[0], lambda self: ARRAY.fill(level(self))),
    "tensor": (lambda *_: TENSOR, lambda self: TENSOR.fill_(level(self))),
    "tensor's data": (lambda *_: TENSOR, lambda self: setattr(TENSOR, "data", torch.tensor(level(self)))),
    "tensor's item": (lambda *_: TENSOR.item(), lambda self: TENSOR.fill_(level(self))),
    "tensor's list": (lambda *_: TENSOR.tolist(), lambda self: TENSOR.fill_(level(self))),
    "tensor of tensors": (lambda *_: torch.tensor([TENSOR])[0], lambda self: TENSOR.fill_(level(self))),
    "environment": (lambda *_: float(os.environ["SCALE"]), lambda self: os.environ.update(SCALE=str(level(self)))),
    "view of a dict": (lambda *_: VIEW["scale"], lambda self: VIEWED.update(scale=level(self))),
    "import": (lambda *_: imported(), lambda self: setattr(zoo, "scale", level(self))),
    "patched class": (lambda *_: PATCHED(torch.ones(())), lambda self: patch(Patched, "__call__", level(self))),
    "closure": closure(),
    "epoch": (lambda self, _: level(self),),
    "trainer": (lambda self, _: 1 + self.trainer.fit_loop.epoch_progress.current.completed,),
    "rate": (lambda self, _: 10 * self.optimizers().param_groups[0]["lr"],),
    "scheduler": (lambda self, _: 10 * self.lr_schedulers().get_last_lr()[0],),
    "mode": (lambda self, _: 1 + self.head.training, lambda self: self.head.train(self.current_epoch == 0)),
    "frozen": (lambda *_: 1, lambda self: self.head.requires_grad_(self.current_epoch == 0)),
    "hook": (lambda *_: 1, lambda self: self.head.register_forward_hook(lambda layer, args, output: 2 * output)),
}


def caught(self, batch_idx):
    try:
        return 1 + batch_idx
    except Exception:
        return 1


FREQUENT_CHANGES = {
    "reads batch_idx": lambda self, batch_idx: 1 + (batch_idx == 2),
    "reads batch_idx, which": caught,
    "reads batch_idx, which changes": lambda self, batch_idx: torch.ones(5).cumsum(0)[batch_idx],
    "reads global_step": lambda self, _: 1 + self.global_step,
    "keeps changing": lambda self, _: 1 + self.trainer.fit_loop.epoch_loop.batch_progress.current.ready,
    "NumPy's generator": lambda *_: np.random.rand(),
    "calls random()": lambda *_: random.random(),
    "calls time()": lambda *_: 1 + 0 * time.time(),
    ".numpy()": lambda *_: float(TENSOR.numpy()),
    "given by a tensor": lambda self, _: 1 + torch.poisson(self.head.bias.detach().abs()).sum(),
    "no fixed shape": lambda *_: len(TENSOR.nonzero()),
    "changes COUNTER": lambda *_: 1 + 0 * next(COUNTER),
}
COUNTER = itertools.count()


class Weighted(Net):
    """One of its weights is searched, and the other annealed."""

    def __init__(self):
        super().__init__()
        self.weights = {"fit": 1.0, "size": 0.1}

    def loss(self, batch):
        return self.weights["fit"] * super().loss(batch) + self.weights["size"] * self.head.weight.square().sum()

    def on_train_epoch_start(self):
        self.weights["fit"] = level(self)


def changing(name):
    CONFIG.scale, os.environ["SCALE"] = 1.0, "1"
    TENSOR.fill_(1.0)  # or a cached result would depend on the tests that came before
    return built(scaled(*RARE_CHANGES[name]) if name in RARE_CHANGES else scaled(FREQUENT_CHANGES[name]))


@cache
def unrecorded(name):
    return fitted(changing(name), "vectorized", SHORT)
