"""A command's INPUT: which reader it needs, and what the work will cost."""

import re
from typing import Any

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.readers.edges.edgelist import estimate_ingest, read_edgelist
from streamsvd.readers.edges.mtx import estimate_mtx, read_mtx
from streamsvd.readers.opening import MATRIX_MARKET, as_operator
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import require_space, scratch_place
from streamsvd.runtime.settings import format_size
from streamsvd.solvers.costs import estimate
from streamsvd.solvers.krylov import BlockKrylov
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.rank import CANDIDATES
from streamsvd.storage.group import is_store

_ARRAY = re.compile(r"\.(zarr(/.*)?|npy|npz|h5ad)$", re.IGNORECASE)
_TABLE_OPTIONS = ("sep", "header", "decimal", "encoding")


class Input:
    def __init__(self, paths: list[str], reading: dict[str, Any], table: bool = False) -> None:
        only = Location.of(paths[0]) if len(paths) == 1 else None
        self.source: Any = paths if only is None else paths[0]
        self.in_place = only is not None and bool(_ARRAY.search(only.url) or is_store(only))
        self.matrix_market = only is not None and bool(MATRIX_MARKET.search(only.url))
        self.reading = reading
        self.table = table and not (self.in_place or self.matrix_market)
        if self.table:
            if unused := sorted(set(reading) - set(_TABLE_OPTIONS)):
                raise InputError(f"--{unused[0].replace('_', '-')} does not apply to a table.")
        elif self.in_place or self.matrix_market:
            taken = () if self.in_place else ("store", "overwrite", "dtype")
            self.reading = {name: reading[name] for name in taken if name in reading}
            # Whether rows and columns are different things is a question for any matrix.
            if unused := sorted(set(reading) - {*taken, "overwrite", "bipartite"}):
                option = "--" + unused[0].replace("_", "-")
                raise InputError(f"{only} is a matrix already, so {option} does not apply to it.")

    def load(self) -> Operator:
        if self.table:
            from streamsvd.readers.tables.reading import read_table

            return as_operator(read_table(self.source, **self.reading))
        if self.in_place:
            return as_operator(self.source)
        return (read_mtx if self.matrix_market else read_edgelist)(self.source, **self.reading)

    def plan(self, k: int | str | None, solver: Solver | None) -> dict[str, str]:
        """What reading this and solving for `k` values would take. Refuses what cannot fit."""
        if self.in_place or self.table:
            A = self.load()
            count = min(k if isinstance(k, int) else CANDIDATES, *A.shape)
            planned = estimate(A, count, solver or BlockKrylov())
            planned.require()
            return A.facts() | planned.facts()
        sizes = (estimate_mtx if self.matrix_market else estimate_ingest)(
            self.source, **self.reading
        )
        require_space(sizes["scratch_bytes"], "This ingest")
        facts = {
            "input": f"{format_size(sizes['input_bytes'])}, about {sizes['records']:,} records",
            "passes": "1 over the input",
            "memory limit": format_size(current_plan().memory_limit),
            "scratch": f"about {format_size(sizes['scratch_bytes'])} in {scratch_place()}",
            "store": f"about {format_size(sizes['store_bytes'])}",
        }
        if k is not None:
            facts["solve"] = "depends on the number of nodes: ingest first, then plan on the store"
        return facts
