"""A recorded step runs none of the model's Python, and must still give what the vectorized step gives."""

import csv
import itertools
import os
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_particles import LogUniform, SwarmModule, Uniform
from lightning_particles.runtime import tracing
from lightning_particles.steps.compiled import Compiled
from lightning_particles.steps.recording import program
from tests.support import ranks, zoo
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader

INDUCTOR = program.compiled
SCALE, TABLE, CALLS = 1.0, {"scales": [1.0]}, []
SETTINGS, ARRAY, TENSOR = types.SimpleNamespace(scale=1.0), np.ones(1, dtype=np.float32), torch.ones(())
VIEWED = {}
VIEW = types.MappingProxyType(VIEWED)
CONFIG = types.ModuleType("config")


@pytest.fixture(autouse=True)
def replays(monkeypatch, without_inductor):
    """The `batch_idx` of each step that a program took."""
    found, replay = [], Compiled._replay

    def counted(self, recording, batch, batch_idx, update):
        outcome = replay(self, recording, batch, batch_idx, update)
        found.extend([batch_idx] if outcome else [])
        return outcome

    monkeypatch.setattr(Compiled, "_replay", counted)
    return found


def fitted(model, execution, size=40, swarm=(), ckpt_path=None, **options):
    swarm = SwarmModule(model, 3, execution=execution, seed=0, **{"every_n_steps": 4, **dict(swarm)})
    run = trainer(**options)
    run.fit(swarm, loader(size, shuffle=True), val_loader(), ckpt_path=ckpt_path)
    assert swarm.vectorized
    return [{index: dict(state) for index, state in particles(swarm).items()}, dict(run.callback_metrics)]


def compare(make, tolerance=2e-4, **options):
    expected, found = (fitted(built(make), execution, **options) for execution in ("vectorized", "compiled"))
    assert_same(found, expected, exact=False, tolerance=tolerance)


def handovers(lines):
    return [line for line in lines if "not compiled" in line]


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


@pytest.mark.parametrize(
    "name",
    [
        *("MetricAsLoss", "BatchNormConv", "Tied", "RebindsBuffer", "MaskedTransformer", "GroupsAndSchedulers"),
        *("EditsGradients", "Variational", "Scatters", "CachesMask", "PhysicsInformed", "WatchesGradients"),
    ],
)
def test_modules_as_people_write_them_are_replayed(name, replays, lines):
    compare(zoo.ZOO[name])
    assert len(replays) >= 8 and not handovers(lines)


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


@pytest.mark.parametrize(
    "options",
    [
        {"size": 36, "swarm": {"search": SEARCH}},
        {"swarm": {"batches": "shared", "param_config": {"head.*": {"clone": False}}}, "gradient_clip_val": 0.1},
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"callbacks": [GradientAccumulationScheduler({1: 2})]},
        {"precision": "64-true", "tolerance": 1e-6},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_step_is_replayed_with_the_vectorized_draws_logs_and_outputs(options, replays, lines):
    compare(Counted, **options)
    assert replays == [*range(5)] * 2 and not handovers(lines)


def test_each_chunk_has_its_own_recording(replays):
    compare(Noisy, swarm={"chunk_size": 2, "search": {"body.3.p": Uniform(0.1, 0.5)}})
    assert len(replays) == 20


def test_inductor_gives_the_same(monkeypatch, replays):
    monkeypatch.setattr(program, "compiled", INDUCTOR)
    compare(Noisy, gradient_clip_val=0.5)
    assert len(replays) == 10


@pytest.mark.parametrize("options", [{"amsgrad": True, "weight_decay": 0.3}, {"maximize": True, "betas": (0.5, 0.9)}])
def test_the_update_in_the_program_is_adams(options, replays):
    class Model(Net):
        def configure_optimizers(self):
            groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "eps": 0.1}]
            optimizer = torch.optim.Adam(groups, **options)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=11)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    compare(Model, tolerance=1e-5)
    assert len(replays) == 10


def closure():
    value = 1.0

    def change(module):
        nonlocal value
        value = level(module)

    return lambda *_: value, change


def imported():
    from tests.support import zoo as again

    return again.scale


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
    "closure": closure(),
    "epoch": (lambda self, _: level(self),),
    "trainer": (lambda self, _: 1 + self.trainer.fit_loop.epoch_progress.current.completed,),
    "rate": (lambda self, _: 10 * self.optimizers().param_groups[0]["lr"],),
    "scheduler": (lambda self, _: 10 * self.lr_schedulers().get_last_lr()[0],),
    "mode": (lambda self, _: 1 + self.head.training, lambda self: self.head.train(self.current_epoch == 0)),
    "frozen": (lambda *_: 1, lambda self: self.head.requires_grad_(self.current_epoch == 0)),
    "hook": (lambda *_: 1, lambda self: self.head.register_forward_hook(lambda layer, args, output: 2 * output)),
}


