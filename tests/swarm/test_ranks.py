"""particle_ddp in real processes. The number of ranks must not matter."""

import os
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_particles import LogUniform, SwarmModule
from tests.support import zoo
from tests.support.basics import Augmented, Net, Noisy, assert_same, built, loader, particles, val_loader, val_loss
from tests.support.processes import CONTEXT
from tests.support.ranks import on_ranks, succeeding, trainer


def outcome(swarm, fit):
    logs = dict(fit.callback_metrics)
    best = dict(swarm.best_module().state_dict())
    return {
        "particles": particles(swarm),
        "best": best,
        "fitness": swarm.best_fitness,
        "logs": logs,
        "path": swarm.vectorized,
    }


def assert_ranks_match(results, alone, exact):
    assert_same(
        {index: state for each in results for index, state in each["particles"].items()}, alone["particles"], exact
    )
    for result in results:
        assert_same(
            [result["best"], result["fitness"], result["logs"]],
            [results[0][key] for key in ("best", "fitness", "logs")],
        )
        assert_same(
            [result["best"], result["fitness"], result["path"]],
            [alone[key] for key in ("best", "fitness", "path")],
            exact,
        )
        assert_same(result["logs"], alone["logs"], exact=False)


def everything_random(execution, workers, **options):
    L.seed_everything(3, workers=True, verbose=False)
    swarm = SwarmModule(Noisy(), 5, every_n_steps=3, execution=execution, search={"lr": LogUniform(3e-3, 3e-2)})
    fit = trainer()
    fit.fit(swarm, DataLoader(Augmented(), 8, shuffle=True, num_workers=workers, **options), val_loader())
    return outcome(swarm, fit)


@pytest.mark.parametrize("execution", ["loop", "vectorized"])
@pytest.mark.parametrize(("size", "shards"), [(1, [5]), (2, [3, 2]), (3, [2, 2, 1])])
def test_any_number_of_ranks_gives_the_single_device_result(size, shards, execution):
    results = succeeding(size, everything_random, execution, size - 1)
    assert [len(each["particles"]) for each in results] == shards
    assert_ranks_match(results, everything_random(execution, 0), exact=execution == "loop")


def test_workers_that_get_the_data_by_pickle_give_the_same():
    assert_same(everything_random("loop", 2, multiprocessing_context=CONTEXT), everything_random("loop", 0))


def test_the_vectorized_path_gives_the_loops_result_with_dropout_and_own_batches():
    looped, vectorized = everything_random("loop", 0), everything_random("vectorized", 0)
    assert_same(vectorized | {"path": False}, looped, exact=False)


def zoo_member(name):
    swarm, fit = SwarmModule(built(zoo.ZOO[name]), 3, every_n_steps=4, seed=0), trainer()
    sampler = WeightedRandomSampler(torch.arange(1.0, 41), 40)
    fit.fit(swarm, loader(sampler=sampler), val_loader())
    # A rank that holds a single team can vectorize what two teams with different attributes could not.
    return outcome(swarm, fit) | {"path": None}


@pytest.mark.parametrize(
    "name",
    [
        "MetricObjects",
        "Collections",
        "DictAndNone",
        "TwoOptimizers",
        "CarriesState",
        "ScalesByOwnWeights",
        "TransfersBatches",
    ],
)
def test_metrics_hooks_and_state_work_on_uneven_shards(name):
    assert_ranks_match(succeeding(2, zoo_member, name), zoo_member(name), exact=False)


def several_species():
    models = {"narrow": built(Net, 3), "wide": built(zoo.MetricObjects), "noisy": built(Noisy)}
    swarm = SwarmModule(models, {"narrow": 1, "wide": 2, "noisy": 3}, every_n_steps=3, execution="loop", seed=0)
    fit = trainer()
    fit.fit(swarm, loader(shuffle=True), val_loader())
    return outcome(swarm, fit)


def test_species_are_balanced_and_a_rank_may_hold_none_of_one():
    results = succeeding(3, several_species)
    assert [list(each["particles"]) for each in results] == [[0, 3], [1, 4], [2, 5]]
    assert_ranks_match(results, several_species(), exact=True)


def best_on_rank_one():
    def spoil_all_but_the_last(module, index):
        module.head.bias[0] += 0 if index == 4 else 9

    class Storage(L.Callback):
        def on_train_end(self, trainer, swarm):
            self.rows = {len(stack) for each in swarm._fit.groups for stack in each.particles.storage.stacked.values()}

    torch.manual_seed(int(os.environ["LOCAL_RANK"]))  # an unseeded script builds another model on each rank
    swarm, storage = SwarmModule(Noisy(), 5, rule=None, init=spoil_all_but_the_last), Storage()
    fit = trainer(callbacks=[storage], max_epochs=1)
    fit.fit(swarm, loader(shuffle=True), val_loader())
    tested, predicted = fit.test(swarm, val_loader(), verbose=False), fit.predict(swarm, val_loader())
    measured = val_loss(swarm.best_module()) if fit.is_global_zero else None
    return outcome(swarm, fit) | {"rows": storage.rows, "measured": measured, "tested": tested, "predicted": predicted}


