"""Both callbacks only observe, and see the same swarm on any number of ranks."""

import json
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

from lightning_particles import PBT, PSO, LogUniform, SpeciesConfigLogger, SwarmModule, SwarmMonitor
from tests.callbacks.events import Events, fit
from tests.support.basics import Bowl, Net, Noisy, assert_same, distance, loader, particles, trainer, val_loader
from tests.support.ranks import succeeding


def both():
    return SwarmMonitor(), SpeciesConfigLogger()


def three_species(execution):
    """On two ranks the shards are uneven, and each rank lacks one species."""
    return SwarmModule(
        {"wide": Noisy(40), "odd": Net(), "even": Net(2)},
        {"wide": 3, "odd": 1, "even": 1},
        rule={"wide": PSO(), "odd": PBT(), "even": PSO()},
        every_n_steps=2,
        search={"lr": LogUniform(3e-3, 3e-2)},
        execution=execution,
    )


def gradient_free(execution):
    def noisy(module, batch):
        return distance(module, batch) + torch.rand(())

    return SwarmModule(Bowl(300), 4, fitness=noisy, gradient=False, execution=execution)


@pytest.mark.parametrize("execution", ["loop", "auto"])
@pytest.mark.parametrize("build", [three_species, gradient_free])
def test_a_fit_with_them_is_the_fit_without_them(build, execution):
    def outcome(*callbacks):
        L.seed_everything(1, verbose=False)
        swarm = build(execution)
        fitter = fit(swarm, *callbacks, steps=7, data=build is three_species)
        draws = [torch.rand(()), random.random(), float(np.random.rand())]
        best = dict(swarm.best_module().state_dict())
        return [particles(swarm), best, swarm.best_fitness, swarm.vectorized, dict(fitter.callback_metrics), draws]

    assert_same(outcome(*both()), outcome())


def logged_fit(folder):
    L.seed_everything(1, verbose=False)
    swarm = three_species("loop")
    fit(swarm, *both(), steps=5, folder=folder)
    return swarm.local_particles


def test_two_ranks_log_what_one_rank_logs():
    assert succeeding(2, logged_fit, "two") == [[0, 1, 4], [2, 3]]
    logged_fit("one")
    one, two = Events("one"), Events("two")
    assert "species_odd/speed" in one.scalars and sum(tag.startswith("species_") for tag in one.images) == 6
    assert_same(two.scalars, one.scalars, exact=False, tolerance=1e-6)
    assert (two.texts, two.histograms) == (one.texts, one.histograms)
    for tag, pictures in one.images.items():
        assert [each.encoded_image_string for each in two.images[tag]] == [x.encoded_image_string for x in pictures]
    assert Path("two/species_config.json").read_text() == Path("one/species_config.json").read_text()
    assert len(list(Path("two").glob("events*"))) == 1


@pytest.mark.parametrize("kind", [SwarmMonitor, SpeciesConfigLogger])
def test_a_plain_module_is_refused(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__} observes a SwarmModule, but the Trainer fits a Net"):
        fit(Net(), kind())


def collapsed():
    """The monitor warns of this swarm at its first move, which shows that it watches even where nothing is logged."""
    return SwarmModule(Net(), 2, gradient=False, init="copy", seed=0)


def test_without_a_logger_they_warn_and_write_the_configs_and_the_trainer_then_tests_the_best_module():
    swarm = collapsed()
    with pytest.warns(UserWarning, match="has collapsed"):
        fitter = fit(swarm, *both(), logger=False)
    (scores,) = fitter.test(swarm.best_module(), val_loader(), verbose=False)
    assert scores["test_loss"] == pytest.approx(swarm.best_fitness, rel=1e-5)
    assert [path.name for path in Path().iterdir()] == ["species_config.json"]
    (record,) = json.loads(Path("species_config.json").read_text())
    assert [each["name"] for each in record["parameters"]] == [name for name, _ in Net().named_parameters()]


def test_a_fast_dev_run_is_watched_but_writes_nothing():
    def written(**options):
        with pytest.warns(UserWarning, match="has collapsed"):
            trainer(logger=True, callbacks=list(both()), **options).fit(collapsed(), loader())
        return [path.name for path in Path().rglob("*")]

    assert written(fast_dev_run=2) == []
    assert "species_config.json" in written(max_steps=2)
