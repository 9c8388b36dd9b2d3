import json
import os
import socket
import sqlite3
import subprocess
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import optuna
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from lightning_particles import SwarmModule
from lightning_particles.cli import main
from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.sweep import command, store
from lightning_particles.cli.sweep.keys import with_values
from lightning_particles.cli.sweep.plan import SweepPlan
from tests.cli.helpers import ROOT, arguments, assert_same_weights, fit, refusal, trial_thread, wait_for
from tests.cli.my_model import Line

FOLDER = Path("mes études") / "a"
ARGS = ["--config", "line.yaml", f"--sweep.dir={FOLDER}"]


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    """From here a trial's process would take seconds to start. The tests that are about processes use `start`."""
    monkeypatch.setattr(command, "trial_process", trial_thread)


def grid(space):
    return [*ARGS, "--sweep.sampler=grid", f"--sweep.space={space}"]


def study():
    return optuna.load_study(study_name="a", storage=f"sqlite:///{FOLDER}/study.db")


def states():
    return [trial.state.name for trial in study().trials]


def test_a_grid_ranks_its_trials_and_fit_reproduces_the_best(capsys):
    main(["sweep", *grid("{model.model.offset: [10, 0], model.rule: [PBT, null]}")])
    trials = study().trials
    assert [tuple(each.params.values()) for each in trials] == [(10, "PBT"), (10, "null"), (0, "PBT"), (0, "null")]
    assert trials[0].value == pytest.approx(trials[2].value + 10, abs=1e-4)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:1].isdigit() and "complete" in line]
    assert [int(row[1]) for row in rows] == [each.number for each in sorted(trials, key=lambda each: each.value)]
    assert SwarmModule.load_from_checkpoint(FOLDER / "best.ckpt", model=Line()).best_fitness == study().best_value
    assert_same_weights(fit(config=FOLDER / "best.yaml"), FOLDER / "best.ckpt")

    events = EventAccumulator(str(FOLDER / "trial_000")).Reload()
    entry = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert set(entry.hparams) == {"model.model.offset", "model.rule"}
    assert entry.hparams["model.rule"].string_value == "PBT"
    assert events.Scalars("sweep/metric")[-1].value == pytest.approx(trials[0].value)


def test_a_failed_trial_is_recorded_and_not_repeated(capsys):
    args = ["sweep", *grid("{model.model.trouble: [raise, none]}"), "--sweep.metric=score", "--sweep.mode=max"]
    main(args)
    main(args)
    assert states() == ["FAIL", "COMPLETE"]
    assert study().trials[0].user_attrs["error"] == "RuntimeError: this model is broken"
    best = SwarmModule.load_from_checkpoint(FOLDER / "best.ckpt", model=Line())
    assert study().best_value == pytest.approx(-best.best_fitness, rel=1e-4)
    assert "model.particles=3, not 4" in refusal(capsys, *args, "--model.particles=4")
    study().set_user_attr("lightning_particles", {"format": 2})
    assert "upgrade" in refusal(capsys, *args)


@pytest.mark.parametrize("rule", [[], ["--model.rule=PSO"]])
def test_a_format_1_store_opens_and_goes_on(rule, capsys):
    """The fixture is a dump of three trials of this grid, with its host and folder names made neutral."""
    FOLDER.mkdir(parents=True)
    with closing(sqlite3.connect(FOLDER / "study.db")) as database:
        database.executescript((ROOT / "tests/fixtures/sweep_format_1.sql").read_text())
    main(["sweep", *grid("{model.model.offset: [0, 10], model.model.trouble: [none, raise]}"), *rule])
    assert states() == ["COMPLETE", "FAIL", "COMPLETE", "FAIL"]
    config = yaml.safe_load((FOLDER / "trial_003/config.yaml").read_text())
    assert config["model"]["rule"]["class_path"] == "lightning_particles.PSO"
    assert capsys.readouterr().err.count("keeps PSO") == (0 if rule else 1)
    first, _, third, last = study().trials
    assert third.value == pytest.approx(first.value + 10, abs=1e-4)
    assert last.params == {"model.model.offset": 10, "model.model.trouble": "raise"}


