"""Teams together with the rest of a fit: architectures, species, faults, and fits that begin again."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_particles import PSO, Halving, LogUniform, SwarmModule, SwarmMonitor
from tests.support import ranks
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, val_loader, val_loss
from tests.support.tunable import Usual

RATE = {"learning_rate": LogUniform(1e-2, 1e-1)}


def fit(swarm, resume=None, **options):
    run = ranks.trainer(**options)
    run.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    return run


def teams_of(swarm):
    """The indices of the particles that are one model."""
    found = {}
    for index, state in particles(swarm).items():
        found.setdefault(repr(state["head.weight"].tolist()), []).append(index)
    return list(found.values())


SWARMS = {
    "architectures": lambda: (built(Usual), 9, {"search": RATE | {"hidden": [1, 2, 32]}}),
    "architectures of given teams": lambda: (
        built(Usual),
        8,
        {"search": RATE | {"hidden": [1, 32]}, "team_size": 2, "rule": PSO()},
    ),
    # One rank has no particle of the last species.
    "species": lambda: (
        {"plain": built(Net), "noisy": built(Noisy), "lone": built(Net, 3)},
        {"plain": 5, "noisy": 2, "lone": 1},
        {"rule": {"plain": "auto", "noisy": Halving(), "lone": "auto"}},
    ),
    "islands within a rank": lambda: (built(Usual), 6, {"search": RATE, "islands": 2}),
}


def outcomes(resumed=False):
    found = {}
    for name, make in SWARMS.items():
        model, count, arguments = make()
        swarm = SwarmModule(model, count, every_n_steps=2, execution="loop", seed=0, **arguments)
        saver = [] if resumed else [ModelCheckpoint(name, "{step}", every_n_train_steps=8)]
        options = {"callbacks": [SwarmMonitor(), *saver], "enable_checkpointing": not resumed}
        fit(swarm, f"{name}/step=8.ckpt" if resumed else None, max_steps=11, **options)
        assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)
        found[name] = particles(swarm), swarm.results, swarm.best_schedule
    return found


def test_architectures_species_and_islands_with_teams_resume_exactly_on_other_ranks(lines):
    """One rank resumes what two saved, at the step after which the architectures are compared."""
    on_two = ranks.succeeding(2, outcomes)
    whole = {name: (own | on_two[1][name][0], *rest) for name, (own, *rest) in on_two[0].items()}
    assert_same(outcomes(resumed=True), whole)
    assert sum("go to the architectures that lead" in line for line in lines) >= 2


def test_each_species_forms_teams_of_its_own():
    model, count, arguments = SWARMS["species"]()
    fit(swarm := SwarmModule(model, count, every_n_steps=2, seed=0, **arguments), max_steps=3)
    assert teams_of(swarm) == [[0, 1, 2], [3, 4], [5, 6], [7]]


def test_the_swarm_moves_a_parameter_without_gradient_once_for_each_team():
    class Offset(Net):
        def __init__(self):
            super().__init__()
            self.offset = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def fitness(module, batch):
        return (module.offset - 0.7).abs().sum()

    options = {"param_config": {"offset": {"bounds": (-1, 1)}}, "fitness": fitness, "every_n_steps": 1, "seed": 0}
    fit(swarm := SwarmModule(built(Offset), 12, team_size=2, **options), max_steps=15)
    offsets = [float(state["offset"]) for state in particles(swarm).values()]
    assert offsets[::2] == offsets[1::2] and len(set(offsets)) > 1
    assert float(swarm.best_module().offset) == pytest.approx(0.7, abs=0.02)


class Faulty(Net):
    """In these steps particle 0 raises, or has a loss of NaN."""

    def __init__(self, fault, steps):
        super().__init__()
        self.fault, self.steps = fault, steps

    def training_step(self, batch, batch_idx):
        if not (self.trainer.is_global_zero and self.global_step in self.steps):
            return self.loss(batch)
        if self.fault == "raises":
            raise OSError("a bad example")
        return self.loss(batch) * torch.nan


def with_faults(fault, team_size, steps, count=4, execution="loop", **options):
    swarm = SwarmModule(built(Faulty, fault, steps), count, team_size=team_size, every_n_steps=4, execution=execution)
    restarts = fit(swarm, **{"max_steps": 9} | options).callback_metrics["swarm/restarts"]
    assert val_loss(swarm.best_module()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    assert all(val_loss(swarm.particle(index)) < val_loss(built(Net)) for index in swarm.local_particles)
    return int(restarts)


@pytest.mark.parametrize("team_size", [2, 4], ids=["from the other team", "from its best"])
@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_team_restarts_after_a_fault_of_one_member(fault, team_size):
    assert with_faults(fault, team_size, [2]) == 1


def one_member_on_each_rank():
    return [with_faults(fault, 2, [2], count=2, execution="auto") for fault in ("raises", "nan")]


def test_a_team_across_ranks_does_too():
    assert ranks.succeeding(2, one_member_on_each_rank) == [[1, 1]] * 2


def test_a_team_that_restarts_within_an_accumulation_drops_its_gradients():
    class Once(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if self.trainer.is_global_zero and batch_idx == 2 else 1)

    swarm = SwarmModule(built(Once), 2, team_size=2, every_n_steps=9, execution="loop")
    fit(swarm, max_epochs=1, accumulate_grad_batches=2, val_check_interval=3)
    assert val_loss(swarm.particle(0)) < val_loss(built(Net))


@pytest.mark.parametrize(("fault", "error"), [("raises", OSError), ("nan", RuntimeError)])
def test_a_fault_that_keeps_killing_the_only_team_ends_the_fit(fault, error):
    with pytest.raises(error, match=r"a bad example|not finite"):
        with_faults(fault, 4, range(2, 9))


def test_a_member_has_its_teams_weights_and_its_own_attributes_during_and_after_a_fit():
    class Notes(Net):
        def on_train_batch_end(self, outputs, *_):
            self.last_loss = float(outputs["loss"])

    class Reads(L.Callback):
        def on_train_end(self, trainer, swarm):
            self.seen = members(swarm)

    def members(swarm):
        return [(each.head.weight.data, each.last_loss) for each in map(swarm.particle, range(2))]

    fit(swarm := SwarmModule(built(Notes), 2, team_size=2), max_steps=2, callbacks=[reads := Reads()])
    assert_same(reads.seen, members(swarm))
    assert torch.equal(reads.seen[0][0], reads.seen[1][0]) and reads.seen[0][1] != reads.seen[1][1]


def test_a_swarm_of_teams_trains_on_in_fewer_teams():
    def last_is_best(module, index):
        module.head.bias[0] += 3 - index

    swarm = SwarmModule(built(Net), 4, rule=None, every_n_steps=1, init=last_is_best)
    fit(swarm, max_steps=1).save_checkpoint("lone.ckpt")
    swarm = SwarmModule.load_from_checkpoint("lone.ckpt", model=Net(), team_size=2, init="perturb")
    fit(swarm, max_steps=1)
    assert teams_of(swarm) == [[0, 1], [2, 3]]


class Spare(Usual):
    """The start's noise in this parameter is taken back after the first step."""

    def __init__(self, learning_rate=0.02):
        super().__init__(learning_rate=learning_rate)
        self.spare = torch.nn.Linear(2, 2)


@pytest.mark.parametrize("how", ["noise taken back", "another fitness", "second fit"])
def test_a_rate_that_is_being_warmed_up_is_not_lowered_again_when_the_rule_begins_anew(how):
    def new_swarm(**options):
        particles = 4 if "islands" in options else 8  # four teams in an island would close in on a new rate
        return SwarmModule(built(Spare), particles, rule=Halving(), search=RATE, every_n_steps=4, seed=0, **options)

    class Stops(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    class Starts(L.Callback):
        def on_train_batch_start(self, trainer, swarm, *_):
            starts[:] = starts or [pytest.approx(row["learning_rate"]) for row in swarm.results]

    starts = []
    swarm, resume = new_swarm(islands=2) if how == "noise taken back" else new_swarm(), None
    if how != "noise taken back":
        fit(swarm, max_steps=17, callbacks=[Starts(), Stops()]).save_checkpoint("early.ckpt")
    if how == "another fitness":
        swarm, resume = new_swarm(fitness=lambda module, batch: module.loss(batch)), "early.ckpt"
    fit(swarm, resume, max_steps=17, callbacks=[Starts()])
    assert swarm.particle(0).hparams.learning_rate in starts
