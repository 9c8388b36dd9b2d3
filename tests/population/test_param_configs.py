"""The five rows of the table of `operational`, `requires_grad` and `clone`, and several species in one fit."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch import nn

from lightning_particles import PSO, Particle, PullToBest, SwarmModule
from lightning_particles.fit.report import SwarmObserver
from lightning_particles.runtime.pytorch import is_batched
from tests.support.basics import Net, assert_same, built, loader, particles, val_loader, val_loss
from tests.support.ranks import succeeding, trainer

# name: requires_grad, config, moved by gradient steps, moved by swarm steps, stored once
ROWS = {
    "both": (True, {}, True, True, False),
    "swarm": (False, {"operational": True}, False, True, False),
    "gradient": (True, {"operational": False}, True, False, False),
    "shared": (True, {"operational": False, "clone": False}, True, False, True),
    "frozen_own": (False, {"operational": False, "clone": True}, False, False, False),
    "frozen": (False, {}, False, False, True),
}


class Rows(Net):
    def __init__(self):
        super().__init__()
        for name, (requires_grad, *_) in ROWS.items():
            self.register_parameter(name, nn.Parameter(torch.randn(3), requires_grad))

    def forward(self, x):
        return super().forward(x) + sum(getattr(self, name) for name in ROWS)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Watch(SwarmObserver):
    def __init__(self):
        self.moved = {"gradient": set(), "swarm": set()}

    def look(self, trainer, kind=None):
        modules = trainer.lightning_module._fit.groups[0].particles.modules
        now = {name: torch.stack([getattr(each, name).detach() for each in modules]) for name in ROWS}
        self.once = {name for name in ROWS if len({getattr(each, name).data_ptr() for each in modules}) == 1}
        if kind:
            self.moved[kind] |= {name for name in ROWS if not torch.equal(now[name], self.last[name])}
        self.last = now

    def on_swarm_start(self, trainer, species):
        self.look(trainer)

    def on_before_move(self, trainer, species):
        self.look(trainer, "gradient")

    def on_after_move(self, trainer, species):
        self.look(trainer, "swarm")


def watched(execution):
    configs = {name: row[1] for name, row in ROWS.items() if row[1]}
    swarm, watch = (
        SwarmModule(built(Rows), 5, every_n_steps=2, param_config=configs, execution=execution, seed=0),
        Watch(),
    )
    trainer(callbacks=[watch]).fit(swarm, loader(shuffle=True), val_loader())
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    return watch.moved, watch.once, particles(swarm)


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_each_row_is_moved_by_its_kind_of_step_on_one_rank_and_on_two(execution):
    alone, ranks = watched(execution), succeeding(2, watched, execution)
    for moved, once, _ in (alone, *ranks):
        for name, (_, _, *expected) in ROWS.items():
            assert [name in moved["gradient"], name in moved["swarm"], name in once] == expected, name
    assert_same(ranks[0][2] | ranks[1][2], alone[2], exact=execution == "loop")


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_a_shared_parameter_steps_on_the_mean_gradient_of_the_healthy_particles(execution):
    def spread(module, index):
        module.both.add_(torch.tensor([index, 0, torch.nan if index == 2 else 0]))

    swarm = SwarmModule(
        built(Rows), 3, rule=None, init=spread, param_config={"shared": ROWS["shared"][1]}, execution=execution
    )
    trainer(max_steps=1).fit(swarm, loader())
    gradients = []
    for index in range(2):
        plain = built(Rows)
        with torch.no_grad():
            spread(plain, index)
        gradients += torch.autograd.grad(plain.loss(next(iter(loader()))), plain.shared)
    assert_same(swarm.particle(0).shared, plain.shared - 0.1 * sum(gradients) / 2, exact=False, tolerance=1e-6)


def traffic(particle_count, backbone_width):
    sizes = []

    def counted(collective):
        return lambda tensor, *args, **kwargs: (sizes.append(tensor.nbytes), collective(tensor, *args, **kwargs))[1]

    torch.distributed.all_reduce = counted(torch.distributed.all_reduce)
    torch.distributed.broadcast = counted(torch.distributed.broadcast)
    model = built(Net, 2000)
    model.body = nn.Sequential(nn.Linear(6, backbone_width), nn.Linear(backbone_width, 2000)).requires_grad_(False)
    trainer(max_steps=4).fit(SwarmModule(model, particle_count, every_n_steps=4, seed=0), loader(), val_loader())
    return sum(size for size in sizes if size > 1000)


def test_a_frozen_backbone_never_travels_and_traffic_does_not_grow_with_the_population():
    head = 4 * (2000 * 3 + 3)
    small, large = (succeeding(2, traffic, *sizes)[0] for sizes in ((4, 1), (8, 50)))
    assert head < small == large < 2 * 7 * head, "a few copies at the start, and a few in the swarm step"


class Head(Particle):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 3)
        self.set_param_config(operational=False, name="linear.bias", kind="bias")

    def forward(self, x):
        return self.linear(x)


FEATURES_WERE_BATCHED = []


class OverBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.body.insert(1, nn.BatchNorm1d(7))
        self.body[1].running_mean.normal_()
        self.body.requires_grad_(False).eval()

    def forward(self, x):
        features = self.body(x)
        FEATURES_WERE_BATCHED.append(is_batched(features))
        return self.head(features)


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_a_frozen_backbone_runs_once_while_its_statistics_agree(shift):
    def run(execution):
        swarm = SwarmModule(
            built(OverBatchNorm),
            3,
            every_n_steps=4,
            init=lambda module, index: module.body[1].running_mean.add_(shift * (index == 2)),
            execution=execution,
            seed=0,
        )
        trainer().fit(swarm, loader(), val_loader())
        return particles(swarm), swarm.best_fitness

    FEATURES_WERE_BATCHED.clear()
    assert_same(run("vectorized"), run("loop"), exact=False)
    assert any(FEATURES_WERE_BATCHED) == bool(shift)


def test_configs_come_from_particle_submodules_methods_and_checkpoints_and_the_model_is_left_untouched():
    model = built(Net)
    model.head = Head()
    before = copy.deepcopy(model.state_dict())
    swarm = SwarmModule(model, 2)
    swarm.set_param_config(name="body", size="big")
    swarm.species["model"].apply_param_config(lambda i, config: setattr(config, "number", i))
    assert swarm.get_param_id(model.head.linear.bias) == swarm.get_param_id("head.linear.bias") == 3
    fit = trainer()
    fit.fit(swarm, loader())
    fit.save_checkpoint("last.ckpt")
    for each in (swarm, pickle.loads(pickle.dumps(swarm)), SwarmModule.load_from_checkpoint("last.ckpt", model=model)):
        configs = each.species["model"].configs
        assert repr(configs[3]) == "ParamConfig(operational=False, clone=True, kind='bias', number=3)"
        assert configs[0].tags == {"size": "big", "number": 0}
        assert_same(particles(each), particles(swarm))
    assert_same(dict(model.state_dict()), dict(before))
    model.head.apply_param_config(lambda _, config: before.update(config.tags))
    assert "number" not in before


def test_a_config_changed_in_a_fit_takes_effect_at_the_next_swarm_step_or_is_refused():
    class Edits(Watch):
        def on_train_start(self, trainer, swarm):
            swarm.set_param_config(name="both", operational=False)
            swarm.set_param_config(name="gradient", operational=True)
            with pytest.raises(RuntimeError, match=r"how 'frozen' is stored.*set it before fit"):
                swarm.set_param_config(name="frozen*", operational=True)
            assert not swarm.species["model"].configs[swarm.get_param_id("frozen_own")].operational

    edits = Edits()
    swarm = SwarmModule(
        built(Rows),
        3,
        every_n_steps=2,
        param_config={name: ROWS[name][1] for name in ("gradient", "shared", "frozen_own")},
    )
    trainer(callbacks=[edits]).fit(swarm, loader(shuffle=True))
    assert edits.moved["swarm"] == {"gradient"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda self: self.frozen.data.mul_(0.9), "changed 'frozen'"),
        (lambda self: self.frozen.requires_grad_(), "unfroze 'frozen'"),
    ],
)
def test_editing_a_frozen_parameter_needs_a_copy_for_each_particle(edit, message):
    class Teacher(Rows):
        def on_train_batch_start(self, batch, batch_idx):
            edit(self)

    with pytest.raises(RuntimeError, match=message + ".*'clone': True"):
        trainer().fit(SwarmModule(built(Teacher), 2), loader())
    swarm, plain = SwarmModule(built(Teacher), 2, rule=None, param_config={"frozen": {"clone": True}}), built(Teacher)
    for model in (swarm, plain):
        trainer().fit(model, loader())
    assert_same(swarm.particle(0).frozen.data, plain.frozen.data, exact=False)


def test_a_name_that_matches_nothing_is_refused_with_near_matches():
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        SwarmModule(built(Net), param_config={"haed": {"operational": False}})


def test_species_do_not_mix_and_the_best_names_its_own():
    def fit(models, counts, rule):
        swarm = SwarmModule(models, counts, rule=rule, every_n_steps=3, seed=0, execution="loop")
        trainer(callbacks=[L.pytorch.callbacks.LearningRateMonitor()], logger=L.pytorch.loggers.CSVLogger(".")).fit(
            swarm, loader(shuffle=True), val_loader()
        )
        return swarm

    both = fit(
        {"narrow": built(Net, 1), "wide": built(Net, 16)},
        {"narrow": 3, "wide": 2},
        {"narrow": PSO(), "wide": PullToBest()},
    )
    alone = fit({"narrow": built(Net, 1)}, 3, PSO())
    assert_same({index: particles(both)[index] for index in range(3)}, particles(alone))
    assert both.best_species == "wide" and both.best_module().head.in_features == 16
    assert (
        val_loss(both.best_module("narrow"))
        > val_loss(both.best_module())
        == pytest.approx(both.best_fitness, rel=1e-5)
    )


class LeavesOut(Net):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 0.02)


class FreezesLate(Net):
    def on_fit_start(self):
        self.body.requires_grad_(False)


@pytest.mark.parametrize("kind", [LeavesOut, FreezesLate])
def test_the_swarm_leaves_alone_what_the_model_froze_in_other_ways(kind):
    swarm = SwarmModule(built(kind), 3, every_n_steps=2)
    trainer().fit(swarm, loader(shuffle=True), val_loader())
    for module in (swarm.particle(2), swarm.best_module()):
        assert_same(module.body[0].weight.data, built(kind).body[0].weight.data)
        assert not torch.equal(module.head.weight, built(kind).head.weight)
