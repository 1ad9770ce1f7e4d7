"""A package's public names, imported on first use so that a command loads only what it needs."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(
    package: str, *subpackages: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """``__getattr__`` and ``__dir__`` for what `package` imports under TYPE_CHECKING.

    That block is the only list of the names, so type checkers and programs cannot disagree.
    """
    homes = dict.fromkeys(subpackages, package) | {
        alias.name: "." * line.level + (line.module or "")
        for block in ast.parse(inspect.getsource(sys.modules[package])).body
        if isinstance(block, ast.If)
        for line in block.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return importlib.import_module(f"{package}.{name}")
        return getattr(importlib.import_module(homes[name], package), name)

    return load, lambda: sorted(homes)
