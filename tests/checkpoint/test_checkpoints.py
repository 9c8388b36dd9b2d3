"""Loading checkpoints: their own, old ones, and wrong ones."""

from pathlib import Path

import pytest
import torch

from lightning_particles import PSO, Halving, LogUniform, Schedule, SwarmModule, load_best
from lightning_particles.fit.settings import decode
from tests.support import zoo
from tests.support.basics import (
    Net,
    Noisy,
    assert_same,
    built,
    loader,
    particles,
    tensors,
    trainer,
    val_loader,
    val_loss,
)


def new_swarm(model=None, count=2, **options):
    options = {"rule": PSO(social=Schedule(0.3, 0.1, 5)), "search": {"lr": LogUniform(5e-3, 5e-2)}} | options
    return SwarmModule(model or built(Noisy, 3), count, every_n_steps=2, execution="loop", seed=0, **options)


def fit(swarm, resume=None, **options):
    run = trainer(**options)
    run.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    return run


@pytest.fixture
def saved():
    swarm = new_swarm()
    fit(swarm, max_steps=7).save_checkpoint("last.ckpt")
    return swarm


def test_load_from_checkpoint_and_load_best_give_the_result(saved):
    loaded = SwarmModule.load_from_checkpoint("last.ckpt", model=Noisy(3), weights_only=True)
    assert_same(particles(loaded), particles(saved))
    assert (loaded.best_fitness, loaded.best_hyperparameters) == (saved.best_fitness, saved.best_hyperparameters)
    assert loaded.hparams["rule"] == saved.hparams["rule"]
    for model in (loaded.best_module(), load_best("last.ckpt", Noisy(3)).eval()):
        assert val_loss(model) == pytest.approx(saved.best_fitness, rel=1e-5)


def test_test_and_predict_from_a_checkpoint(saved):
    (scores,) = trainer().test(new_swarm(), val_loader(), "last.ckpt", verbose=False)
    predictions = trainer().predict(new_swarm(), val_loader(), ckpt_path="last.ckpt")
    assert scores["test_loss"] == pytest.approx(saved.best_fitness, rel=1e-5)
    assert_same(torch.cat(predictions), saved.best_module()(tensors(20, 1)[0]), exact=False)


@pytest.mark.parametrize("name", ["BuiltInSetup", "BuiltInConfigureModel", "Tied", "ScalesByOwnWeights", "Compiled"])
def test_other_modules_load(name):
    swarm = new_swarm(built(zoo.ZOO[name]))
    fit(swarm).save_checkpoint("last.ckpt", weights_only=True)
    loaded = SwarmModule.load_from_checkpoint("last.ckpt", model=zoo.ZOO[name]())
    for model in (loaded.best_module(), load_best("last.ckpt", zoo.ZOO[name]())):
        assert val_loss(model) == pytest.approx(swarm.best_fitness, rel=1e-5)


def test_a_checkpoint_between_swarm_steps_holds_the_latest_best():
    swarm = SwarmModule(built(Net), 2)
    run = trainer(enable_checkpointing=True)
    run.fit(swarm, val_loader())
    assert val_loss(load_best(run.checkpoint_callback.best_model_path, Net())) == pytest.approx(
        swarm.best_fitness, rel=1e-5
    )


