"""Several workers on one study, on PostgreSQL and SQLite."""

import multiprocessing
import os
import sys
import uuid
from pathlib import Path

import optuna
import pytest
import sqlalchemy

from lightning_particles import SwarmModule
from lightning_particles.cli.sweep import command
from lightning_particles.cli.sweep.plan import SweepPlan
from lightning_particles.cli.sweep.store import Store
from tests.cli.helpers import refusal, wait_for
from tests.cli.my_model import Line
from tests.cli.postgres import free_port, postgres

ARGS = ["--config=line.yaml", "--sweep.dir=study"]
RANGE = "--sweep.space={model.model.offset: {low: 0, high: 100}}"


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield url


def execute(server, statement):
    engine = sqlalchemy.create_engine(f"{server}postgres", isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture
def database(server):
    """An empty one, so that the workers also race to create the tables and the study."""
    name = f"test_{uuid.uuid4().hex}"
    execute(server, f"CREATE DATABASE {name}")
    return server + name


@pytest.mark.parametrize(
    ("options", "size"),
    [(["--sweep.sampler=grid", "--sweep.space={model.model.offset: [20, 0]}"], 2), ([RANGE, "--sweep.trials=7"], 7)],
    ids=["grid", "tpe"],
)
def test_a_killed_workers_trial_is_run_by_the_other_and_counts_once(options, size, database, start, capfd):
    args = ["sweep", *ARGS, *options, f"--sweep.storage={database}", "--trainer.callbacks=my_model.Gate"]
    workers = {}
    for name in ("victim", "survivor"):
        os.environ["WORKER"] = name
        workers[name] = start("-m", "lightning_particles", *args)
    wait_for(lambda: all(each.poll() is not None or Path(f"started-{name}").exists() for name, each in workers.items()))
    victim, survivor = workers.values()
    victim.kill()
    victim.wait(200)
    Path("go").touch()
    assert survivor.wait(200) == 0

    study = optuna.load_study(study_name="study", storage=database)
    (lost,) = (each for each in study.trials if each.state.name != "COMPLETE")
    complete = {each.params["model.model.offset"]: each.value for each in study.trials if each.number != lost.number}
    assert (lost.state.name, lost.user_attrs["worker"][1]) == ("FAIL", victim.pid)
    assert len(study.trials) - 1 == len(complete) == size and lost.params["model.model.offset"] in complete
    # Each value belongs to its own offset, and the best's files are in place.
    loss = SwarmModule.load_from_checkpoint("study/best.ckpt", model=Line()).best_fitness - min(complete)
    assert complete == pytest.approx({offset: loss + offset for offset in complete}, abs=1e-4)
    written = [path.read_bytes() for path in Path("study").rglob("*") if path.is_file()]
    assert "s3cret" not in repr([written, capfd.readouterr(), study.user_attrs, study.trials])


@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
@pytest.mark.parametrize("sampler", ["grid", pytest.param("random", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_workers_that_claim_at_once_fill_the_study_exactly(kind, sampler, request):
    url = "sqlite:///shared.db" if kind == "sqlite" else request.getfixturevalue("database")
    space = "--sweep.space={model.model.offset: [0, 1, 2, 3, 4], model.particles: [2, 3, 4, 5, 6]}"
    sys.path.append(os.getcwd())
    plan = SweepPlan([*ARGS, space, f"--sweep.sampler={sampler}", "--sweep.trials=24", f"--sweep.storage={url}"])
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def work():
        barrier.wait(100)
        store = Store(plan)
        barrier.wait(100)
        while trial := store.claim():
            Path(f"ran-{trial.number}").touch(exist_ok=False)
            store.study.tell(trial, 1.0)

    workers = [context.Process(target=work, daemon=True) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(100)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * 4
    trials = Store(plan).trials()
    assert [each.state.name for each in trials] == ["COMPLETE"] * 24 and len(list(Path().glob("ran-*"))) == 24
    if sampler == "grid":
        assert [tuple(each.params.values()) for each in trials] == [(a, b) for a in range(5) for b in range(2, 7)][:24]


def test_a_wrong_password_and_a_lost_database_get_short_messages(server, database, capsys, monkeypatch):
    message = refusal(capsys, "sweep", *ARGS, RANGE, f"--sweep.storage={database.replace('word@', 'ward@')}")
    assert "password authentication failed" in message and "s3cret" not in message
    name = database.removeprefix(server)
    monkeypatch.setattr(command, "_attend", lambda *_: execute(server, f"DROP DATABASE {name} WITH (FORCE)"))
    message = refusal(capsys, "sweep", *ARGS, RANGE, f"--sweep.storage={database}")
    assert "the same command resumes" in message and "s3cret" not in message


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+psycopg://me:s3cret@127.0.0.1:{port}/a?password=s3cret", "me:***@127.0.0.1:{port}/a cannot be"),
        ("postgresql+psycopg2://me:s3cret@127.0.0.1:{port}/a", "pip install psycopg2-binary"),
        ("postgres://me:s3cret@127.0.0.1:{port}/a", "postgresql://user@host"),
        ("postgresql://me:a@s3cret@127.0.0.1:{port}/a", "%40"),
        ("postgresql://me:s3cret/a", "not a URL"),
        ("study.db", "sqlite:///study.db"),
    ],
)
def test_a_storage_that_does_not_open_is_explained_without_its_password(url, expected, capsys, monkeypatch):
    pytest.importorskip("psycopg")
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    port = free_port()
    message = refusal(capsys, "sweep", *ARGS, RANGE, f"--sweep.storage={url.format(port=port)}")
    assert expected.format(port=port) in message and "s3cret" not in message
