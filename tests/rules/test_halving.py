"""`Halving`, and what `rule="auto"` picks."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_particles import PSO, Halving, LogUniform, ScheduleReplay, SwarmModule, Uniform
from tests.support.basics import (
    Manual,
    Net,
    Noisy,
    assert_same,
    built,
    loader,
    particles,
    trainer,
    val_loader,
    val_loss,
)

RATE = {"lr": LogUniform(1e-5, 0.1)}


def fitted(model, count, steps, callbacks=(), data=None, **arguments):
    swarm = SwarmModule(model, count, seed=0, **arguments)
    trainer(max_steps=steps, callbacks=list(callbacks)).fit(swarm, data or loader(shuffle=True), val_loader())
    return swarm


def team_sizes(swarm):
    weights = torch.stack([each["head.weight"] for each in particles(swarm).values()])
    return weights.unique_consecutive(dim=0, return_counts=True)[1].tolist()


class Slope(L.LightningModule):
    """The gradient is -1 on every batch, so under SGD the weight is the sum of the rates so far."""

    def __init__(self, lr=1.0, momentum=0.0):
        super().__init__()
        self.x, self.lr, self.momentum = nn.Parameter(torch.zeros(1)), lr, momentum

    def training_step(self, batch, batch_idx):
        return -self.x.sum()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", -self.x.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, self.momentum)


@pytest.mark.parametrize(
    ("count", "arguments", "expected"),
    [
        (8, {"rule": Halving()}, [[1] * 8, [2] * 4, [4] * 2, [8], [8]]),
        (6, {"rule": Halving()}, [[1] * 6, [2] * 3, [3] * 2, [6], [6]]),
        (8, {"rule": Halving(teams=3)}, [[1] * 8, [2] * 4, [3, 3, 2], [3, 3, 2], [3, 3, 2]]),
        (8, {"rule": Halving(), "team_size": 2, "islands": 2}, [[2] * 4, [4] * 2, [4] * 2, [4] * 2, [4] * 2]),
    ],
)
def test_the_teams_halve_at_each_swarm_step(count, arguments, expected):
    class Sizes(L.Callback):
        def on_train_batch_end(self, trainer, swarm, *_):
            if trainer.global_step % 2:
                found.append(team_sizes(swarm))

    found = []
    fitted(built(Net), count, 10, [Sizes()], every_n_steps=2, search=RATE, **arguments)
    assert found == expected


def test_the_best_rate_wins_and_the_schedule_holds_the_rates_that_acted():
    swarm = fitted(Slope(), 16, 48, search={"lr": LogUniform(1e-5, 1.0)})
    schedule, rate = swarm.best_schedule, swarm.best_hyperparameters["lr"]
    assert rate > 10 ** (-5 / 16), "it lies in the highest sixteenth of the range"
    rates = [next(values["lr"] for start, values in reversed(schedule) if start <= step) for step in range(48)]
    assert float(swarm.best_module().x) == pytest.approx(sum(rates), rel=1e-5)
    # Swarm steps come every five steps. The warm-up takes ten, and 16 teams have half the rate.
    assert [rates[step] / rate for step in (0, 4, 5, 10, 15, 20)] == pytest.approx(
        [0.1 / 2, 0.5 / 2, 0.6 / 8**0.25, 1 / 4**0.25, 1 / 2**0.25, 1], rel=1e-4
    )
    trainer(max_steps=48, callbacks=[ScheduleReplay(schedule)]).fit(plain := Slope(), loader())
    assert float(plain.x) == pytest.approx(sum(rates), rel=1e-5)


def test_the_last_two_of_four_rates_close_in():
    swarm = fitted(Slope(), 4, 48, search={"lr": LogUniform(1e-5, 0.1)})
    # They start at an eighth, three, five and seven eighths of the range.
    assert swarm.best_hyperparameters["lr"] == pytest.approx(1e-5 * 1e4 ** (6.5 / 8), rel=1e-4)


def test_a_model_with_its_own_warm_up_gets_no_second_one():
    class WarmsUp(Slope):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    swarm = fitted(WarmsUp(), 16, 48, search=RATE)
    assert swarm.best_schedule[0][1]["lr"] == pytest.approx(swarm.best_hyperparameters["lr"] / 2, rel=1e-4)


@pytest.mark.parametrize(("momentum", "rows", "memory"), [(0.0, 800, 500), (0.9, 800, 500), (0.0, 80, 250)])
def test_a_searched_decay_is_set_from_the_rate(momentum, rows, memory):
    search = {"lr": LogUniform(1e-3, 1e-2), "weight_decay": LogUniform(1e-9, 1e3)}
    values = fitted(Slope(momentum=momentum), 2, 24, search=search, data=loader(rows, shuffle=True)).results[-1]
    # Two particles go through the 100 batches in 50 steps, and the weights forget in ten such epochs.
    # Ten epochs of 80 rows would be too short.
    assert values["lr"] / (1 - momentum) * values["weight_decay"] == pytest.approx(1 / memory, rel=1e-4)


def test_a_value_that_is_not_searched_is_never_changed():
    assert float(fitted(Slope(lr=0.25), 4, 4, every_n_steps=100).particle(3).x) == 1.0


def test_a_moving_average_can_be_the_best():
    class Swings(Slope):
        """Each step jumps to the other side of the minimum at 1."""

        def training_step(self, batch, batch_idx):
            return (self.x - 1).square().sum()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

    swarm, average = fitted(Swings(), 2, 192, rule=Halving(), team_size=2, every_n_steps=1000), 2.0
    for step in range(2, 193):  # the horizon is a quarter of a twenty-fourth of the fit
        average += (2.0 * (step % 2) - average) / 2
    assert float(swarm.particle(0).x) == 0 and swarm.best_fitness <= (average - 1) ** 2 + 1e-6 < 0.2
    assert swarm.best_fitness == pytest.approx(float(swarm.best_module().x - 1) ** 2)


def test_without_a_search_two_teams_remain_and_pso_moves_them():
    class Moves(L.Callback):
        def on_train_batch_end(self, trainer, swarm, *_):
            self.before = particles(swarm)

    swarm = fitted(built(Net), 6, 12, [moves := Moves()], every_n_steps=12)
    assert team_sizes(swarm) == [3, 3]
    assert not swarm.particle(0).head.weight.equal(moves.before[0]["head.weight"])
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)


class TwoGradients(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        optimizer.step(closure=closure)


class Threshold(Net):
    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.zeros(1), requires_grad=False)


def test_pso_moves_a_parameter_without_a_gradient_while_the_teams_still_halve():
    class Starts(L.Callback):
        def on_train_batch_start(self, trainer, swarm, *_):
            self.values = {float(each["threshold"]) for each in particles(swarm).values()}

    config = {"threshold": {"operational": True, "bounds": (-1, 1)}}
    swarm = fitted(built(Threshold), 8, 1, [starts := Starts()], rule=Halving(), param_config=config)
    values = {float(each["threshold"]) for each in particles(swarm).values()}
    assert len(starts.values) == 8 and len(values) == 4 and len(values - starts.values) >= 3


@pytest.mark.parametrize(
    ("kind", "arguments", "why"),
    [
        (Net, {"batches": "shared"}, "the same batches"),
        (Net, {"data": loader()}, "the same batches"),
        (Net, {"gradient": False}, "no gradients"),
        (Net, {"init": "reset"}, "init"),
        (Net, {"param_config": {"head.*": {"operational": False}}}, "its own 'head.weight'"),
        (Threshold, {"param_config": {"threshold": {"operational": True}}}, "only the swarm moves 'threshold'"),
        (Manual, {}, "manual optimization"),
        (TwoGradients, {}, "more than one gradient"),
    ],
)
def test_where_pooling_is_of_no_use_auto_is_pso(kind, arguments, why, lines):
    auto = fitted(built(kind), 3, 4, every_n_steps=2, **arguments)
    (line,) = [each for each in lines if each.startswith("rule='auto'")]
    assert "is PSO()" in line and why in line
    assert_same(particles(auto), particles(fitted(built(kind), 3, 4, every_n_steps=2, rule=PSO(), **arguments)))


@pytest.mark.parametrize(
    ("search", "teams"), [(None, 2), (RATE, 1), (RATE | {"body.3.p": Uniform(0, 0.5)}, 2)], ids=["none", "rate", "more"]
)
def test_auto_says_how_many_teams_it_keeps(search, teams, lines):
    assert len(team_sizes(fitted(built(Noisy), 8, 7, every_n_steps=2, search=search))) == teams
    assert [f"is Halving(teams={teams})" in line for line in lines if line.startswith("rule='auto'")] == [True]


class StopsAtFirstHalving(L.Callback):
    def on_train_batch_start(self, trainer, swarm, *_):
        if swarm._fit.islands[0].moves:
            self.step = trainer.global_step
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (5, {"max_steps": 8}, 1),
        (5, {"max_steps": 1440}, 60),
        (5, {"max_steps": 100_000, "callbacks": [EarlyStopping("val_loss", patience=100)]}, 50),
        (4, {"max_steps": 480}, 40),
        (5, {"max_epochs": 1000}, 50),
        (5, {"max_epochs": -1}, 50),
    ],
)
def test_the_interval_follows_the_length_of_the_fit_where_that_is_known(count, options, expected):
    stop, swarm = StopsAtFirstHalving(), SwarmModule(Slope(), count, search=RATE)
    run = trainer(**options | {"callbacks": [stop, *options.get("callbacks", ())]})
    with pytest.raises(SystemExit):
        run.fit(swarm, loader(800, shuffle=True), val_loader())
    assert stop.step == expected


def test_a_resumed_fit_that_is_made_longer_keeps_its_rule_and_interval(tmp_path):
    def run(steps, **options):
        swarm = SwarmModule(built(Net), 4, search=RATE, seed=0)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True).fit(
            swarm, loader(shuffle=True), val_loader(), **options
        )
        return swarm.best_schedule

    short, longer = run(16), run(160, ckpt_path=tmp_path / "step=3.ckpt")
    assert longer == short


@pytest.mark.parametrize(
    ("model", "count", "arguments", "message"),
    [
        (Net, 6, {"team_size": 4}, "team_size=4 does not divide the 6 particles of 'model'"),
        (Net, 8, {"team_size": 8, "islands": 2}, "does not divide the 4 particles of each of the 2 islands"),
        (lambda: {"a": Net(), "b": Net()}, 2, {"team_size": 4}, "cannot span species"),
        (Net, 4, {"team_size": 0}, "team_size>=1"),
        (Net, 4, {"team_size": 2, "gradient": False}, "gradient=False has none"),
        (Net, 4, {"team_size": 4, "search": {"width": [4, 8]}}, "cannot span species, islands or architectures"),
        (Manual, 4, {"rule": Halving()}, "manual optimization"),
        (TwoGradients, 4, {"team_size": 2}, "more than one gradient"),
        (TwoGradients, 4, {"rule": Halving()}, "more than one gradient"),
    ],
)
def test_teams_that_cannot_be_are_refused_before_training(model, count, arguments, message):
    run = trainer()
    with pytest.raises(ValueError, match=message):
        run.fit(SwarmModule(model(), count, **arguments), loader(shuffle=True), val_loader())
    assert run.global_step == 0
