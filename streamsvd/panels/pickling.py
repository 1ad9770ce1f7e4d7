"""Pickles and copies that outlive the scratch files and stores behind their panels."""

from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from dask.base import is_dask_collection

from streamsvd.panels.arrays import as_panel, load
from streamsvd.storage.arrays import MemoryArray, is_panel


class SelfContained:
    """Pickles with the rows of every panel and Dask array that it holds.

    They are looked for in attributes, dataclasses, dicts, lists and plain tuples. A panel cannot
    do this itself: in an operator or a Dask graph, it must travel by reference.
    """

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {
            name: _in_memory(value)
            for name, value in state.items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


def _in_memory(value: Any) -> Any:
    if is_dask_collection(value):
        return load(as_panel(value))
    if is_panel(value):
        return MemoryArray(load(value))
    if is_dataclass(value) and not isinstance(value, type):
        parts = {item.name: getattr(value, item.name) for item in fields(value) if item.init}
        return replace(value, **_in_memory(parts))
    if type(value) is dict:
        return {key: _in_memory(item) for key, item in value.items()}
    return type(value)(map(_in_memory, value)) if type(value) in (list, tuple) else value