def test_a_key_of_pso_is_swept_without_naming_the_rule():
    args = grid("{model.rule.social: [0.5]}")
    implied, named = SweepPlan(args), SweepPlan([*args, "--model.rule=PSO"])
    rule = implied.config({"model.rule.social": 0.5})["model"]["rule"]
    assert (rule["class_path"], rule["init_args"]["social"]) == ("lightning_particles.PSO", 0.5)
    assert implied.identity() == named.identity()


def test_auto_and_the_team_size_can_be_swept():
    plan = SweepPlan(grid("{model.rule: [auto, Halving], model.team_size: [1, 3]}"))
    models = [plan.config(point)["model"] for point in plan.grid]
    assert [each["team_size"] for each in models] == [1, 3, 1, 3]
    assert (models[0]["rule"], models[2]["rule"]["class_path"]) == ("auto", "lightning_particles.Halving")


def test_an_earlier_study_with_other_coefficients_is_not_taken_for_the_default():
    args = grid("{model.model.offset: [0, 1]}")
    FOLDER.mkdir(parents=True)
    saved = store.Store(SweepPlan([*args, "--model.rule.social=0.1"])).study.user_attrs["lightning_particles"]
    del saved["identity"]["model.team_size"]
    study().set_user_attr("lightning_particles", saved)
    store.Store(SweepPlan([*args, "--model.rule.social=0.1"]))
    with pytest.raises(UsageError, match=r"social=0\.1, not 0\.3"):
        store.Store(SweepPlan(args))


def test_points_that_an_earlier_release_left_queued_run_once():
    """It queued each point before claiming it, and two workers could queue the same one."""
    FOLDER.mkdir(parents=True)
    shared = store.Store(SweepPlan(grid("{model.particles: [2, 3, 4]}")))
    for point in ({"model.particles": 3}, {"model.particles": 3}):
        shared.study.enqueue_trial(point, {"slot": json.dumps(point)})
    while trial := shared.claim():
        shared.study.tell(trial, 1.0)
    assert [each.params["model.particles"] for each in shared.trials()] == [3, 2, 4]


def test_a_worker_that_vanished_while_claiming_holds_no_one_up(monkeypatch):
    monkeypatch.setattr(store, "_TURN_SECONDS", 0.2)
    FOLDER.mkdir(parents=True)
    shared = store.Store(SweepPlan(grid("{model.particles: [2, 3]}")))
    shared.study.ask()
    assert shared.claim().params == {"model.particles": 2}
    assert states() == ["FAIL", "RUNNING"]


@pytest.mark.parametrize(
    ("key", "argument"),
    [
        ("model.fitness_batches", "--model.fitness_batches=2"),
        ("trainer.max_steps", "--trainer.max_steps=3"),
        ("model.model.init_args.width", "--model.model.width=5"),
        ("model.rule.init_args.social", "--model.rule.social=0.1"),
    ],
)
def test_an_argument_newer_than_the_study_is_accepted_at_its_default_only(key, argument):
    args = [*grid("{model.model.offset: [0, 1]}"), "--model.rule=PSO"]
    FOLDER.mkdir(parents=True)
    saved = store.Store(SweepPlan(args)).study.user_attrs["lightning_particles"]
    del saved["identity"][key]
    saved["identity"]["trainer.only_in_another_lightning"] = True
    study().set_user_attr("lightning_particles", saved)
    assert store.Store(SweepPlan(args)).claim().params == {"model.model.offset": 0}
    with pytest.raises(UsageError, match=f"started with {key}="):
        store.Store(SweepPlan([*args, argument]))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["--model.fitness_batches=null"], []),
        ([], ["--model.fitness_batches=null"]),
        (["--trainer.max_steps=3"], []),
        ([], ["--model.param_config={'net.0.*': {operational: false}}"]),
        ([], ["--model.rule=PBT"]),
        ([], ["--model.rule=PSO"]),
        (["--model.rule=PSO"], []),
        ([], ["--model.team_size=3"]),
        ([], ["--model.rule.social=0.1"]),
    ],
)
def test_a_changed_fit_is_refused(before, after):
    args = grid("{model.model.offset: [0, 1]}")
    FOLDER.mkdir(parents=True)
    store.Store(SweepPlan([*args, *before]))
    with pytest.raises(UsageError, match="would not compare"):
        store.Store(SweepPlan([*args, *after]))


def test_a_sweep_with_no_complete_trial_fails(capsys):
    assert "No trial was completed" in refusal(capsys, "sweep", *grid("{model.particles: [0]}"))


