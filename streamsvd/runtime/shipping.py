"""Pickling for workers: data in this process travels through scratch, never in the graph."""

import importlib
import io
import pickle
import sys
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from streamsvd.runtime.location import Location
from streamsvd.runtime.scratch import Scratch


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "for_workers"):
            substitute = value.for_workers()
            if substitute is not value:
                return _same, (substitute,)
        if kind.__name__ == "CPUDispatcher":
            # numba pickles a kernel by value, and the copy would be compiled anew in every task.
            module, name = value.py_func.__module__, value.py_func.__name__
            if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
                return _imported, (module, name)
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    """Pickle `value`, replacing each object that has a ``for_workers`` method by its result."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def locations_in(value: Any) -> list[Location]:
    """The files and folders that `value` refers to, as far as a pickler can follow it."""
    found = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Location):
                found.append(part)
            is_data = isinstance(part, np.ndarray) or type(part).__module__ == "pyarrow.lib"
            if is_data or isinstance(part, Location | Scratch):
                return int, ()
            return super().reducer_override(part)

    with suppress(TypeError, pickle.PicklingError):  # an open HDF5 file or a lock, for example
        Finder(io.BytesIO()).dump(value)
    return found


def _same(value: Any) -> Any:
    return value


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