@pytest.mark.parametrize("name", RARE_CHANGES)
def test_a_rare_change_is_recorded_again(name, replays, lines):
    CONFIG.scale, os.environ["SCALE"] = 1.0, "1"
    compare(scaled(*RARE_CHANGES[name]))
    assert len(replays) == 10 and not handovers(lines)


def test_a_change_between_two_steps_is_followed(replays):
    def change(trainer, module, batch, batch_idx):
        SETTINGS.scale = 1.0 + (batch_idx > 2)

    compare(scaled(lambda *_: SETTINGS.scale), callbacks=[LambdaCallback(on_train_batch_start=change)])
    assert len(replays) == 10


def caught(self, batch_idx):
    try:
        return 1 + batch_idx
    except Exception:
        return 1


FREQUENT_CHANGES = {
    "reads batch_idx": lambda self, batch_idx: 1 + (batch_idx == 3),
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


@pytest.mark.parametrize("why", FREQUENT_CHANGES)
def test_what_a_replay_cannot_follow_hands_over_in_one_line(why, lines):
    compare(scaled(FREQUENT_CHANGES[why]))
    assert [why in line for line in handovers(lines)] == [True]


def test_a_side_effect_happens_once_in_every_step():
    def note(self, _):
        if self.trainer.is_global_zero:
            CALLS.append(None)
        return 1

    CALLS.clear()
    fitted(built(scaled(note)), "compiled")
    assert len(CALLS) == 10


def test_a_direct_call_of_the_logger_is_not_dropped(tmp_path):
    def note(self, _):
        self.logger.log_metrics({"noted": 1.0}, step=0)
        return 1

    logger = CSVLogger(tmp_path)
    fitted(built(scaled(note)), "compiled", logger=logger)
    with open(logger.experiment.metrics_file_path) as file:
        assert sum(bool(row["noted"]) for row in csv.DictReader(file)) == 10


def test_a_branch_on_values_that_turns_leaves_no_trace_of_its_replay(replays):
    class Model(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.loss(batch) if self.steps < 7 else self.loss(batch) + self.head.weight.square().sum()

    compare(Model)
    assert len(replays) == 10


@pytest.mark.parametrize("kind", [Counted, scaled(FREQUENT_CHANGES["keeps changing"])], ids=["replayed", "handed over"])
def test_a_resume_is_exact(kind, tmp_path, replays):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    whole = fitted(built(kind), "compiled", callbacks=[saver], enable_checkpointing=True)
    replays.clear()
    assert_same(fitted(built(kind), "compiled", ckpt_path=tmp_path / "step=6.ckpt")[0], whole[0])
    assert len(replays) == (4 if kind is Counted else 0), "Inductor would round the two paths differently"


def on_a_rank():
    program.compiled = lambda graph, cuda: graph.forward
    swarm = SwarmModule(built(Counted), 3, execution="compiled", seed=0, every_n_steps=4)
    ranks.trainer(max_epochs=1).fit(swarm, loader(shuffle=True), val_loader())
    assert program._PROGRAMS
    return {index: dict(state) for index, state in particles(swarm).items()}


def test_two_ranks_draw_what_one_draws():
    first, second = ranks.succeeding(2, on_a_rank)
    assert_same(first | second, on_a_rank(), exact=False)


def test_a_model_that_must_loop_is_refused():
    with pytest.raises(RuntimeError, match=r"execution='compiled' cannot run .* reads a tensor's value"):
        fitted(built(zoo.Item), "compiled")


def test_a_missing_compiler_is_named_before_training(replays):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        fitted(built(Net), "compiled")
    assert not replays and tracing.missing_compiler(torch.device("cpu")) is None


def test_the_private_names_behave_as_assumed():
    first, second = torch.zeros(2), torch.zeros(2)
    assert tracing.storage_id(first)[0] == tracing.storage_id(first[1:])[0] != tracing.storage_id(second)[0]
    assert [each is first for each in tracing.written_arguments(torch.ops.aten.add_.Tensor, (first, second), {})] == [1]
    assert tracing.traced(lambda x: x.add_(1), [first])(second).tolist() == [1, 1] and not first.any()
    assert tracing.READ_SCALAR(nn.Parameter(second)[0]) == 1 and callable(torch._dynamo.mark_static_address)
