"""A sparse matrix that was sorted into a store."""

import os
from typing import Any

from streamsvd.operators.base import Operator
from streamsvd.operators.sparse import Tiled
from streamsvd.runtime.location import Location
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store, StoreWriter, write_store
from streamsvd.storage.ids import read_ids, write_ids

_IDS = ("row_ids", "col_ids")


class SparseMatrix(Operator):
    """What `read_edgelist`, `read_mtx` and `open` give for sparse data.

    Attributes
    ----------
    nnz
        Stored entries. An undirected edge between two nodes is two.
    weighted
        Whether values are stored; otherwise each entry is 1.
    report
        What the ingest saw and did, for a matrix that was read from files.
    store
        The store that holds it.
    """

    def __init__(self, store: Store, labels: tuple[Panel, Panel] | None = None) -> None:
        source = Tiled.from_store(store)
        rows = read_ids(store, "row_ids", source.shape[0])
        shared = store.attributes.get("shared_ids")
        columns = rows if shared else read_ids(store, "col_ids", source.shape[1])
        super().__init__(source, *(labels or (rows, columns)))
        self.store, self.nnz, self._renamed = store, source.tiles.nnz, labels is not None

    def with_ids(self, row_ids: Any = None, col_ids: Any = None) -> "SparseMatrix":
        """The same matrix with other ids. The store keeps its own, and `to_zarr` writes these."""
        renamed = super().with_ids(row_ids, col_ids)
        return SparseMatrix(self.store, (renamed.row_labels, renamed.col_labels))

    @property
    def report(self) -> dict[str, Any]:
        return dict(self.store.attributes.get("report", {}))

    def to_zarr(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Copy the store, with its report."""
        location = Location.of(path, storage_options)
        with write_store(location, self.store.kind, overwrite=overwrite) as writer:
            writer.attributes |= self.store.attributes
            for name in self.store:
                if not (self._renamed and name.startswith(_IDS)):
                    writer.add(name, self.store[name])
            if self._renamed:
                self._write_ids(writer)

    def _write_ids(self, writer: StoreWriter) -> None:
        shared = self.row_labels is self.col_labels
        # With no source, a later read of the original files cannot take this store for theirs.
        writer.attributes |= {"shared_ids": shared, "source": None}
        write_ids(writer, "row_ids", self.row_labels)
        if not shared:
            write_ids(writer, "col_ids", self.col_labels)

    def facts(self) -> dict[str, str]:
        lasting = self.store.keep_alive is None and not self._renamed
        return super().facts() | ({"store": str(self.store.location)} if lasting else {})