def test_each_rank_holds_its_shard_and_all_hold_the_best_from_rank_one():
    zero, one = succeeding(2, best_on_rank_one)
    assert (zero["rows"], list(zero["particles"]), one["rows"], list(one["particles"])) == ({3}, [0, 1, 2], {2}, [3, 4])
    assert_same(zero["best"], dict(one["particles"][4]))
    assert_same(
        [zero[key] for key in ("best", "tested", "predicted")], [one[key] for key in ("best", "tested", "predicted")]
    )
    assert zero["measured"] == pytest.approx(zero["fitness"], rel=1e-5) == zero["tested"][0]["test_loss"]
    assert sum(map(len, zero["predicted"])) == 20


def misuse(case):
    rank = int(os.environ["LOCAL_RANK"])
    model, train, validation, fit = (
        SwarmModule(built(Net), 1 if case == "too few" else 2),
        loader(),
        val_loader(),
        trainer(),
    )
    if case == "plain module":
        model = built(Net)
    elif case == "ddp":
        fit = L.Trainer(strategy="ddp", devices=2, accelerator="cpu", logger=False, max_epochs=1)
    elif case == "other batches":
        validation = loader(seed=rank)
    elif case == "sampler":
        train = loader(sampler=DistributedSampler(range(40), 2, rank))
    fit.fit(model, train, validation)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("too few", "particles=1 cannot be split over 2 ranks; use particles>=2 or fewer devices"),
        ("plain module", "wrap it as SwarmModule(model), or use strategy='ddp'"),
        ("ddp", "use Trainer(strategy='particle_ddp')"),
        ("other batches", "The ranks have different fitness batches"),
        ("sampler", "use shuffle=True in its place"),
    ],
)
def test_every_rank_names_the_cause_and_the_remedy(case, message):
    assert [message in str(result) for result in on_ranks(2, misuse, case)] == [True, True]


class Dies(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (float("nan") if self.global_step >= 4 else 1)


def all_die():
    swarm = SwarmModule(built(Dies), 3, every_n_steps=2)
    with pytest.raises(RuntimeError) as caught:
        trainer(callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True).fit(swarm, loader(), val_loader())
    return str(caught.value), swarm.best_fitness, val_loss(swarm.best_module())


def test_if_all_die_every_rank_stops_alike_and_the_best_remains():
    zero, one = succeeding(2, all_die)
    assert zero == one
    assert "All particles" in zero[0]
    assert zero[1] == pytest.approx(zero[2], rel=1e-5) and zero[1] < val_loss(built(Net))
    assert SwarmModule.load_from_checkpoint("on_exception.ckpt", model=Dies()).best_fitness == zero[1]


def one_rank_raises(failing):
    class Raises(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3 and trainer.global_rank == failing:
                raise ZeroDivisionError

    start = time.monotonic()
    try:
        callbacks = [Raises(), OnExceptionCheckpoint("."), ModelCheckpoint(".", every_n_train_steps=2)]
        trainer(callbacks=callbacks, enable_checkpointing=True).fit(SwarmModule(built(Net), 2), loader())
    except Exception as error:
        return type(error), time.monotonic() - start


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_raises_ends_the_others_though_its_process_lives(failing):
    results = succeeding(2, one_rank_raises, failing)
    assert results[failing][0] is ZeroDivisionError
    assert all(seconds < 45 for _, seconds in results), "only the group's timeout of 60 s ended it"
    assert sorted(name for name in os.listdir() if name.endswith(".ckpt")) == ["epoch=0-step=2.ckpt"]


def one_rank_asks_to_stop():
    class Stops(Net):
        def training_step(self, batch, batch_idx):
            if self.head.bias[0] > 5 and batch_idx == 2:
                self.trainer.should_stop = True
                self.log("only_here", 1.0)
            return self.loss(batch)

    fit = trainer()
    fit.fit(SwarmModule(built(Stops), 2, init=lambda module, index: module.head.bias.add_(9 * index)), loader())
    return fit.global_step, float(fit.callback_metrics["only_here"])


def test_one_particle_can_log_a_name_or_stop_the_fit_for_all():
    assert succeeding(2, one_rank_asks_to_stop) == [(3, 1.0), (3, 1.0)]
