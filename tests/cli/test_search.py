"""A search from a config, and its table."""

import csv
from pathlib import Path

import pytest

from lightning_particles import SwarmModule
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


def test_a_function_as_the_model_gets_the_searched_names():
    path = fit("--model.model=my_model.wide_line", "--model.search={doublings: [1, 3]}", "--model.rule=null")
    from my_model import wide_line

    swarm = SwarmModule.load_from_checkpoint(path, model=wide_line)
    assert {row["doublings"] for row in table()} == {"1", "3"}
    assert [swarm.particle(index).hparams.width for index in range(3)] == [2, 2, 8]


@pytest.mark.parametrize(("search", "words"), [("{widht: [2, 3]}", "such as 'width'"), ("{width: []}", "from 1 to")])
def test_a_wrong_search_gets_a_short_message(capsys, search, words):
    assert words in refusal(capsys, "fit", "--config=line.yaml", f"--model.search={search}")
