"""Weights mix within an island and never between islands; their bests form an ensemble."""

import copy
import pickle
from dataclasses import dataclass
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_particles import PSO, LogUniform, PullToBest, SwarmModule, SwarmRule
from lightning_particles.cli import main
from tests.support import ranks
from tests.support.basics import (
    Bowl,
    Net,
    assert_same,
    built,
    distance,
    loader,
    particles,
    tensors,
    trainer,
    val_loader,
    val_loss,
)
from tests.support.tunable import Starts, Usual, Weighted

INPUTS = tensors(5, 2)[0]


def fitted(model, count=8, fit=None, **options):
    swarm = SwarmModule(model, count, **{"islands": 4, "every_n_steps": 3, "seed": 0, **options})
    (fit or trainer()).fit(swarm, loader(shuffle=True), val_loader())
    return swarm


def test_each_island_restarts_from_and_moves_toward_its_own_best():
    starts = [1.5, 0.0, 4.5, torch.nan, 2.5, 8.0]
    options = {"fitness": distance, "gradient": False, "init": lambda module, index: module.x.fill_(starts[index])}
    swarm = SwarmModule(Bowl(1), 6, islands=2, rule=PullToBest(0.5), **options)
    trainer(max_steps=1).fit(swarm)
    assert [swarm.particle(index).x.item() for index in range(6)] == [1.5, 0.75, 3.0, 2.5, 2.5, 5.25]
    assert [member.x.item() for member in swarm.ensemble().members] == [1.5, 2.5]
    assert {row["particle"]: row["island"] for row in swarm.results} == dict(enumerate([0, 0, 0, 1, 1, 1]))


def test_a_rule_sees_the_scores_and_searched_values_of_the_other_islands():
    seen = []

    @dataclass(frozen=True)
    class Looks(SwarmRule):
        def move(self, swarm):
            seen.append((swarm.cost, swarm.searched, swarm.peers, swarm.settings))

    search = dict.fromkeys(("body_lr", "head_lr"), LogUniform(0.01, 1))
    fitted(built(Weighted), 5, trainer(max_steps=3), islands=2, rule=Looks(), search=search)
    assert len(seen) == 2
    for *_, peers, settings in seen:
        assert_same(peers, [own[:2] for own in seen])
        assert [len(cost) for cost, _ in peers] == [3, 2] and settings == {"lr": "body_lr", "lr#2": "head_lr"}


def pretrained():
    trainer().fit(model := Net(), loader())
    return model


class Wrapper(Net):
    def __init__(self, body):
        super().__init__()
        self.body = body


class SetsItsStart(Net):
    def on_fit_start(self):
        self.head.weight.data.copy_(torch.linspace(-1, 1, 21).view(3, 7))


def similarity(make, name):
    fitted(built(make), 4, trainer(max_steps=1, callbacks=[starts := Starts()]), islands=2)
    rows = torch.stack([starts.weights[index][name].flatten() for index in range(4)])
    return torch.corrcoef(rows)[[0, 2, 0], [1, 3, 2]].tolist()


@pytest.mark.parametrize("make", [Net, Usual, lambda: Wrapper(nn.Linear(6, 7))])
def test_islands_start_apart(make):
    *within, between = similarity(make, "head.weight")
    assert min(within) > 0.95 and between < 0.7


@pytest.mark.parametrize(
    "make", [pretrained, lambda: fitted(Net(), 2, islands=1).best_module(), SetsItsStart, lambda: copy.deepcopy(Net())]
)
def test_islands_keep_weights_that_the_user_trained_or_set(make):
    assert min(similarity(make, "head.weight")) > 0.95


def test_a_copy_of_a_larger_model_shows_whether_it_was_trained():
    class Wide(Net):
        def __init__(self):
            super().__init__(100)

    def copied(steps):
        trainer(max_steps=steps).fit(model := Wide(), loader())
        return copy.deepcopy(model)

    assert similarity(lambda: copied(0), "head.weight")[2] < 0.7 < similarity(lambda: copied(1), "head.weight")[2]


def test_islands_keep_the_weights_of_a_copy_that_only_their_distribution_gives_away():
    """A copy counts no writes, and smaller weights stay within the bound of PyTorch's usual start."""

    def shrunk():
        model = Net(width=100)
        with torch.no_grad():
            model.head.weight.mul_(0.1)
        return copy.deepcopy(model)

    assert min(similarity(shrunk, "head.weight")) > 0.95


def test_islands_keep_frozen_weights_and_start_apart_in_the_others():
    (model := built(Net)).body.requires_grad_(False).load_state_dict(Net().body.state_dict())
    members = fitted(model, fit=trainer(max_steps=1)).ensemble().members
    assert all(torch.equal(each.body[0].weight, model.body[0].weight) for each in members)
    assert (members[0].head.weight - members[1].head.weight).abs().max() > 0.3


