"""A sparse matrix that was sorted into a store."""

import os
from typing import Any

from streamsvd.operators.base import Operator
from streamsvd.operators.sparse import Tiled
from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store, write_store
from streamsvd.storage.ids import read_ids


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

    def __init__(self, store: Store) -> None:
        source = Tiled.from_store(store)
        rows = read_ids(store, "row_ids", source.shape[0])
        shared = store.attributes.get("shared_ids")
        columns = rows if shared else read_ids(store, "col_ids", source.shape[1])
        super().__init__(source, rows, columns)
        self.store, self.nnz = store, source.tiles.nnz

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
                writer.add(name, self.store[name])

    def facts(self) -> dict[str, str]:
        lasting = self.store.keep_alive is None
        return super().facts() | ({"store": str(self.store.location)} if lasting else {})
