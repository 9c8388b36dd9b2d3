"""One contract for every rule that the package exports, and moves worked by hand."""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_particles import (
    PBT,
    PSO,
    Halving,
    LogUniform,
    PullToBest,
    PullToMean,
    Schedule,
    SwarmModule,
    SwarmRule,
    Uniform,
    rules,
)
from lightning_particles.fit.pruning import losers
from lightning_particles.fit.report import SwarmObserver
from lightning_particles.fit.result import Bests, IslandResult
from lightning_particles.rules import Candidate, SwarmView, targets
from tests.support.basics import Bowl, Noisy, assert_same, built, distance, loader, particles, val_loader, val_loss
from tests.support.ranks import succeeding, trainer

KINDS = [kind for kind in vars(rules).values() if inspect.isclass(kind) and SwarmRule in kind.__mro__[1:]]
RULES = [*(kind() for kind in KINDS), PSO.classic(inertia=Schedule(0.9, 0.4, steps=3)), Halving(teams=3)]
EVERY_RULE = pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)


class Mixed(Noisy):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + self.offset


class Moves(SwarmObserver):
    """Keeps the tensors before and after each move."""

    def __init__(self):
        self.before, self.after = [], []

    def on_before_move(self, trainer, species):
        self.before.append(
            {
                name: stack.clone()
                for name, stack in trainer.lightning_module._fit.groups[0].particles.storage.stacked.items()
            }
        )

    def on_after_move(self, trainer, species):
        self.after.append(
            {
                name: stack.clone()
                for name, stack in trainer.lightning_module._fit.groups[0].particles.storage.stacked.items()
            }
        )


def swarm_with(rule, **options):
    configs = {
        "offset": {"bounds": (-0.2, 0.3)},
        "head.weight": {"bounds": (-0.4, 0.4)},
        "head.bias": {"operational": False},
    }
    options |= {"search": {"lr": LogUniform(5e-3, 5e-2)}, "param_config": configs, "execution": "loop", "seed": 0}
    return SwarmModule(built(Mixed), 5, rule=rule, every_n_steps=2, **options)


def run(rule, resume=None, **options):
    swarm, fit = swarm_with(rule), trainer(**options)
    fit.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    return particles(swarm), swarm.best_fitness


@EVERY_RULE
def test_a_rule_respects_configs_and_bounds(rule):
    moves = Moves()
    run(rule, callbacks=[moves])
    assert len(moves.after) == 5
    for before, after in zip(moves.before, moves.after, strict=True):
        # Halving moves weights once its teams have joined, if more than one is left.
        moves_weights = not isinstance(rule, Halving) or 1 < len(before["offset"]) <= rule.teams
        assert torch.equal(before["body.0.weight"], after["body.0.weight"]) != moves_weights
        assert torch.equal(before["offset"], after["offset"]) == (len(before["offset"]) == 1)
        # PBT replaces whole particles, so a row may become another's, but it is never computed.
        assert all(any(torch.equal(row, old) for old in before["head.bias"]) for row in after["head.bias"])
        assert isinstance(rule, PBT) or torch.equal(before["head.bias"], after["head.bias"])
        for state in (before, after):
            assert state["offset"].min() >= -0.2 and state["offset"].max() <= 0.3
            assert state["head.weight"].abs().max() <= 0.4


@EVERY_RULE
def test_a_rule_survives_nan(rule):
    swarm = swarm_with(rule, init=lambda module, index: module.head.weight.mul_(torch.nan if index in (0, 3) else 1))
    fit = trainer()
    fit.fit(swarm, loader(shuffle=True), val_loader())
    assert fit.callback_metrics["swarm/restarts"] == 2
    assert all(tensor.isfinite().all() for state in particles(swarm).values() for tensor in state.values())
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)


@EVERY_RULE
def test_a_rule_gives_the_same_on_two_ranks_and_after_a_resume(rule):
    expected = run(rule)
    (first, fitness), (second, _) = succeeding(2, run, rule)
    assert_same((first | second, fitness), expected)
    run(rule, max_steps=7)
    assert_same(run(rule, "last.ckpt"), expected)


def positions_after(rule, starts, steps, monkeypatch, fitness=distance):
    """Every draw is 0.5 for the pull to the personal best, and 0.25 for the pull to the global one."""

    def fixed(self, purpose, shape=(), rows=slice(None)):
        return torch.tensor([0.5, 0.25]).view(1, 2, 1).expand(len(range(len(starts))[rows]), *shape)

    monkeypatch.setattr(SwarmView, "uniform", fixed)
    swarm = SwarmModule(
        Bowl(1),
        len(starts),
        rule=rule,
        gradient=False,
        fitness=fitness,
        init=lambda module, i: module.x.fill_(starts[i]),
    )
    trainer(max_steps=steps).fit(swarm)
    return [float(state["x"]) for state in particles(swarm).values()]


