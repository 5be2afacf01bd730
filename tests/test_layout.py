"""Imports point down the list in docs/architecture.md, and tests stay outside the package."""

import ast
import functools
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "streamshard"
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout")[2]
LAYERS = [*re.findall(r"^\| `(\w+)/` \|", TABLE, re.MULTILINE), "errors", "_proto"]
CORE = {
    path.relative_to(PACKAGE).as_posix(): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path.parent.name not in ("integrations", "_proto")
}
HOME = "frameworks.py"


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
    allowed = {*LAYERS[LAYERS.index(layer) :], "arguments", "frameworks", "orphans", "seeding", "__version__"}
    for path in (PACKAGE / layer).rglob("*.py"):
        tree = ast.parse(path.read_text())
        own = {name.split(".")[1] for name in imported_by(ast.walk(tree)) if name.startswith("streamshard.")}
        assert own <= allowed, f"{path} imports {own - allowed}"
        if layer not in ("training", "integrations"):
            assert not any(name.split(".")[0] == "torch" for name in imported_by(tree.body)), f"{path} loads torch"


def test_no_modules_import_each_other_in_a_circle_even_for_types_or_inside_functions():
    paths = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    del paths["streamshard"]  # It holds the version, and loads each public name only when that is used.
    imports = defaultdict(set)
    for module, path in paths.items():
        for name in imported_by(ast.walk(ast.parse(path.read_text()))):
            imports[module].add(name if name in paths else name.rpartition(".")[0])
    assert any(imported in paths for names in imports.values() for imported in names)
    graphlib.TopologicalSorter(imports).prepare()  # Raises an error that lists a circle.


def test_no_two_classes_have_the_same_name():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_order_does_no_input_or_output_and_draws_no_random_numbers():
    standard = "__future__ abc base64 bisect collections contextlib dataclasses functools hashlib itertools math"
    standard += " typing zlib"
    own = [f"streamshard.{name}" for name in ("_proto", "arguments", "errors", "format", "order")]
    pure = tuple(f"{name}." for name in (*standard.split(), "numpy", "google.protobuf", *own))
    for path in (PACKAGE / "order").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = list(imported_by(nodes))
        assert [name for name in imports if not f"{name}.".startswith(pure) or "random" in name] == [], path
        used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
        assert not used & {"open", "print", "np.random", "np.load", "np.save", "np.fromfile", "np.memmap"}, path


def files_with(pattern):
    return [name for name, text in CORE.items() if re.search(pattern, text)]


def test_one_file_of_the_core_names_frameworks_and_two_their_models():
    assert sorted(files_with(r"(?i)\btransformers\b")) == [HOME, "inputs/processor.py", "transforms/isolation.py"]
    assert files_with(r"(?i)\b(lightning|fabric|accelerate|torchdata|StatefulDataLoader)\b") == [HOME]


def test_one_file_of_the_core_reads_the_call_stack():
    assert files_with(r"_getframe|currentframe|inspect\.stack|(extract|walk)_stack|\.f_back") == [HOME]


def test_one_file_of_the_core_uses_private_names_of_other_libraries():
    defined = re.findall(r"(?:def |class |self\.|^ *)(_\w+)", "\n".join(CORE.values()), re.MULTILINE)
    allowed = {
        *defined,
        "_proto",
        "_exit",
        "_fields",
        "_make",
        "_replace",
        "_asdict",
    }  # os and namedtuple document these.
    # An attribute, a part of a module's path, an imported name, a name given to getattr and its kin, or a keyword.
    used = re.compile(r'(?:(?<=[\w)\]])\.|import (?:\w+, )*|attr\([\w.]+, "|[(,] ?(?=\w+=))(_[a-zA-Z]\w*)')
    foreign = {name: found for name, text in CORE.items() if (found := set(used.findall(text)) - allowed)}
    assert foreign.keys() == {HOME}, foreign


