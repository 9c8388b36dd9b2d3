"""A search from a config, and its table."""

import csv
from pathlib import Path

import pytest

from lightning_particles import SwarmModule
from lightning_particles.cli.sweep.space import Choices, Range, read_space
from tests.cli.helpers import fit, refusal

SEARCH = """
model:
  particles: 8
  islands: 2
  search:
    lr: {class_path: LogUniform, init_args: {low: 1e-3, high: 1e-1}}
    width: {class_path: IntUniform, init_args: {low: 2, high: 9}}
    trouble: ["=1+1", "a,\\"b\\"\\n", "007", "null"]
"""


def table():
    with next(Path("out").rglob("results.csv")).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("ignore:The searched 'trouble'")
def test_the_ranked_table_is_printed_and_written_with_text_as_text(capsys):
    Path("search.yaml").write_text(SEARCH)
    path = fit("--config", "search.yaml", "--model.rule=null")
    from my_model import Line

    results, rows = SwarmModule.load_from_checkpoint(path, model=Line()).results, table()
    assert [(int(row["particle"]), float(row["fitness"]), float(row["lr"]), int(row["width"])) for row in rows] == [
        (row["particle"], row["fitness"], row["lr"], row["width"]) for row in results
    ]
    assert {row["trouble"] for row in results} == {"=1+1", 'a,"b"\n', "007", "null"}
    assert {row["trouble"] for row in rows} == {"'=1+1", 'a,"b"\n', "007", "null"}
    lines = capsys.readouterr().out.partition("rank  ")[2].partition("\n\n")[0].splitlines()
    assert lines[0].split() == list(results[0])
    assert [line.split()[:2] for line in lines[1:]] == [
        [str(n), str(row["particle"])] for n, row in enumerate(results, 1)
    ]
    # The config that the fit saved gives the same search.
    fit(config=next(Path("out").rglob("config.yaml")), folder="again")
    assert next(Path("again").rglob("results.csv")).read_bytes() == next(Path("out").rglob("results.csv")).read_bytes()


STEERED = """
model:
  model: {class_path: my_model.Bent}
  particles: 4
  rule: null
  architectures: 3
  start: [{lr: 0.05, layer: torch.nn.ReLU, side: RIGHT, width: 7}]
  search:
    lr: {class_path: LogUniform, init_args: {low: 1, high: 2}}
    width: {low: 2, high: 9}
    layer: [torch.nn.ReLU, torch.nn.GELU]
    side: [LEFT, RIGHT]
"""


def test_a_config_has_starts_classes_enum_members_and_the_ranges_of_a_sweep():
    Path("search.yaml").write_text(STEERED)
    fit("--config", "search.yaml", "--model.search.lr={low: 1e-3, high: 0.1, log: true}")
    tried = {(row["layer"].rpartition(".")[2], row["side"], int(row["width"])) for row in table()}
    assert len(tried) == 3 and ("ReLU", "RIGHT", 7) in tried
    assert "0.05" in [row["lr"] for row in table()] and all(float(row["lr"]) <= 0.1 for row in table())
    fit(config=next(Path("out").rglob("best.yaml")), folder="best")
    fit(config=next(Path("out").rglob("config.yaml")), folder="again")
    assert next(Path("again").rglob("results.csv")).read_bytes() == next(Path("out").rglob("results.csv")).read_bytes()


def test_a_sweep_takes_the_ranges_of_a_search():
    space = {
        "a": {"class_path": "LogUniform", "init_args": {"low": 0.1, "high": 1}},
        "b": {"class_path": "lightning_particles.IntUniform", "init_args": {"low": 1, "high": 8, "log": True}},
        "c": {"class_path": "Choice", "init_args": {"values": ["x", "y"]}},
    }
    assert list(read_space(space).values()) == [Range(0.1, 1, True), Range(1, 8, True, True), Choices(["x", "y"])]


def test_a_function_as_the_model_gets_the_searched_names():
    path = fit("--model.model=my_model.wide_line", "--model.search={doublings: [1, 3]}", "--model.rule=null")
    from my_model import wide_line

    swarm = SwarmModule.load_from_checkpoint(path, model=wide_line)
    assert {row["doublings"] for row in table()} == {"1", "3"}
    assert [swarm.particle(index).hparams.width for index in range(3)] == [2, 2, 8]


@pytest.mark.parametrize(("search", "words"), [("{widht: [2, 3]}", "such as 'width'"), ("{width: []}", "from 1 to")])
def test_a_wrong_search_gets_a_short_message(capsys, search, words):
    assert words in refusal(capsys, "fit", "--config=line.yaml", f"--model.search={search}")