def test_classic_pso_matches_a_case_worked_by_hand(monkeypatch):
    rule = PSO.classic(inertia=0.5, cognitive=1.0, social=12.0)
    # The optimum is 1.5, so the global best is 1. v = 12 * 0.25 * (1 - x) = 3, 0, -9.
    assert positions_after(rule, [0, 1, 4], 1, monkeypatch) == [3, 1, -5]
    # Neither improved (3 ties with 0), so their bests are 0 and 4.
    # v = 0.5 * 3 + 0.5 * (0 - 3) + 3 * (1 - 3) = -6, and v = 0.5 * -9 + 0.5 * (4 + 5) + 3 * (1 + 5) = 18.
    assert positions_after(rule, [0, 1, 4], 2, monkeypatch) == [-3, 1, 13]


def test_the_default_pso_matches_a_case_worked_by_hand(monkeypatch):
    class Slides(Bowl):
        def training_step(self, batch):
            return -self.x.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    monkeypatch.setattr(SwarmView, "uniform", lambda self, purpose, shape=(): torch.full((2, *shape), 0.5))
    swarm = SwarmModule(
        Slides(1),
        2,
        rule=PSO(inertia=0.5, social=1.0),
        every_n_steps=1,
        fitness=lambda module, batch: (module.x - 100).abs().sum(),
        init=lambda module, i: module.x.fill_(4 * i),
    )
    trainer(max_steps=2).fit(swarm, loader())
    # Step 1: x = 1, 5, and the mean went from 2 to 3. The median particle is the worse one, so the furthest proposal,
    # 3 + 1, is the global best. All drift by 1 to 2, 6; v = 0.5 * (4 - x) = 1, -1; x = 3, 5.
    # Step 2: x = 4, 6; the mean went from 4 to 5; momentum = 0.5 * 1 + 1; the global best is 6.5. All drift by 1.5 to
    # 5.5, 7.5, their personal bests. v = 0.5 * v + 0.5 * (6.5 - x) = 1, -1.
    assert [float(state["x"]) for state in particles(swarm).values()] == [6.5, 6.5]
    assert swarm.best_fitness == 93.5


def test_only_the_default_rule_adapts_to_a_search():
    def head(rule, **options):
        swarm = SwarmModule(built(Noisy), 6, rule=rule, every_n_steps=2, seed=0, **options)
        trainer(max_steps=6).fit(swarm, loader(shuffle=True), val_loader())
        return swarm.particle(0).head.weight

    search = {"lr": LogUniform(5e-3, 5e-2)}
    assert torch.equal(head(PSO()), head(PSO(momentum=0.5)))
    assert torch.equal(head(PSO(), search=search), head(PSO(momentum=0.7), search=search))
    assert not torch.equal(head(PSO(), search=search), head(PSO(momentum=0.5), search=search))
    assert torch.equal(head(PSO(social=0.2), search=search), head(PSO(social=0.2, momentum=0.5), search=search))


def search_target(*islands, aim=targets.target, **settings):
    """An island is a row of cost, rate, decay and dropout for each particle."""
    tables = [torch.tensor(rows).T for rows in islands]
    peers = [(table[0], dict(zip(("rate", "decay", "dropout"), table[1:], strict=True))) for table in tables]
    view = SimpleNamespace(cost=peers[0][0], searched=peers[0][1], peers=peers, settings=settings)
    return pytest.approx(aim(view).tolist(), abs=1e-5)


def test_a_search_follows_bold_values_that_keep_up_on_any_island():
    near = [[1, 0.1, 0.0, 0.4], [2, 0.3, 0.2, 0.5], [3, 0.9, 1.0, 0.6], [4, 0.8, 1.0, 0.5]]
    far = [[torch.inf, 1.0, 1.0, 0.0], [12, 0.6, 0.4, 0.5], [11, 0.2, 0.8, 0.5], [13, 0.7, 0.9, 0.5]]
    # The upper quartile of 0, 0.2, 0.4 and 0.8 is 0.5. The mean dropout is 0.5, and 0.475 in the fitter halves.
    assert search_target(near, far, lr="rate", weight_decay="decay") == [0.6, 0.5, 0.5 - 8 * 0.025]
    assert search_target(near, lr="rate", weight_decay="decay") == [0.3, 0.15, 0.5 - 8 * 0.05]
    assert search_target(near, **{"lr": "rate", "lr#2": "decay", "momentum": "dropout"}) == [0.3, 0.2, 0.45]
    assert search_target(near) == [0, 0, 0.5 - 8 * 0.05]
    assert search_target(near, far, aim=targets.boldest, lr="rate") == [0.6, 0.4, 0.5]
    assert search_target(far, near, aim=targets.boldest) == [0.1, 0.0, 0.4]