@pytest.mark.skipif(not Path("/proc").exists(), reason="it watches a process through /proc")
@pytest.mark.long
def test_a_killed_sweep_takes_its_trial_along_and_resumes(start):
    args = ["sweep", *grid("{model.model.trouble: [none, hang, other]}")]
    main([*args, "--sweep.trials=1"])
    first, marker = study().trials[0], Path("pid")
    os.environ["HANG_FILE"] = str(marker)
    worker = start("-m", "lightning_particles", *args, forks=False)  # this one trial is a new interpreter
    del os.environ["HANG_FILE"]
    wait_for(lambda: worker.poll() is not None or (marker.exists() and marker.read_text()))
    worker.kill()
    status = Path("/proc", marker.read_text(), "status")

    def gone():
        try:
            return "zombie" in status.read_text()
        except OSError:
            return True

    wait_for(gone)
    main(args)
    assert states() == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert [each.params["model.model.trouble"] for each in study().trials] == ["none", "hang", "hang", "other"]
    assert study().trials[0] == first


@pytest.mark.skipif(not Path("/proc").exists(), reason="only /proc tells a zombie from a running process")
def test_a_dead_worker_is_taken_over_before_its_parent_has_waited_for_it():
    FOLDER.mkdir(parents=True)
    shared = store.Store(SweepPlan([*grid("{model.particles: [2, 3]}"), "--sweep.trials=1"]))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        shared.claim().set_user_attr("worker", [socket.gethostname(), worker.pid])
        assert shared.claim() is None
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        assert shared.claim().params == {"model.particles": 2}


@pytest.mark.long
def test_a_pruned_trial_stops_on_all_ranks_and_the_next_one_runs(start):
    args = ["sweep", *grid("{model.model.offset: [1, 2, 3, 100, 0]}"), "--trainer.callbacks=my_model.Epochs"]
    args += ["--trainer.max_epochs=4", "--trainer.min_epochs=4"]
    main([*args, "--sweep.trials=3"])
    args += ["--trainer.strategy=particle_ddp", "--trainer.devices=2"]
    assert start("-m", "lightning_particles", *args).wait(200) == 0
    assert states() == ["COMPLETE", "COMPLETE", "COMPLETE", "PRUNED", "COMPLETE"]
    for trial, epochs in (("trial_003", 3), ("trial_004", 4)):
        started = {path.name for path in (FOLDER / trial).glob("rank*")}
        assert started == {f"rank{rank}-epoch{epoch}" for rank in (0, 1) for epoch in range(epochs)}
    alone = fit("--trainer.strategy=auto", "--trainer.devices=1", "--trainer.callbacks=[]", config=FOLDER / "best.yaml")
    assert study().best_trial.number == 4
    assert study().best_value == pytest.approx(SwarmModule.load_from_checkpoint(alone, model=Line()).best_fitness, 1e-3)


@pytest.mark.parametrize("sampler", [pytest.param("random", marks=pytest.mark.long), "tpe"])
def test_a_resumed_sampler_draws_what_an_unbroken_one_does(sampler):
    space = "--sweep.space={model.model.offset: {low: 0, high: 1}, model.particles: {low: 2, high: 64, log: true}}"

    def draws(name, restart):
        plan = SweepPlan([*ARGS, space, f"--sweep.sampler={sampler}", "--sweep.trials=7", f"--sweep.dir={name}"])
        plan.folder.mkdir()
        shared = store.Store(plan)
        while trial := (shared := store.Store(plan) if restart else shared).claim():
            shared.study.tell(trial, trial.params["model.model.offset"])
        return [each.params for each in shared.trials()]

    points = draws("unbroken", False)
    assert points == draws("resumed", True)
    assert len({point["model.model.offset"] for point in points}) == 7
    assert all(type(point["model.particles"]) is int for point in points)


@pytest.mark.parametrize("sampler", ["grid", "random"])
def test_workers_share_a_study_and_take_over_from_a_silent_one(sampler, monkeypatch):
    options = [f"--sweep.sampler={sampler}", "--sweep.trials=2", "--sweep.storage=sqlite:///shared.db"]
    plan = SweepPlan([*grid("{model.particles: [2, 3, 4]}"), *options])
    one, two = store.Store(plan), store.Store(plan)
    first = one.claim()
    first.set_user_attr("worker", ["another machine", 1])
    second = two.claim()
    two.study.tell(second, 1.0)
    assert sampler == "random" or first.params != second.params
    assert two.claim() is None
    first.set_user_attr("heartbeat", time.time() - 600)
    again = two.claim()
    assert again.params == first.params
    two.study.tell(again, 2.0)
    assert one.claim() is None
    assert [each.value for each in one.trials()] == [1.0, 2.0]


