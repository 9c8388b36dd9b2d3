"""Data sets of text, made from what is installed. They vary a little with the versions of Python and the packages."""

from __future__ import annotations

import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.quality.data import Data, Pair, cut
from benchmarks.quality.store import kept_tensors
from benchmarks.quality.task import Options

CHARACTERS, MANUAL_CONTEXT, SOURCE_CONTEXT = 48, 16, 32
# Characters for fitness, validation and test.
HELD_BACK = (4096, 16384, 16384)
MODULES = ("argparse", "configparser", "difflib", "inspect", "mailbox", "pickle", "subprocess", "tarfile")
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("lightning", "matplotlib", "networkx", "pandas", "scipy", "sklearn", "sqlalchemy", "sympy")
TOKENS, DOCSTRINGS = 6, (3200, 256, 800, 1600)


@cache
def manual(options: Options) -> Data:
    """The prose of Python's reference manual."""
    from pydoc_data.topics import topics

    paragraphs = (each for each in _paragraphs(topics.values()) if sum(map(str.isalpha, each)) > 0.6 * len(each))
    return _windows(paragraphs, MANUAL_CONTEXT, options)


@cache
def source_code(options: Options) -> Data:
    """Some modules of Python's standard library."""
    texts = (Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text("utf-8") for name in MODULES)
    return _windows(_paragraphs(texts), SOURCE_CONTEXT, options)


@cache
def docstrings(options: Options) -> Data:
    """The first tokens of a docstring, labelled with its package. Each has an equal share, and none comes twice."""

    def make() -> Pair:
        from transformers import AutoTokenizer

        tokenizer, shuffler = AutoTokenizer.from_pretrained(PRETRAINED), random.Random(0)
        labels: dict[tuple[int, ...], int] = {}
        for label, package in enumerate(PACKAGES):
            encoded = tokenizer(_first_lines(package), add_special_tokens=False)["input_ids"]
            new = sorted({tuple(each[:TOKENS]) for each in encoded if len(each) >= TOKENS} - labels.keys())
            labels |= dict.fromkeys(shuffler.sample(new, sum(DOCSTRINGS) // len(PACKAGES)), label)
        rows = shuffler.sample(list(labels), len(labels))
        return torch.tensor(rows), torch.tensor([labels[each] for each in rows])

    return cut(*kept_tensors(options, "docstrings", make), DOCSTRINGS, options)


def _paragraphs(texts: Iterable[str]) -> list[str]:
    """In lower case, with single spaces, and each only once."""
    return list(dict.fromkeys(" ".join(each.lower().split()) for text in texts for each in text.split("\n\n")))


def _windows(paragraphs: Iterable[str], context: int, options: Options) -> Data:
    """Shuffles the paragraphs, and cuts them into windows that do not overlap. Rare characters share one code."""
    shuffled = list(paragraphs)
    random.Random(0).shuffle(shuffled)
    text = "\n".join(shuffled)
    codes = {character: code for code, (character, _) in enumerate(Counter(text).most_common(CHARACTERS - 1))}
    windows = torch.tensor([codes.get(each, CHARACTERS - 1) for each in text]).unfold(0, context + 1, context)
    held_back = [count // context for count in HELD_BACK]
    x, y = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    return cut(x, y, (len(windows) - sum(held_back), *held_back), options)


def _first_lines(package: str) -> list[str]:
    """Of the docstrings of a package's functions and classes, without importing it."""
    files = sorted(Path(find_spec(package).origin).parent.rglob("*.py"))
    pattern = re.compile(r':\n +r?"""\s*([A-Z][^\n"]+)')
    return [line for file in files for line in pattern.findall(file.read_text("utf-8", "ignore"))]