def test_the_ensemble_averages_independent_plain_members():
    swarm = fitted(built(Net))
    ensemble = swarm.ensemble()
    assert swarm.vectorized and not ensemble.training and [type(each) for each in ensemble.members] == [Net] * 4
    bests = [min(row["fitness"] for row in swarm.results if row["island"] == island) for island in range(4)]
    assert [val_loss(each) for each in ensemble.members] == pytest.approx(sorted(bests), rel=1e-4)
    outputs = torch.stack([each(INPUTS) for each in ensemble.members])
    assert_same(pickle.loads(pickle.dumps(ensemble))(INPUTS), outputs.mean(0))
    assert_same(swarm.ensemble(combine=lambda each: torch.stack(each).amax(0))(INPUTS), outputs.amax(0))
    ensemble.members[0].head.weight.data.zero_()
    assert_same(swarm.best_module()(INPUTS), outputs[0])


def test_nested_outputs_are_averaged_and_others_are_sent_to_combine():
    class Nested(Net):
        def forward(self, x, labels=False):
            logits = super().forward(x.mul_(2))
            return logits.argsort() if labels else {"logits": logits, "more": (logits.exp(), None, "text")}

        def loss(self, batch):
            return nn.functional.cross_entropy(self(batch[0])["logits"], batch[1])

    ensemble = fitted(built(Nested), fit=trainer(max_steps=1)).ensemble()
    logits = torch.stack([each(INPUTS.clone())["logits"] for each in ensemble.members])
    assert_same(ensemble(INPUTS), {"logits": logits.mean(0), "more": (logits.exp().mean(0), None, "text")})
    with pytest.raises(TypeError, match=r"torch\.int64.*combine="):
        ensemble(INPUTS, labels=True)


def test_the_ensemble_comes_back_from_a_checkpoint_and_from_export():
    swarm = fitted(built(Usual), fit=(fit := trainer()), search={"dropout": [0.1, 0.2, 0.3], "hidden": [5, 9]})
    fit.save_checkpoint("swarm.ckpt", weights_only=True)
    loaded = SwarmModule.load_from_checkpoint("swarm.ckpt", model=Usual())
    assert_same(loaded.ensemble()(INPUTS), swarm.ensemble()(INPUTS))
    main(["export", "swarm.ckpt", "member.ckpt", "--ensemble"])
    for place, member in enumerate(swarm.ensemble().members):
        exported = Usual.load_from_checkpoint(f"member-{place}.ckpt").eval()
        assert_same([exported(INPUTS), dict(exported.hparams)], [member(INPUTS), dict(member.hparams)])


class Watches(L.Callback):
    def on_train_batch_end(self, trainer, swarm, *_):
        self.seen = [*getattr(self, "seen", []), (swarm.best_fitness, swarm.ensemble()(INPUTS))]


def outcome(path=None):
    """Of three islands on two ranks, one is split."""
    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    fit = ranks.trainer(enable_checkpointing=not path, callbacks=[watch := Watches(), *[saver] * (not path)])
    search = {"learning_rate": LogUniform(1e-3, 1e-1)}
    swarm = SwarmModule(built(Usual), 8, islands=3, every_n_steps=3, search=search, execution="loop", seed=0)
    fit.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=path)
    return [swarm.results, swarm.best_schedule, swarm.ensemble()(INPUTS), watch.seen[-6:]], particles(swarm)


def test_the_ranks_and_a_resume_change_nothing():
    on_two = ranks.succeeding(2, outcome)
    resumed = outcome("step=4.ckpt")
    whole = outcome()
    for common, own in (*on_two, resumed, *ranks.succeeding(3, outcome, "step=4.ckpt")):
        assert_same([common, own], [whole[0], {index: whole[1][index] for index in own}])


def traffic(islands):
    sent = []

    def counted(collective, size):
        return lambda *args, **kwargs: (collective(*args, **kwargs), sent.append(size(*args[:2])))[0]

    with (
        patch.object(dist, "all_reduce", counted(dist.all_reduce, lambda tensor, *_: tensor.nbytes)),
        patch.object(dist, "broadcast", counted(dist.broadcast, lambda tensor, *_: tensor.nbytes)),
        patch.object(dist, "all_gather_object", counted(dist.all_gather_object, lambda _, own: len(pickle.dumps(own)))),
    ):
        swarm = fitted(built(Net, 5000), 4, ranks.trainer(max_epochs=1), islands=islands, every_n_steps=1, rule=PSO())
    return sum(sent) / sum(each.nbytes for each in swarm.model.parameters()), swarm.ensemble()(INPUTS)


def test_islands_within_a_rank_send_no_weights_at_swarm_steps():
    (together, _), _ = ranks.succeeding(2, traffic, 1)
    (apart, first), (_, second) = ranks.succeeding(2, traffic, 2)
    assert apart < 2.5 < 20 < together, "in models; only the start takes any"
    assert_same(first, second)


@pytest.mark.parametrize(("islands", "message"), [(0, "islands=0 is too few"), (5, "islands=5 is more than particles")])
def test_a_bad_number_of_islands_is_refused(islands, message):
    with pytest.raises(ValueError, match=message):
        SwarmModule(Net(), 4, islands=islands)


def test_a_resume_with_other_islands_is_refused():
    fitted(built(Net), fit=(fit := trainer(max_steps=2)))
    fit.save_checkpoint("swarm.ckpt")
    with pytest.raises(ValueError, match="other islands than islands=2"):
        trainer().fit(SwarmModule(Net(), 8, islands=2), loader(), val_loader(), ckpt_path="swarm.ckpt")
