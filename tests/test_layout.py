"""The source keeps its layers, and estimators keep to the engine's interface."""

import ast
import re
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each part imports only from the lines above it. A part that is not listed fails.
LAYERS = [
    "errors exports display plotting",
    "kernels",
    "checks",
    "runtime",
    "storage",
    "panels",
    "ingest",
    "operators",
    "readers",
    "solvers metrics datasets",
    "opening engine",
    "cli",
    "__main__ inference.estimators causal.reporting causal.simultaneous causal.summaries",
    "inference.lowrank causal.base causal.data",
    "inference.pca inference.ranking",
    "inference.graphs inference.completion causal.splines",
    "inference.commands causal.pce causal.rlearner",
    "causal.commands",
]
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
PACKAGES = "streamsvd", "streamsvd.inference", "streamsvd.causal"


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name if name.startswith("streamsvd") else f"streamsvd.{name}"


FILES = {
    module_name(path): path
    for folder in ("streamsvd", "inference", "causal")
    for path in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}
ESTIMATORS = [name for name in FILES if name.startswith(PACKAGES[1:]) and name not in PACKAGES]


def imports(name):
    """Its imports of our own modules, also those within functions or under TYPE_CHECKING."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package)
            inner = (f"{home}.{alias.name}" for alias in node.names)
            found |= {module if module in FILES else home for module in inner}
    return found & set(FILES)


def part_of(name):
    return ".".join(name.split(".")[1 : 3 if name.startswith(PACKAGES[1:]) else 2])


def test_no_files_import_each_other_in_a_circle():
    order = list(TopologicalSorter({name: imports(name) for name in FILES}).static_order())
    assert set(order) == set(FILES)


def test_each_part_imports_only_from_those_above_it():
    upward = [
        (name, other)
        for name in FILES.keys() - set(PACKAGES)
        for other in imports(name) - set(PACKAGES)
        if part_of(other) != part_of(name) and DEPTHS[part_of(other)] >= DEPTHS[part_of(name)]
    ]
    assert not upward


def test_estimators_import_the_engine_through_its_interface():
    allowed = (*PACKAGES[1:], "streamsvd.engine")
    for_commands = (*allowed, "streamsvd.cli", "streamsvd.datasets")
    strays = [
        (name, other)
        for name in ESTIMATORS
        for other in imports(name)
        if not other.startswith(for_commands if ".commands" in name else allowed)
    ]
    assert not strays


@pytest.mark.parametrize(
    "pattern", [r"\bDenseMatrix\b", r"\.cells\b", r"\bTiles\b", r"\.tiles\b[^(]"]
)
def test_estimators_do_not_reach_past_the_reads(pattern):
    assert not [name for name in ESTIMATORS if re.search(pattern, FILES[name].read_text("utf-8"))]


def test_estimators_ask_the_plan_and_do_not_compute_with_its_budgets():
    budget = r"\.(task_bytes|free_bytes|result_bytes|buffer_bytes|workspace|workers|pinned)\b"
    assert not [name for name in ESTIMATORS if re.search(budget, FILES[name].read_text("utf-8"))]


def test_the_engine_names_only_what_is_used():
    users = [*(FILES[name] for name in ESTIMATORS), ROOT / "docs" / "design.md"]
    words = {word for path in users for word in re.findall(r"\w+", path.read_text("utf-8"))}
    lines = (node for node in TREES["streamsvd.engine"].body if isinstance(node, ast.ImportFrom))
    assert {alias.asname or alias.name for line in lines for alias in line.names} <= words


def test_a_class_name_means_one_thing():
    classes = (
        node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert not [name for name, count in counts.items() if count > 1]


def test_the_wheel_holds_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_name(path.with_name("__init__.py")) for path in FILES.values()}
