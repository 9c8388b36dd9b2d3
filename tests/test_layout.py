"""Imports point one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_particles"
# The manual lists the folders from the top down.
FOLDERS = re.findall(r"^(\w+)/ ", (ROOT / "docs/contributing.md").read_text(), re.MULTILINE)
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.glob("*/**/*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or f"{name}.__init__" in FILES else node.module


def folder(module):
    return [*module.split("."), "the top"][1]


def test_a_folder_imports_only_from_those_below_it():
    assert sorted(FOLDERS) == sorted({folder(module) for module in FILES})
    for module, path in FILES.items():
        allowed = FOLDERS[FOLDERS.index(folder(module)) :] if folder(module) != "demos" else ["demos"]
        allowed += ["demos"] * (folder(module) == "cli")
        for target in imports(path):
            assert not target.startswith(PACKAGE.name) or folder(target) in allowed, f"{module} imports {target}"


def test_no_files_import_each_other():
    graph = {module: set(imports(path)) & FILES.keys() for module, path in FILES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_lightning_is_reached_through_the_runtime():
    """The command line is a LightningCLI, and the demos are users' code."""
    for module, path in FILES.items():
        targets = set(imports(path))
        if folder(module) not in ("runtime", "cli", "demos"):
            assert not {target.partition(".")[0] for target in targets} & {"lightning", "pytorch_lightning"}, module
        if folder(module) in ("particles", "population", "rules"):
            assert f"{PACKAGE.name}.runtime.lightning" not in targets, module
