"""The examples and the code in the docs run."""

import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_prints_a_figure(path, monkeypatch, capsys):
    if "transformers" in path.read_text() and not find_spec("transformers"):
        pytest.skip("needs the bench extra, and downloads a model")
    monkeypatch.setattr(sys, "argv", [str(path), "--quick"])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)


def test_the_readmes_code_trains_on_two_ranks(start):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    Path("readme.py").write_text(code)
    assert start("readme.py").wait(200) == 0
    assert list(Path("lightning_logs").glob("*/checkpoints/*.ckpt"))


def test_the_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
