"""`save_distributed_checkpoint=True`, against ordinary checkpoints and fits that never stopped."""

import os
import pickle
import shutil
import signal
from contextlib import chdir
from datetime import timedelta
from itertools import count
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_particles import PSO, LogUniform, ParticleDDPStrategy, SwarmModule, cli, load_best
from lightning_particles.checkpoint import files, folders, parts, population
from lightning_particles.population.world import World
from tests.support import basics, ranks
from tests.support.basics import Noisy, assert_same, built, loader, particles, val_loader, val_loss

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_3_distributed.ckpt"
# The first layer is then large enough to be stored by itself.
WIDTH = 48
SWARMS = {
    "teams": {"particles": 4, "search": {"lr": LogUniform(5e-3, 5e-2)}},
    "islands": {"particles": 4, "islands": 2, "rule": PSO()},
}


def new_swarm(name="teams"):
    return SwarmModule(built(Noisy, WIDTH), **SWARMS[name], every_n_steps=2, execution="loop", seed=0)


def fit(swarm, steps, resume=None, distributed=True, callbacks=()):
    options = {"max_steps": steps, "callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    if "TEST_RANKS" in os.environ:
        strategy = ParticleDDPStrategy(timeout=timedelta(seconds=60), save_distributed_checkpoint=distributed)
        options |= {"strategy": strategy, "devices": int(os.environ["TEST_RANKS"])}
    trainer = basics.trainer(**options)
    trainer.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    return trainer


def outcome(name, resume=None):
    fit(swarm := new_swarm(name), 9, resume)
    return particles(swarm), swarm.best_fitness


def write_all():
    for name in SWARMS:
        trainer = fit(new_swarm(name), 5)
        trainer.save_checkpoint(f"{name}.ckpt")
        trainer.save_checkpoint(f"{name} weights.ckpt", weights_only=True)
        trainer.strategy.save_distributed_checkpoint = False
        trainer.save_checkpoint(f"{name} file.ckpt")
    for folder, last in (("copied", True), ("linked", "link")):
        keep = ModelCheckpoint(
            folder, "{step}", "step", mode="max", save_top_k=2, save_last=last, every_n_train_steps=1
        )
        fit(new_swarm(), 4, callbacks=[keep])
    with patch.object(parts, "write", side_effect=OSError("full") if trainer.global_rank else parts.write):
        trainer.strategy.save_distributed_checkpoint = True
        with pytest.raises(OSError if trainer.global_rank else RuntimeError, match="full"):
            trainer.save_checkpoint("islands.ckpt")
    with patch.object(parts, "read", wraps=parts.read) as read:
        resumed = outcome("islands", "islands.ckpt")
    return resumed, sorted(call.args[0].name for call in read.call_args_list)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("written")):
        return folder, ranks.succeeding(2, write_all)


@pytest.fixture
def written(two_ranks):
    shutil.copytree(two_ranks[0], ".", symlinks=True, dirs_exist_ok=True)


def part_files():
    return sorted(Path("teams.ckpt").glob("parts-*/*/*"))


@pytest.mark.parametrize("name", SWARMS)
def test_it_holds_what_a_file_holds_and_resumes_on_one_device(written, name):
    folder, file = (files.read(f"{name}{kind}.ckpt")["swarm"] for kind in ("", " file"))
    found, expected = (population.in_memory(population.read(each)) for each in (folder, file))
    assert_same([found["particles"], found["species"]], [expected["particles"], expected["species"]])
    assert folder["population"]["particles"] == {}
    assert_same(outcome(name, f"{name}.ckpt"), outcome(name))


def test_a_rank_reads_only_its_own_parts(two_ranks):
    whole, fitness = outcome("islands")
    (first, first_read), (second, second_read) = two_ranks[1]
    assert_same([first[0] | second[0], first[1], second[1]], [whole, fitness, fitness])
    assert first_read == ["particle-0", "particle-1"]
    assert second_read == ["memory-1-0", "particle-2", "particle-3"]


@pytest.mark.long
def test_it_resumes_on_more_ranks(written):
    whole, _ = outcome("teams")
    for own, _ in ranks.succeeding(3, outcome, "teams", "teams.ckpt"):
        assert_same(own, {index: whole[index] for index in own})


def test_the_best_needs_no_part_and_a_loaded_swarm_outlives_the_folder(written):
    swarm = SwarmModule.load_from_checkpoint("teams.ckpt", model=Noisy(WIDTH))
    shutil.rmtree(part_files()[0].parents[1])
    assert_same(particles(swarm), particles(SwarmModule.load_from_checkpoint("teams file.ckpt", model=Noisy(WIDTH))))
    cli.main(["export", "teams.ckpt", "plain.ckpt"])
    models = [load_best(path, Noisy(WIDTH)) for path in ("teams.ckpt", "teams weights.ckpt")]
    for model in (*models, Noisy.load_from_checkpoint("plain.ckpt", width=WIDTH)):
        assert val_loss(model.eval()) == pytest.approx(swarm.best_fitness, rel=1e-5)