def test_islands_of_one_particle_are_ranked_against_each_other():
    islands = [[[cost, cost / 10, 0.5, 0.5]] for cost in (4, 1, 2, 3)]
    assert search_target(*islands, lr="rate") == [0.2, 0.5, 0.5]


@pytest.mark.parametrize("islands", [1, 4])
def test_a_search_reaches_a_value_near_the_end_of_its_range(islands):
    class Aims(Bowl):
        def __init__(self):
            super().__init__()
            self.goal = 0.5

        def training_step(self, batch):
            return (self.x - self.goal).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def fitness(module, batch):
        return (module.x - 0.9).square().sum()

    swarm = SwarmModule(
        Aims(), 16, islands=islands, every_n_steps=1, fitness=fitness, search={"goal": Uniform(0, 1)}, seed=0
    )
    trainer(max_steps=30, max_epochs=-1).fit(swarm, loader())
    goals = torch.tensor([row["goal"] for row in swarm.results])
    assert (goals - 0.9).abs().median() < 0.02


@pytest.mark.parametrize(
    ("rule", "size", "averaged"), [(PSO(), 2, 1), (PSO(), 4, 3), (PSO(), 10, 5), (PSO(social=0.2), 4, 2)]
)
def test_in_a_search_the_mean_leaves_out_the_worst(rule, size, averaged, monkeypatch):
    def watch(self, swarm):
        block = swarm.blocks[0]
        gaps.append(block.of(swarm.proposals[0]) - block.position[swarm.cost.argsort()[:averaged]].mean(0))

    monkeypatch.setattr(PSO, "move", watch)
    gaps, search = [], {"lr": LogUniform(5e-3, 5e-2)}
    swarm = SwarmModule(built(Noisy), size, rule=rule, every_n_steps=2, search=search, seed=0)
    trainer(max_steps=2).fit(swarm, loader(shuffle=True), val_loader())
    assert len(gaps) == 1 and gaps[0].abs().max() < 1e-6


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(PullToBest(0.25), [0.25, 1, 4]), (PullToMean(0.5), [1, 1.5, 3.5]), (PBT(mutation=0), [0, 1, 1])],
)
def test_the_simple_rules_match_cases_worked_by_hand(rule, expected, monkeypatch):
    monkeypatch.setattr(SwarmView, "uniform", lambda self, purpose, shape=(): torch.zeros(3, *shape))
    swarm = SwarmModule(
        Bowl(1), 3, rule=rule, gradient=False, fitness=distance, init=lambda module, i: module.x.fill_([0, 1, 5][i])
    )
    trainer(max_steps=1).fit(swarm)
    assert [float(state["x"]) for state in particles(swarm).values()] == expected


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_swarm_steps_alone_need_no_optimizer_and_no_data(execution):
    swarm = SwarmModule(
        Bowl(),
        12,
        gradient=False,
        fitness=lambda module, batch: -distance(module, batch),
        mode="max",
        init="uniform",
        param_config={"x": {"bounds": (-5, 5)}},
        execution=execution,
        seed=0,
    )
    trainer(max_steps=40).fit(swarm)
    assert swarm.vectorized == (execution == "vectorized")
    assert_same(swarm.best_module().x.data, torch.tensor([1.5, 1.5]), exact=False, tolerance=5e-3)


@dataclass(frozen=True)
class Shrinks(SwarmRule):
    def move(self, swarm):
        for block in swarm.blocks:
            block.position.mul_(block.config.tags.get("shrink", 1))


def test_a_users_rule_reads_the_users_tags():
    swarm = SwarmModule(
        built(Noisy), 2, rule=Shrinks(), gradient=False, init="copy", param_config={"*.bias": {"shrink": 0.5}}
    )
    trainer(max_steps=2).fit(swarm, loader(), val_loader())
    start = built(Noisy)
    assert_same([swarm.particle(1).head.bias, swarm.particle(1).head.weight], [start.head.bias / 4, start.head.weight])


