"""The API reference has every public name, under the path that users import."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

from streamsvd import engine

DOCS = Path(__file__).parents[1] / "docs"
ENTRY = re.compile(r"^::: (\S+)", re.MULTILINE)


@pytest.mark.parametrize("package", ["streamsvd", "streamsvd.inference", "streamsvd.causal"])
def test_every_public_name_has_an_entry(package):
    pages = DOCS.glob("reference/api*.md")
    entries = {entry for page in pages for entry in ENTRY.findall(page.read_text())}
    module = importlib.import_module(package)
    names = [name for name in dir(module) if not inspect.ismodule(getattr(module, name))]
    assert {f"{package}.{name}" for name in names} - entries == set()


def test_every_name_of_the_engine_has_an_entry_or_a_link():
    pytest.importorskip("griffe")
    page = runpy.run_path(str(DOCS / "hooks.py"))["engine_names"]()
    shown = {path.rpartition(".")[2] for path in ENTRY.findall(page)}
    linked = set(re.findall(r"\[streamsvd\.(\w+)\]", page))
    assert shown | linked == {name for name in vars(engine) if not name.startswith("_")}