def test_the_sample_sweep_runs():
    shortened = ["--sweep.trials=1", "--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    main(["sweep", "--config", str(ROOT / "configs/sweep.yaml"), f"--sweep.dir={FOLDER}", *shortened])
    model, chosen = yaml.safe_load((FOLDER / "best.yaml").read_text())["model"], study().best_params
    assert model["rule"]["init_args"]["social"] == chosen["model.rule.social"]
    assert model["param_config"] == {"head.*": {"operational": chosen["model.param_config.head.*.operational"]}}


def test_keys_reach_into_lists_and_names_with_dots():
    config = {"callbacks": [{"class_path": "A"}], "search": {"net.1.momentum": {"low": 0}}}
    assert with_values(config, {"callbacks.0.patience": 2, "search.net.1.momentum.low": 1}) == {
        "callbacks": [{"class_path": "A", "init_args": {"patience": 2}}],
        "search": {"net.1.momentum": {"low": 1}},
    }


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        ("{model.partcles: [2]}", "did you mean 'model.particles'?"),
        ("{model.rule.socal: [1]}", "did you mean 'social'?"),
        ("{model.particles: [2, many]}", "Expected a <class 'int'>"),
        ("{model.particles: [2, 2]}", "twice"),
        ("{model.particles: 2}", "must be a list"),
        ("{model.model.lr: {low: 0, high: 1, log: true}}", "low above 0"),
        ("{model.model.lr: {low: 0, high: 1}}", "grid needs a list"),
        ("{model.fitness: [a, b]}", "set sweep.metric"),
        ("{particles: [2]}", "no key of a fit"),
        ("{}", "empty"),
        (str({f"model.param_config.x.tag_{count}": [1, 2, 3] for count in range(40)}), "more than 1,000,000 points"),
        pytest.param(f"{{model.seed: {list(range(10_001))}}}", "more than 10,000 values", id="a long list"),
        pytest.param(f"{{model{'.a' * 100}: [1]}}", "64 levels", id="a deep key"),
        pytest.param(f"{{model.seed: {{low: 0, high: {10**400}}}}}", "within 1e300", id="a huge end"),
        ("{model.model.lr: {low: 0, high: 1, step: 1e-12}}", "must be a list"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(space, expected, capsys):
    assert expected in refusal(capsys, "sweep", *grid(space))
    assert not FOLDER.exists()


def test_counts_have_limits(capsys):
    assert "use 1 to 1,000,000" in refusal(capsys, "sweep", *grid("{model.seed: [2]}"), f"--sweep.trials={10**12}")
    assert "2**53" in refusal(capsys, "sweep", *ARGS, f"--sweep.space={{model.seed: {{low: 0, high: {10**30}}}}}")


def test_the_largest_grid_is_never_built():
    args = grid({f"model.param_config.x.tag_{count}": list(range(10)) for count in range(6)})
    plan = SweepPlan(args)
    FOLDER.mkdir(parents=True)
    shared = store.Store(plan)
    tracemalloc.start()
    try:
        point = shared.claim().params
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan.trials == 10**6 and list(point.values()) == [0] * 6 and peak < 20e6


def test_a_quoted_choice_stays_a_string():
    args = grid("""{model.model.anything: ["1e-3", 1e-3, "1", 1, "null"]}""")
    main(["sweep", *args, "--model.model=my_model.Labelled", "--model.model.text=1e-3", "--trainer.max_steps=1"])
    assert repr([each["anything"] for each in arguments()]) == repr(["1e-3", 0.001, "1", 1, "null"])
    assert {each["text"] for each in arguments()} == {"1e-3"}


def test_a_key_left_empty_is_refused(capsys):
    Path("empty.yaml").write_text("sweep:\n  sampler:\n")
    assert "sweep.sampler has no value" in refusal(capsys, "sweep", *grid("{model.particles: [2]}"), "-c", "empty.yaml")
