"""The code in the README and the tutorial runs, and the docs' links and quoted messages are real."""

import ast
import re
from pathlib import Path

import pytest
import torch

from lightning_particles import load_best
from lightning_particles.demos import Classifier, DigitsDataModule

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def accuracies(text):
    return {name: float(value) for name, value in re.findall(r"([A-Z][a-z ]+): [^\n:]*accuracy ([\d.]+)%", text)}


def test_the_readmes_code_finds_a_rate_and_learns():
    names = {}
    exec(blocks(ROOT / "README.md", "python"), names)
    swarm = names["swarm"]
    teams = [sum(row["step"] == step for row in swarm.history) for step in (0, 240)]
    assert teams == [16, 2] and 0.003 < swarm.best_hyperparameters["lr"] < 0.3
    data = DigitsDataModule()
    data.setup("test")
    images, labels = next(iter(data.test_dataloader()))
    (path,) = Path("lightning_logs").glob("*/checkpoints/*.ckpt")
    assert torch.equal(load_best(path, Classifier).eval()(images), names["model"](images))
    assert (names["model"](images).argmax(1) == labels).float().mean() > 0.95


@pytest.fixture
def tutorial(start, capfd):
    """Runs the tutorial as one script, which starts its second rank itself, and gives the accuracies it printed."""

    def run(epochs):
        code, count = re.subn(r'"max_epochs": 12', f'"max_epochs": {epochs}', blocks(TUTORIAL, "python"))
        assert count == 1
        Path("tutorial.py").write_text(code)
        assert start("tutorial.py").wait(280) == 0
        assert torch.export.load("digits.pt2").module()(torch.zeros(3, 64)).shape == (3, 10)
        return accuracies(capfd.readouterr().out)

    return run


def test_the_tutorial_runs_with_shorter_fits(tutorial):
    found = tutorial(epochs=2)
    assert found.keys() == accuracies(blocks(TUTORIAL, "text")).keys() and len(found) == 7
    assert found["Search"] > max(found["Plain fit"], 80) and found["Two ranks"] == pytest.approx(found["Search"], abs=1)


@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(tutorial):
    assert tutorial(epochs=12) == pytest.approx(accuracies(blocks(TUTORIAL, "text")), abs=1.5)


def as_text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(map(as_text, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


def test_every_quoted_message_is_in_the_source():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("lightning_particles/**/*.py")]
    strings = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.Constant))
    texts = "\n".join(map(as_text, strings))
    quotes = re.findall(r"^> (.+)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in texts] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    source = "".join(path.read_text() for path in ROOT.glob("lightning_particles/**/*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\| \[.+?\]\(docs/(\S+?)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