def inner_modules_named_in(text):
    """The package's modules that a test file imports, or names in a string, and that users are not told of."""
    public = ["__main__", "_proto", "decode", "transforms"]
    public += [f"integrations.{name}" for name in ("accelerate", "fabric", "lightning", "transformers", "trl")]
    paths = (path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py"))
    modules = {".".join(path.parts).removesuffix(".__init__") for path in paths if path.parts[0] != "_proto"}
    inner = modules - {*public, "integrations"}
    # Scripts are strings, so the text is searched. Each name of a `from` import is joined to its module.
    names = re.findall(r"(?<![\w./-])(?:streamshard|ss)\.([\w.]+)", text)
    for module, listed in re.findall(r"from streamshard\b\.?([\w.]*) import (\([^)]*|[\w, ]+)", text):
        names += [f"{module}.{name}".lstrip(".") for name in re.findall(r"(?<!as )\b\w+", listed)]
    return {module for module in inner for name in names if f"{name}.".startswith(f"{module}.")}


@pytest.mark.parametrize(
    "line",
    [
        "import {}.{}",
        "from {} import open, {} as inner",
        "from {}.{} import anything",
        'monkeypatch.setattr("{}.{}.anything.SIZE", 0)',
        'script = "import sys; from {} import (\\n {},\\n)"',
    ],
)
def test_an_inner_module_is_noticed_however_it_is_named(line):
    assert inner_modules_named_in(line.format("streamshard", LAYERS[0])) == {LAYERS[0]}
    assert not inner_modules_named_in(line.format("streamshard", "transforms"))


def test_only_the_adapters_in_tests_internals_name_inner_modules():
    found = {
        path.relative_to(ROOT).as_posix(): sorted(modules)
        for path in (ROOT / "tests").rglob("*.py")
        if path.parent.name != "internals" and (modules := inner_modules_named_in(path.read_text("utf-8")))
    }
    assert not found, "\n".join(f"{path} names {', '.join(modules)}" for path, modules in found.items())


@functools.cache
def undocumented_members():
    """The attributes and methods of Source, Dataset and Loader that users are not told of."""
    members = set()
    for text in CORE.values():
        for body in re.findall(r"^class (?:Source|Dataset|Loader)\b.*?(?=^[a-z@]|\Z)", text, re.MULTILINE | re.DOTALL):
            members.update(re.findall(r"(?:^    def |\bself\.)(?!__)(\w+)", body, re.MULTILINE))
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    manual = {page.name: page.read_text("utf-8") for page in pages if page.name != "architecture.md"}
    first_cells = re.findall(r"^\|[^|]*", manual["api.md"] + manual["views.md"], re.MULTILINE)
    listed = re.findall(r"`(\w+)", "".join(first_cells))
    shown = re.findall(r"\b(?:source|dataset|loader)\.(\w+)", "".join(manual.values()))
    of_torch = ["dataset", "pin_memory", "sampler", "timeout"]
    return members - {*listed, *shown, *of_torch}


def undocumented_members_in(text):
    """Those that a test file uses. A name that other objects have too counts only where its owner is plain to see."""
    members = undocumented_members()
    common = {"device", "fields", "options", "summary", "tokenizer", "version", "view", "world_size"}
    owner = r"source|dataset|loader|ss\.(?:open|mix|Dataset|Loader)\((?:[^()]|\([^()]*\))*\)"
    of_anything = set(re.findall(r"(?<=[\w)\]])\.(\w+)", text))
    of_ours = set(re.findall(rf"(?:{owner})\.(?=(\w+))", text))
    return members & (of_anything - common | of_ours)


@pytest.mark.parametrize(
    ("owner", "name", "noticed"),
    [
        ("anything[0]", "manifest", True),
        ("anything", "planner", True),
        ("anything", "_progress", True),
        ("ss.open(str(url))", "tokenizer", True),
        ("loader.dataset", "planner", True),
        ("job", "tokenizer", False),
        ("source", "lengths", False),
        ("dataset", "rank", False),
    ],
)
def test_an_undocumented_member_is_noticed(owner, name, noticed):
    assert undocumented_members_in(f"{owner}.{name}") == ({name} if noticed else set())


def test_only_the_adapters_in_tests_internals_use_undocumented_members():
    found = {
        path.relative_to(ROOT).as_posix(): sorted(names)
        for path in (ROOT / "tests").rglob("*.py")
        if path.parent.name != "internals" and (names := undocumented_members_in(path.read_text("utf-8")))
    }
    assert not found, "\n".join(f"{path} uses {', '.join(names)}" for path, names in found.items())
