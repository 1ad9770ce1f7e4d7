"""Pickling for workers: data in this process travels through scratch, never in the graph."""

import importlib
import io
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import numpy as np

from streamsvd.runtime.credentials import Secret, adopt, hold
from streamsvd.runtime.location import Location
from streamsvd.runtime.scratch import Scratch, Transient


@dataclass(frozen=True, repr=False)
class Parcel:
    """A pickle, which may be written to scratch, and the credentials for it, which may not."""

    payload: bytes
    credentials: bytes

    def open(self) -> Any:
        for secret in pickle.loads(self.credentials):
            adopt(*secret)
        return pickle.loads(self.payload)


class Sealed:
    """A pickled value. Dask logs a failed task's arguments, and these may hold credentials."""

    def __init__(self, parcel: Parcel, name: str) -> None:
        self.parcel, self.__name__ = parcel, name

    def __repr__(self) -> str:
        return f"<{self.__name__}>"

    def __call__(self, *arguments: "Sealed") -> Any:
        return self.parcel.open()(*(item.parcel.open() for item in arguments))


class Lent:
    """A function for a Dask graph. Its pickle refers to scratch.

    The graph keeps the function, and so its files, for as long as it may be computed. A pickle
    brings credentials only if Dask makes it to send to a scheduler or a worker.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = pack(self, substitute=False)
        return Parcel.open, (parcel if _is_sending() else Parcel(parcel.payload, pickle.dumps([])),)


def _is_sending() -> bool:
    """Only its callers tell a pickle for the wire from a user's, or from one that is spilled."""
    callers = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    }
    return "distributed.protocol.pickle" in callers and "distributed.spill" not in callers


def guard_of(array: Any) -> Transient | None:
    """What to keep beside a Dask array, so that no pickle takes a `Lent` in its graph."""
    is_ours = any(str(name).startswith(("panel-", "matrix-")) for name in array.dask.layers)
    return Transient() if is_ours else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes], substitute: bool) -> None:
        super().__init__(stream)
        self.substitute = substitute
        self.secrets: list[tuple[Any, ...]] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self.substitute and hasattr(kind, "for_workers"):
            substitute = value.for_workers()
            if substitute is not value:
                return _same, (substitute,)
        if hasattr(kind, "by_reference"):
            return value.by_reference()
        if kind is Lent:
            return Lent, (value.function,)
        if kind is Secret:
            self.secrets.append((value.handle, value.options, value.text))
        if isinstance(value, getattr(sys.modules.get("fsspec"), "AbstractFileSystem", ())):
            # A filesystem, as in a user's own Zarr array, pickles with its options.
            return _filesystem, (hold({"pickle": cloudpickle.dumps(value)}),)
        if kind.__name__ == "CPUDispatcher":
            # numba pickles a kernel by value, and the copy would be compiled anew in every task.
            module, name = value.py_func.__module__, value.py_func.__name__
            if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
                return _imported, (module, name)
        return super().reducer_override(value)


def pack(value: Any, substitute: bool = True) -> Parcel:
    """Pickle `value` for a worker, while its scratch files last.

    With `substitute`, each object that has a ``for_workers`` method is replaced by its result.
    """
    stream = io.BytesIO()
    pickler = _Pickler(stream, substitute)
    pickler.dump(value)
    return Parcel(stream.getvalue(), cloudpickle.dumps(pickler.secrets))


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


def _filesystem(secret: Secret) -> Any:
    return pickle.loads(secret.options["pickle"])


def _same(value: Any) -> Any:
    return value


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