@pytest.mark.parametrize(
    "make",
    [lambda: PSO(inertia=2), lambda: PSO(social="1"), lambda: PullToBest(Schedule(0, 3, 5)), lambda: PSO(explore=(1,))],
)
def test_a_bad_coefficient_is_named(make):
    with pytest.raises((TypeError, ValueError), match=r"(inertia|social|strength|explore) must be"):
        make()


def wide_run(rule):
    swarm = SwarmModule(built(Noisy, 3001), 3, rule=rule, every_n_steps=2, execution="loop", seed=0)
    trainer(max_steps=6).fit(swarm, loader(shuffle=True), val_loader())
    return particles(swarm)


@pytest.mark.parametrize("rule", [PSO(), PSO.classic()], ids=["default", "classic"])
def test_tensors_wide_enough_for_tiles_of_one_row_move_alike_on_two_ranks(rule):
    first, second = succeeding(2, wide_run, rule)
    assert_same(first | second, wide_run(rule))


def test_a_move_across_several_tiles_is_the_textbook_formula():
    moves, size = Moves(), 2**17 + 99
    swarm = SwarmModule(Bowl(size), 3, rule=PSO.classic(social=1.0), gradient=False, fitness=distance, seed=0)
    trainer(max_steps=1, callbacks=[moves]).fit(swarm)
    before, after = moves.before[0]["x"], moves.after[0]["x"]
    gaps = before[(before - 1.5).square().sum(1).argmin()] - before
    draws = ((after - before) / gaps)[gaps.abs() > 0.01]
    assert draws.min() > -1e-4 and draws.max() < 1 and draws.mean() == pytest.approx(0.5, abs=0.01)
    assert (after[:, -99:] != before[:, -99:]).sum() > 190


def test_batch_hooks_run_without_gradient_steps():
    class Counts(Bowl):
        batches = 0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.batches += 1

    swarm = SwarmModule(Counts(), 2, gradient=False, fitness=distance)
    trainer(max_steps=3).fit(swarm)
    assert swarm.particle(1).batches == 3


def missed(module, batch):
    return (module.x < 6).any().float()


def plateau_run(rule, bounds, steps=60, resume=None):
    configs = {"x": {"bounds": bounds}} if bounds else None
    swarm, fit = (
        SwarmModule(Bowl(), 12, rule=rule, gradient=False, fitness=missed, param_config=configs, seed=0),
        trainer(max_steps=steps),
    )
    fit.fit(swarm, ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    return particles(swarm), swarm.best_fitness


@pytest.mark.parametrize("bounds", [(-2, 8), (0, torch.inf), None])
@pytest.mark.parametrize("rule", [PSO(), PSO.classic(), PBT()], ids=["default", "classic", "PBT"])
def test_a_swarm_without_gradients_leaves_a_plateau(rule, bounds):
    assert plateau_run(rule, bounds)[1] == 0


def test_a_plateau_is_explored_alike_on_two_ranks_and_after_a_resume():
    expected = plateau_run(PSO(), None, 9)
    (first, fitness), (second, _) = succeeding(2, plateau_run, PSO(), None, 9)
    assert_same((first | second, fitness), expected)
    plateau_run(PSO(), None, 5)
    assert_same(plateau_run(PSO(), None, 9, "last.ckpt"), expected)


def test_exploring_leaves_a_padding_row():
    model = Bowl()
    model.table = nn.Embedding(3, 2, padding_idx=1)
    swarm = SwarmModule(model, 4, gradient=False, fitness=missed, seed=0)
    trainer(max_steps=3).fit(swarm)
    assert not any(state["table.weight"][1].any() for state in particles(swarm).values())


@pytest.mark.parametrize("rule", [PullToBest(), PullToMean()])
def test_a_rule_that_only_pulls_says_once_that_it_is_on_a_plateau(rule):
    with pytest.warns(UserWarning, match="cannot leave such a plateau") as caught:
        plateau_run(rule, None, 5)
    assert sum("plateau" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    ("mark", "cost", "leaving"), [(1.3, 1.2, ["late"]), (1.6, 1.2, []), (torch.inf, torch.inf, ["late"])]
)
def test_an_architecture_that_is_overtaking_a_stalled_leader_stays(mark, cost, leaving):
    def island(name, earlier_cost, cost):
        bests = Bests(Candidate({}, "particle", cost))
        result = IslandResult(name, "model", 0, name, 1, bests, compared_cost=earlier_cost, compared_at=2)
        return SimpleNamespace(result=result, moves=4, rule=PSO())

    assert losers([island("stalled", 1.0, 1.0), island("late", mark, cost)]) == leaving
