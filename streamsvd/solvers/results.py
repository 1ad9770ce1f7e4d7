"""What `svd` and `eigh` return, and its saved forms."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from streamsvd.checks import require_choice
from streamsvd.display import Described
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import take_columns
from streamsvd.panels.arrays import to_array
from streamsvd.panels.pickling import SelfContained
from streamsvd.runtime.location import Location
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.export import (
    ParquetColumns,
    is_own_parquet,
    to_frame,
    write_parquet_files,
)
from streamsvd.storage.group import Store
from streamsvd.storage.manifest import FORMAT_VERSION, is_store
from streamsvd.storage.outputs import require_file_place, require_folder_place, require_overwrite
from streamsvd.storage.records import Form, Record, RecordFormat, as_json

_IDS = ("row_ids", "col_ids")
_DIAGNOSTICS = ("residuals", "n_passes", "converged", "history", "next_value", "details")


@dataclass(frozen=True, eq=False, repr=False)
class _Result(SelfContained, Described):
    kind: ClassVar[str]
    value_name: ClassVar[str]
    vector_names: ClassVar[tuple[str, ...]]

    values: Array
    panels: tuple[Panel, ...]
    labels: tuple[Panel, ...]
    residuals: Array | None
    n_passes: int
    converged: bool | None
    history: tuple[tuple[int, float], ...] = ()
    next_value: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def k(self) -> int:
        return len(self.values)

    @cached_property
    def row_ids(self) -> Any:
        return to_array(self.labels[0])

    @cached_property
    def col_ids(self) -> Any:
        return to_array(self.labels[-1])

    def leading(self, k: int) -> Self:
        """The first `k` values and vectors."""
        return replace(
            self,
            values=self.values[:k],
            panels=tuple(take_columns(panel, slice(0, k)) for panel in self.panels),
            residuals=None if self.residuals is None else self.residuals[:k],
            next_value=float(self.values[k]) if k < self.k else self.next_value,
        )

    def to_frame(self, side: str = "rows") -> Any:
        """A DataFrame of ids and vectors, for the matrix's ``"rows"`` or ``"columns"``."""
        require_choice("side", side, ("rows", "columns"))
        return to_frame(self._columns(0 if side == "rows" else -1))

    def to_zarr(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a store of the values, vectors and ids, block by block. `open` reads it back."""
        panels: dict[str, Panel] = {self.value_name: MemoryArray(self.values)}
        for side, name in enumerate(self.vector_names):
            panels |= {name: self.panels[side], _IDS[side]: self.labels[side]}
        record = Record(self._form().split(self), panels)
        RecordFormat(self.kind).write(Location.of(path, storage_options), record, overwrite)

    def to_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a folder with a file of ids and vectors for each side. See `read_result`."""
        folder = Location.of(path, storage_options)
        self.require_parquet_place(folder, overwrite)
        files = self.parquet_files(folder)
        facts = self._form().split(self) | {"values": self.values, "version": FORMAT_VERSION}
        folder.make_folder()
        tables = {file: self._columns(side) for side, file in enumerate(files)}
        write_parquet_files(tables, as_json(facts))
        for stale in set(_every_parquet_file(folder)) - set(files):
            stale.remove()

    @classmethod
    def parquet_files(cls, folder: Location) -> list[Location]:
        return [folder / f"{name}.parquet" for name in cls.vector_names]

    @staticmethod
    def require_parquet_place(folder: Location, overwrite: bool) -> None:
        """Refuse a folder in which `to_parquet` would destroy anything but an earlier result."""
        if folder.is_file():
            raise InputError(f"{folder} is a file, but this result is a folder. It is left alone.")
        require_folder_place(folder)
        for file in filter(Location.exists, _every_parquet_file(folder)):
            require_overwrite(folder, overwrite)
            require_file_place(file, overwrite)
            if file.size() and not is_own_parquet(file):
                raise InputError(f"{file} is no part of a saved result, so it is left alone.")

    def facts(self) -> dict[str, str]:
        return {
            self.value_name: np.array2string(self.values, 1000, precision=5, threshold=12),
            "shape": " x ".join(f"{panel.shape[0]:,}" for panel in self.panels),
            "passes": str(self.n_passes),
            "converged": "not measured" if self.converged is None else str(self.converged),
        }

    def _columns(self, side: int) -> dict[str, Panel]:
        return {"id": self.labels[side], self.vector_names[side].lower(): self.panels[side]}

    @classmethod
    def _form(cls) -> Form[Self]:
        return Form(cls.kind, cls, _DIAGNOSTICS)

    @classmethod
    def _from_store(cls, location: Location) -> Self:
        record = RecordFormat(cls.kind).read(location)
        panels = [record.panels[name] for name in cls.vector_names]
        labels = [record.panels[name] for name in _IDS[: len(panels)]]
        values = record.panels[cls.value_name]
        return cls._restored(values.read(0, values.shape[0]), panels, labels, record.facts)

    @classmethod
    def _from_parquet(cls, files: list[Location]) -> Self:
        panels = [ParquetColumns(file, slice(1, None)) for file in files]
        if len({panel.metadata for panel in panels}) > 1 or not panels[0].metadata:
            raise InputError(f"{files[0]} and the files beside it are not one saved result.")
        facts, labels = json.loads(panels[0].metadata), [ParquetColumns(file, 0) for file in files]
        return cls._restored(np.array(facts["values"], panels[0].dtype), panels, labels, facts)

    @classmethod
    def _restored(
        cls,
        values: Array,
        panels: Sequence[Panel],
        labels: Sequence[Panel],
        facts: Mapping[str, Any],
    ) -> Self:
        residuals = None if facts["residuals"] is None else np.array(facts["residuals"])
        typed = {"residuals": residuals, "history": tuple(map(tuple, facts["history"]))}
        return cls._form().build(
            {**facts, **typed}, values=values, panels=tuple(panels), labels=tuple(labels)
        )


class SVDResult(_Result):
    """What `svd` returns. It unpacks as ``U, s, Vt``.

    Attributes
    ----------
    U, s, Vt
        ``(n, k)``, ``(k,)`` descending, and ``(k, m)``. `U` and `Vt` are NumPy arrays, or Dask
        arrays beyond the memory limit.
    row_ids, col_ids
        The ids of the rows of `U` and of the columns of `Vt`.
    residuals
        For each triplet, a bound on ``|A v - s u|`` and ``|A' u - s v|``; None if not measured.
    n_passes
        How many times the input was read.
    converged
        Whether every residual met the tolerance; None if not measured.
    history
        (passes so far, worst relative residual) after each step.
    next_value
        An estimate, from below, of the value after the last, if the solver has one.
    details
        For `RsRSVD`: its ``power``, the winning ``sketch``, and each sketch's log ``scores``.
    """

    kind, value_name, vector_names = "svd", "s", ("U", "V")

    @property
    def s(self) -> Array:
        return self.values

    @property
    def left(self) -> Panel:
        return self.panels[0]

    @property
    def right(self) -> Panel:
        return self.panels[1]

    @cached_property
    def U(self) -> Any:
        return to_array(self.left)

    @cached_property
    def Vt(self) -> Any:
        return to_array(self.right).T

    def __iter__(self) -> Iterator[Any]:
        return iter((self.U, self.s, self.Vt))


class EighResult(_Result):
    """What `eigh` returns. It unpacks as ``eigenvalues, eigenvectors``.

    Attributes
    ----------
    eigenvalues, eigenvectors
        ``(k,)`` and ``(n, k)``. The vectors are a NumPy array, or a Dask array beyond the memory
        limit.
    row_ids
        The ids of the rows of `eigenvectors`.
    residuals, n_passes, converged, history, next_value, details
        As in `SVDResult`.
    """

    kind, value_name, vector_names = "eigh", "eigenvalues", ("eigenvectors",)

    @property
    def eigenvalues(self) -> Array:
        return self.values

    @property
    def vectors(self) -> Panel:
        return self.panels[0]

    @cached_property
    def eigenvectors(self) -> Any:
        return to_array(self.vectors)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.eigenvalues, self.eigenvectors))


Result = TypeVar("Result", SVDResult, EighResult)


def read_result(
    source: str | os.PathLike[str] | Location, *, storage_options: dict[str, Any] | None = None
) -> SVDResult | EighResult:
    """Open what a result's `to_zarr` or `to_parquet` wrote. Vectors are read when they are used."""
    location = Location.of(source, storage_options)
    for kind in (SVDResult, EighResult):
        files = kind.parquet_files(location)
        if not is_store(location) and files[0].exists():
            return kind._from_parquet(files)
    if (held := Store(location).kind) not in ("svd", "eigh"):
        raise InputError(f"{location} holds {held!r}, not a result of svd or eigh.")
    return (SVDResult if held == "svd" else EighResult)._from_store(location)


def _every_parquet_file(folder: Location) -> list[Location]:
    return SVDResult.parquet_files(folder) + EighResult.parquet_files(folder)