@pytest.mark.parametrize("number", [1, 2])
def test_every_format_opens_whole_and_resumes(number):
    """Each file is what the `saved` fixture wrote when its format was released. Never write one again."""
    path = Path(__file__).parents[1] / "fixtures" / f"format_{number}.ckpt"
    stored = torch.load(path, weights_only=True)
    swarm = SwarmModule.load_from_checkpoint(path, model=Noisy(3))
    assert stored["swarm"]["format"] == number and swarm.local_particles == [0, 1]
    assert val_loss(load_best(path, Noisy(3)).eval()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    for index, state in stored["swarm"]["population"]["particles"].items():
        assert_same(swarm.particle(index).head.weight.data, state["tensors"]["head.weight"])
    run = fit(swarm, path, max_steps=8)
    run.save_checkpoint("later.ckpt")
    later = torch.load("later.ckpt", weights_only=True)["swarm"]["population"]
    assert later["particles"][1]["optimizers"][0]["state"][0]["step"] == 8
    assert later["species"]["model"]["moves"] == 4


@pytest.mark.parametrize("number", [1, 2])
def test_a_checkpoint_from_before_teams_resumes_under_its_rule_by_default(number):
    path = Path(__file__).parents[1] / "fixtures" / f"format_{number}.ckpt"
    default = SwarmModule(built(Noisy, 3), 2, search={"lr": LogUniform(5e-3, 5e-2)}, execution="loop")
    explicit = new_swarm()
    for swarm in (default, explicit):
        fit(swarm, path, max_steps=10)
    assert_same(particles(default), particles(explicit))
    assert not torch.equal(default.particle(0).head.weight, default.particle(1).head.weight)


def test_format_3_opens_whole_and_resumes_with_its_teams():
    """The file is from `fit(new_swarm(count=4, rule="auto"), max_steps=3)`. Never write it again."""
    path = Path(__file__).parents[1] / "fixtures" / "format_3.ckpt"
    stored = torch.load(path, weights_only=True)["swarm"]
    swarm = SwarmModule.load_from_checkpoint(path, model=Noisy(3))
    assert stored["format"] == 3 and swarm.local_particles == [0, 1, 2, 3]
    assert val_loss(load_best(path, Noisy(3)).eval()) == pytest.approx(swarm.best_fitness, rel=1e-5)
    for index, lead in enumerate([0, 0, 2, 2]):
        weight = stored["population"]["particles"][lead]["tensors"]["head.weight"]
        assert_same(swarm.particle(index).head.weight.data, weight)
    fit(swarm, path, max_steps=5).save_checkpoint("later.ckpt")
    later = torch.load("later.ckpt", weights_only=True)["swarm"]["population"]
    assert decode(later["rules"]) == {"model": Halving()} and later["species"]["model"]["moves"] == 2
    assert later["particles"][0]["optimizers"][0]["state"][0]["step"] == 5
    assert [each.get("team") for each in later["particles"].values()] == [None, 0, 0, 0]


def rewritten(edit):
    checkpoint = torch.load("last.ckpt", weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, "bad.ckpt")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("bad.ckpt").write_bytes(Path("last.ckpt").read_bytes()[:5000]), "is truncated or damaged"),
        (lambda: Path("bad.ckpt").touch(), "is truncated or damaged"),
        (lambda: rewritten(lambda each: each["swarm"].update(format=99)), "has format 99.*upgrade"),
        (lambda: rewritten(lambda each: each.pop("swarm")), "not written by a SwarmModule"),
    ],
)
def test_a_bad_file_is_explained_everywhere(saved, spoil, message):
    spoil()
    for load in (
        lambda: fit(new_swarm(), "bad.ckpt"),
        lambda: load_best("bad.ckpt", Noisy(3)),
        lambda: SwarmModule.load_from_checkpoint("bad.ckpt", model=Noisy(3)),
    ):
        with pytest.raises(ValueError, match=message):
            load()


def test_another_model_or_population_is_refused(saved):
    with pytest.raises(ValueError, match=r"another model: the parameter 'body.0.weight' has the shape \(3, 6\)"):
        fit(new_swarm(Noisy(4)), "last.ckpt")
    with pytest.raises(ValueError, match="another model"):
        load_best("last.ckpt", Net(3))
    with pytest.raises(ValueError, match=r"has particles=\{'model': 2\}.*use the same counts"):
        fit(new_swarm(count=3), "last.ckpt")
    with pytest.raises(ValueError, match=r"searched \['lr'\]"):
        fit(new_swarm(search=None), "last.ckpt")
    with pytest.raises(TypeError, match="needs model="):
        SwarmModule.load_from_checkpoint("last.ckpt")


def test_a_users_function_must_be_passed_again_to_train_on():
    def bias(module, batch):
        return module.head.bias.sum()

    fit(new_swarm(fitness=bias)).save_checkpoint("last.ckpt")
    with pytest.raises(ValueError, match=r"could not hold your fitness \(bias\)"):
        fit(SwarmModule.load_from_checkpoint("last.ckpt", model=Noisy(3)))
    assert fit(SwarmModule.load_from_checkpoint("last.ckpt", model=Noisy(3), fitness=bias)).global_step == 10


def test_a_best_from_another_fitness_is_scored_again(saved):
    swarm = new_swarm(fitness=lambda module, batch: 100 + module.loss(batch))
    fit(swarm, "last.ckpt")
    assert swarm.best_fitness == pytest.approx(100 + val_loss(swarm.best_module()))
