"""What `svd` and `eigh` return, and its saved forms."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from streamsvd.checks import require_choice
from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Described
from streamsvd.panels.algebra import take_columns
from streamsvd.panels.arrays import load, to_array
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.export import ParquetColumns, to_frame, write_columns
from streamsvd.storage.group import FORMAT_VERSION, Store, is_store, write_store
from streamsvd.storage.ids import read_ids, write_ids

_IDS = ("row_ids", "col_ids")
_DIAGNOSTICS = ("residuals", "n_passes", "converged", "history", "next_value", "details")


@dataclass(frozen=True, eq=False, repr=False)
class _Result(Described):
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
        with write_store(Location.of(path, storage_options), self.kind, overwrite=overwrite) as out:
            out.attributes |= self._diagnostics()
            out.add(self.value_name, self.values)
            for side, name in enumerate(self.vector_names):
                out.add(name, self.panels[side])
                write_ids(out, _IDS[side], self.labels[side])

    def to_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a folder with a file of ids and vectors for each side. See `read_result`."""
        folder = Location.of(path, storage_options)
        files = self.parquet_files(folder, overwrite)
        facts = self._diagnostics() | {"values": self.values.tolist(), "version": FORMAT_VERSION}
        folder.make_folder()
        with job("write"):
            for side, file in enumerate(files):
                write_columns(file, self._columns(side), metadata=json.dumps(facts))
        for stale in set(_every_parquet_file(folder)) - set(files):
            stale.remove()

    @classmethod
    def parquet_files(cls, folder: Location, overwrite: bool = True) -> list[Location]:
        if not overwrite and any(file.exists() for file in _every_parquet_file(folder)):
            raise InputError(f"{folder} exists. Pass overwrite=True (--overwrite) to replace it.")
        return [folder / f"{name}.parquet" for name in cls.vector_names]

    def facts(self) -> dict[str, str]:
        return {
            self.value_name: np.array2string(self.values, 1000, precision=5, threshold=12),
            "shape": " x ".join(f"{panel.shape[0]:,}" for panel in self.panels),
            "passes": str(self.n_passes),
            "converged": "not measured" if self.converged is None else str(self.converged),
        }

    def __getstate__(self) -> dict[str, Any]:
        """A pickle must outlive the scratch files behind the panels."""
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        for name in ("panels", "labels"):
            state[name] = tuple(MemoryArray(load(panel)) for panel in state[name])
        return state

    def _columns(self, side: int) -> dict[str, Panel]:
        return {"id": self.labels[side], self.vector_names[side].lower(): self.panels[side]}

    def _diagnostics(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in _DIAGNOSTICS}
        plain: dict[str, Any] = json.loads(json.dumps(named, default=lambda item: item.tolist()))
        return plain


class SVDResult(_Result):
    """Singular triplets. Unpacks as ``U, s, Vt``.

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
        Traversals of the input.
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
    """Eigenpairs. Unpacks as ``eigenvalues, eigenvectors``; the diagnostics are `SVDResult`'s."""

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


def read_result(
    source: str | os.PathLike[str] | Store, *, storage_options: dict[str, Any] | None = None
) -> SVDResult | EighResult:
    """Open what a result's `to_zarr` or `to_parquet` wrote. Vectors are read when they are used."""
    if not isinstance(source, Store):
        location = Location.of(source, storage_options)
        for kind in (SVDResult, EighResult):
            files = kind.parquet_files(location)
            if not is_store(location) and files[0].exists():
                return _from_parquet(kind, files)
        source = Store(location)
    if source.kind not in ("svd", "eigh"):
        raise InputError(f"{source.location} holds {source.kind!r}, not a result of svd or eigh.")
    kind = SVDResult if source.kind == "svd" else EighResult
    panels = [source[name] for name in kind.vector_names]
    labels = [read_ids(source, _IDS[side], panel.shape[0]) for side, panel in enumerate(panels)]
    return _restored(kind, source.load(kind.value_name), panels, labels, source.attributes)


def _every_parquet_file(folder: Location) -> list[Location]:
    return SVDResult.parquet_files(folder) + EighResult.parquet_files(folder)


def _from_parquet(kind: Any, files: list[Location]) -> SVDResult | EighResult:
    panels = [ParquetColumns(file, slice(1, None)) for file in files]
    if len({panel.metadata for panel in panels}) > 1 or not panels[0].metadata:
        raise InputError(f"{files[0]} and the files beside it are not one saved result.")
    facts = json.loads(panels[0].metadata)
    values = np.array(facts["values"], panels[0].dtype)
    return _restored(kind, values, panels, [ParquetColumns(file, 0) for file in files], facts)


def _restored(
    kind: Any, values: Array, panels: Any, labels: Any, facts: dict[str, Any]
) -> SVDResult | EighResult:
    diagnostics = {name: facts[name] for name in _DIAGNOSTICS}
    diagnostics["history"] = tuple(map(tuple, facts["history"]))
    if facts["residuals"] is not None:
        diagnostics["residuals"] = np.array(facts["residuals"])
    result: SVDResult | EighResult = kind(values, tuple(panels), tuple(labels), **diagnostics)
    return result