@pytest.mark.parametrize("folder", ["copied", "linked"])
def test_model_checkpoint_keeps_the_top_and_the_last(written, folder):
    assert sorted(os.listdir(folder)) == ["last.ckpt", "step=3.ckpt", "step=4.ckpt"]
    assert len(os.listdir(f"{folder}/last.ckpt")) == 2, "the earlier parts are gone"
    assert files.read(f"{folder}/last.ckpt")["global_step"] == 4
    fit(
        swarm := new_swarm(),
        9,
        "last",
        callbacks=[ModelCheckpoint(folder, save_last=True, enable_version_counter=False)],
    )
    assert_same(particles(swarm), outcome("teams")[0])
    assert Path(folder, "last.ckpt").is_file(), "one device has replaced the folder"


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 100)], ids=["missing", "truncated"])
@pytest.mark.parametrize("place", [0, -1, None], ids=["metadata", "tensors", "common"])
def test_a_missing_or_truncated_part_is_named(written, harm, place):
    harm(path := Path("teams.ckpt", files.COMMON) if place is None else part_files()[place])
    with pytest.raises(ValueError, match=r"missing|truncated") as caught:
        outcome("teams", "teams.ckpt")
    assert all(name in str(caught.value) for name in path.parts)


def test_metadata_runs_no_code(written):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    path = part_files()[0]
    path.write_bytes(pickle.dumps(Trap()).ljust(path.stat().st_size))
    with pytest.raises(ValueError, match=f"{path.parent.name}.*mkdir"):
        SwarmModule.load_from_checkpoint("teams.ckpt", model=Noisy(WIDTH))
    assert not os.path.exists("ran")


def saved_until_killed(checkpoint, operations):
    """In a process that dies before that one of its operations on files."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    counter = count()

    def dying(function):
        def call(*args, **kwargs):
            if next(counter) == operations:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("fsync", "rename", "replace", "rmdir", "unlink"):
        setattr(os, name, dying(getattr(os, name)))
    try:
        folders.write(checkpoint, "teams.ckpt", World(0, 1, torch.device("cpu")))
    except BaseException:
        Path("failed").touch()
    os._exit(0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_moment_leaves_the_earlier_checkpoint_or_the_new_one(written):
    def content():
        checkpoint = files.read("teams.ckpt")
        return checkpoint["global_step"], population.in_memory(population.read(checkpoint["swarm"]))["particles"]

    new = files.read("teams file.ckpt") | {"global_step": 6}
    new["swarm"]["population"]["particles"][0]["tensors"]["body.0.weight"] += 1
    expected, steps = {5: content()[1], 6: new["swarm"]["population"]["particles"]}, []
    for operations in count():
        finished = saved_until_killed(new, operations)
        step, found = content()
        assert_same(found, expected[step])
        steps.append(step)
        if finished or steps[-3:] == [6] * 3:
            break
    assert steps.count(5) > 8 and steps[-1] == 6 and not os.path.exists("failed")


def test_many_particles_share_a_part():
    swarm = SwarmModule(built(basics.Net), 70, rule=PSO(), seed=0)
    fit(swarm, 1).save_checkpoint("file.ckpt")
    checkpoint = files.read("file.ckpt")
    world = World(0, 1, torch.device("cpu"))
    checkpoint["swarm"]["population"] = population.stored(population.read(checkpoint["swarm"]), world, distributed=True)
    folders.write(checkpoint, "file.ckpt", world)
    assert len(list(Path("file.ckpt").glob("parts-*/*"))) == 1
    loaded = SwarmModule.load_from_checkpoint("file.ckpt", model=basics.Net())
    assert_same(loaded.particle(69).state_dict(), swarm.particle(69).state_dict())


def test_a_folder_of_other_files_is_not_replaced():
    Path("photos").mkdir()
    Path("photos/cat.jpg").touch()
    with pytest.raises(IsADirectoryError, match="photos"):
        folders.write({}, "photos", World(0, 1, torch.device("cpu")))
    with pytest.raises(IsADirectoryError, match="photos"):
        files.SafeCheckpointIO().save_checkpoint({}, "photos")
    assert os.listdir("photos") == ["cat.jpg"]


def refusals():
    messages = []
    for options in ({"plugins": [AsyncCheckpointIO()]}, {"callbacks": [ModelCheckpoint("memory://folder")]}):
        strategy = ParticleDDPStrategy(save_distributed_checkpoint=True)
        trainer = basics.trainer(strategy=strategy, devices=1, enable_checkpointing=True, **options)
        with pytest.raises(ValueError, match="save_distributed_checkpoint=True") as caught:
            trainer.fit(new_swarm(), loader())
        messages.append((trainer.global_step, str(caught.value)))
    return messages


def test_what_cannot_be_saved_is_refused_before_training():
    [[(first_step, plugin), (second_step, remote)]] = ranks.succeeding(1, refusals)
    assert first_step == second_step == 0 and "AsyncCheckpointIO" in plugin and "memory://folder" in remote
    with pytest.raises(TypeError, match="True or False"):
        L.Trainer(strategy=ParticleDDPStrategy(save_distributed_checkpoint="yes"))


def test_the_fixture_opens_whole_and_resumes():
    """Two ranks wrote it with `fit(new_swarm(), 3)`, which left two teams. Never write it again."""
    swarm = SwarmModule.load_from_checkpoint(FIXTURE, model=Noisy(WIDTH))
    assert val_loss(load_best(FIXTURE, Noisy(WIDTH)).eval()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    weights = [swarm.particle(index).body[0].weight for index in range(4)]
    assert [torch.equal(weights[0], each) for each in weights] == [True, True, False, False]
    fit(new_swarm(), 5, FIXTURE).save_checkpoint("later.ckpt")
    later = torch.load("later.ckpt", weights_only=True)["swarm"]["population"]["particles"]
    assert later[0]["optimizers"][0]["state"][0]["step"] == 5
    assert [each.get("team") for each in later.values()] == [None, 0, 0, 0]
