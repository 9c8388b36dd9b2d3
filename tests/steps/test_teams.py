"""A team is one model: it ends where Lightning's `ddp` ends on the same batches, on any backend and any ranks."""

import os
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import PSO, LogUniform, SwarmModule, Uniform
from lightning_particles.steps import pooling
from tests.support import basics, ranks
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, tensors, val_loader

SIZE, STEPS = 3, 6


class Normed(Net):
    """BatchNorm, and SGD, under which a wrong scale of the gradient would show."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Tanh())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9, weight_decay=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class ReadsBuffer(Normed):
    """Its loss depends on a buffer that each batch changes, and DDP takes rank 0's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def training_step(self, batch, batch_idx):
        self.centre = 0.5 * self.centre + batch[0].mean(0)
        return self.loss([batch[0] - self.centre, batch[1]])


class EditsGradients(Normed):
    """Neither edit is linear, so each must see the mean."""

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad.tanh_().mul_(2)
        self.head.bias.grad.sign_().mul_(0.05)


class OwnUpdate(Normed):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        self.head.weight.data.mul_(0.95)


class Shrinks(Normed):
    """Each member runs the hook, and the team's weights must shrink once."""

    def on_train_batch_end(self, *_):
        self.head.weight.data.mul_(0.9)


class Unused(Normed):
    """Weight decay must not reach a parameter that has no gradient."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(2))


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 6, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table((x[:, 0] > 0).long()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


CASES = {
    "plain": (Normed, {}),
    "clipped and accumulated": (Normed, {"gradient_clip_val": 0.2, "accumulate_grad_batches": 2}),
    "buffer": (ReadsBuffer, {}),
    "gradient hook": (EditsGradients, {"gradient_clip_val": 0.3}),
    "own update": (OwnUpdate, {}),
    "batch hook": (Shrinks, {}),
    "unused": (Unused, {}),
    "sparse": (Sparse, {}),
}


def numbered():
    return DataLoader(TensorDataset(*tensors(48, 0), torch.arange(48)), 8, shuffle=True)


def members_batches():
    """The rows that each particle gets in each step. They depend on the seed and the index alone."""
    seen = []

    class Notes(Net):
        def training_step(self, batch, batch_idx):
            if self.training:
                seen.append(batch[2].tolist())
            return self.loss(batch)

    basics.trainer(max_epochs=1).fit(SwarmModule(Notes(), SIZE, rule=None, execution="loop", seed=0), numbered())
    return [seen[-SIZE * STEPS :][index::SIZE] for index in range(SIZE)]


def under_ddp(rows):
    x, y = tensors(48, 0)
    own, found = [(x[each], y[each]) for each in rows[int(os.environ["LOCAL_RANK"])]], {}
    for name, (kind, options) in CASES.items():
        strategy = DDPStrategy(timeout=timedelta(seconds=60), find_unused_parameters=True)
        trainer = basics.trainer(
            max_epochs=1, devices=SIZE, strategy=strategy, use_distributed_sampler=False, **options
        )
        trainer.fit(model := built(kind), DataLoader(own, batch_size=None))
        found[name] = dict(model.state_dict())
    return found


@pytest.fixture(scope="module")
def ddp():
    return ranks.succeeding(SIZE, under_ddp, members_batches())[0]


def as_team(name, **arguments):
    kind, options = CASES[name]
    swarm = SwarmModule(built(kind), SIZE, team_size=SIZE, seed=0, **arguments)
    ranks.trainer(max_epochs=1, **options).fit(swarm, numbered())
    return [dict(each) for each in particles(swarm).values()], swarm.vectorized


@pytest.mark.parametrize("arguments", [{}, {"execution": "loop"}, {"chunk_size": 2}], ids=["auto", "loop", "chunks"])
@pytest.mark.parametrize("name", CASES)
def test_a_team_on_one_rank_ends_where_ddp_does(name, arguments, ddp):
    members, vectorized = as_team(name, **arguments)
    assert_same(members, [ddp[name]] * SIZE, exact=False, tolerance=1e-5)
    assert vectorized == ("execution" not in arguments and name not in ("own update", "sparse"))


@pytest.mark.parametrize("name", ["clipped and accumulated", "buffer", "gradient hook"])
def test_a_compiled_team_does_too(name, ddp, without_inductor, lines):
    assert_same(as_team(name, execution="compiled")[0], [ddp[name]] * SIZE, exact=False, tolerance=1e-5)
    assert not [line for line in lines if "not compiled" in line]


def every_case():
    watched, watch = [], pooling.Buckets.watch
    pooling.Buckets.watch = lambda self, loss: watched.append(1) or watch(self, loss)
    return {name: as_team(name)[0] for name in CASES}, len(watched)


@pytest.mark.parametrize("size", [2, SIZE])
def test_a_team_across_ranks_does_too(size, ddp):
    for found, bucketed in ranks.succeeding(size, every_case):
        assert_same(found, {name: [ddp[name]] * len(found[name]) for name in CASES}, exact=False, tolerance=1e-5)
        assert bucketed == (len(CASES) * STEPS - STEPS // 2 if size == SIZE else 0)


def test_teams_join_although_the_model_saves_an_object_that_holds_a_result_of_its_step():
    class Saves(Net):
        def training_step(self, batch, batch_idx):
            self.latest = nn.Module()
            self.latest.loss = self.loss(batch)
            return self.latest.loss

        def on_save_checkpoint(self, checkpoint):
            checkpoint["latest"] = getattr(self, "latest", None)

    swarm = SwarmModule(built(Saves), 2, every_n_steps=1, search={"lr": LogUniform(1e-3, 0.1)})
    basics.trainer(max_steps=2).fit(swarm, numbered())
    assert swarm.particle(0).head.weight.equal(swarm.particle(1).head.weight)


def test_a_team_holds_one_set_of_weights_and_moments():
    class Counts(L.Callback):
        def on_train_end(self, trainer, swarm):
            swarm.particle(0)
            own = swarm._fit.groups[0].particles
            self.weights = {module.head.weight.data_ptr() for module in own.modules}
            self.moments = [bool(each.optimizers[0].state) for each in own.optimizations]

    basics.trainer(callbacks=[counts := Counts()]).fit(SwarmModule(built(Net), 4, team_size=2, rule=None), numbered())
    assert len(counts.weights) == 2 and counts.moments == [True, False, True, False]


# Six particles in teams of two or three straddle two, three or four ranks.
SWARMS = {
    "pso": {"team_size": 2, "rule": PSO()},
    "search": {"team_size": 2, "rule": PSO(), "search": {"lr": LogUniform(1e-3, 0.1), "body.3.p": Uniform(0, 0.4)}},
    "islands": {"team_size": 3, "islands": 2, "rule": PSO()},
    "shared": {"team_size": 2, "rule": PSO(), "param_config": {"head.*": {"operational": False, "clone": False}}},
    "halving": {"search": {"lr": LogUniform(1e-3, 0.1), "weight_decay": LogUniform(1e-4, 1)}},
    "other values": {"search": {"lr": LogUniform(1e-3, 0.1), "body.3.p": Uniform(0, 0.4)}},
    "no search": {},
}


class Saves(ModelCheckpoint):
    """Only at the steps from which a test resumes."""

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step in (2, 5, 7):
            super().on_train_batch_end(trainer, *args)


def fitted(name, execution, ckpt_path=None, saves=None):
    swarm = SwarmModule(built(Noisy), 6, seed=0, every_n_steps=2, execution=execution, **SWARMS[name])
    saver = [Saves(saves, name + "{step}", save_top_k=-1, train_time_interval=timedelta(0))] if saves else []
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "enable_checkpointing": bool(saves)}
    trainer = ranks.trainer(max_epochs=3, callbacks=saver, **options)
    trainer.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=ckpt_path)
    own = {index: dict(each) for index, each in particles(swarm).items()}
    return own, dict(swarm.best_module().state_dict()), swarm.best_fitness, swarm.best_schedule


def every_swarm(names, execution, saves=None):
    return {name: fitted(name, execution, saves=saves) for name in names}


def every_resume(names, execution, saves, step):
    return {name: fitted(name, execution, f"{saves}/{name}step={step}.ckpt") for name in names}


def joined(by_rank):
    return {
        name: ({index: state for each in by_rank for index, state in each[name][0].items()}, *by_rank[-1][name][1:])
        for name in by_rank[0]
    }


_USUAL = ["halving", "no search"]
_OTHERS = pytest.param([name for name in SWARMS if name not in _USUAL], marks=pytest.mark.long)


@pytest.mark.parametrize("names", [_USUAL, _OTHERS])
def test_looped_teams_have_the_same_bits_on_any_ranks_and_after_a_resume(tmp_path, names):
    alone = every_swarm(names, "loop")
    assert_same(joined(ranks.succeeding(4, every_swarm, names, "loop", tmp_path)), alone)
    assert_same(joined(ranks.succeeding(2, every_resume, names, "loop", tmp_path, 2)), alone)
    assert_same(every_resume(names, "loop", tmp_path, 7), alone)


@pytest.mark.parametrize("names", [_USUAL, _OTHERS])
def test_vectorized_teams_that_straddle_ranks_differ_by_rounding_and_resume_exactly(tmp_path, names):
    whole = joined(ranks.succeeding(2, every_swarm, names, "auto", tmp_path))
    assert_same(whole, every_swarm(names, "auto"), exact=False, tolerance=2e-3)
    assert_same(joined(ranks.succeeding(2, every_resume, names, "auto", tmp_path, 5)), whole)
