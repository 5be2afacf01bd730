"""Imports point down the list in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "streamshard"
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout")[2]
LAYERS = [*re.findall(r"^\| `(\w+)/` \|", TABLE, re.MULTILINE), "errors", "_proto"]


def imported_by(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS) - {"errors"}


@pytest.mark.parametrize("layer", LAYERS[:-2])
def test_imports_point_down_and_only_the_torch_folders_load_torch(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "arguments", "seeding", "__version__"}
    for path in (PACKAGE / layer).rglob("*.py"):
        tree = ast.parse(path.read_text())
        own = {name.split(".")[1] for name in imported_by(ast.walk(tree)) if name.startswith("streamshard.")}
        assert own <= allowed, f"{path} imports {own - allowed}"
        if layer not in ("training", "integrations"):
            assert not any(name.split(".")[0] == "torch" for name in imported_by(tree.body)), f"{path} loads torch"
