"""A command's INPUT: which reader it needs, and what the work will cost."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from streamsvd.cli.reading import TABLE_ONLY, TABLE_OPTIONS
from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.source import Source, Traits
from streamsvd.readers.edges.edgelist import edge_recipe, first_rows, read_edgelist
from streamsvd.readers.edges.history import require_appendable
from streamsvd.readers.edges.mtx import mtx_recipe, read_mtx
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.edges.samples import FirstRows
from streamsvd.readers.formats import format_of, read_file
from streamsvd.readers.opening import as_operator
from streamsvd.readers.tables.reading import read_table
from streamsvd.readers.text.files import find_files
from streamsvd.runtime.location import Location
from streamsvd.runtime.needs import Need, require_needs
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import require_space, scratch_place
from streamsvd.runtime.settings import format_size
from streamsvd.solvers.costs import estimate
from streamsvd.solvers.krylov import BlockKrylov
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.rank import CANDIDATES
from streamsvd.storage.group import Store
from streamsvd.storage.manifest import is_store

_STORE_OPTIONS = ("store", "overwrite")

#: A command's stages after it has opened a matrix.
Needs = Callable[[Operator], Iterable[Need]]


class CommandInput:
    """`format` is a name from the table of formats. Several paths are always ``"rows"``."""

    def __init__(self, paths: list[str], reading: dict[str, Any], table: bool = False) -> None:
        only = Location.of(paths[0]) if len(paths) == 1 else None
        self.source: Any = paths if only is None else paths[0]
        self.format = "rows" if only is None else format_of(only).name
        self.in_place = self.format not in ("rows", "mtx")
        self.reading = reading
        self.table = table and self.format == "rows"
        if "key" in reading and not self.in_place:
            raise InputError("--key is for one Zarr group, or HDF5, NetCDF or 10x file.")
        if self.table:
            if unused := sorted(set(reading) - {*TABLE_OPTIONS, "bipartite"}):
                raise InputError(f"--{unused[0].replace('_', '-')} does not apply to a table.")
            self.reading = {name: reading[name] for name in TABLE_OPTIONS if name in reading}
        elif self.format == "rows":
            if unused := sorted(set(reading).intersection(TABLE_ONLY)):
                raise InputError(
                    f"--{unused[0]} does not apply to edges. For a table, add --table."
                )
        else:
            taken = ("key",) if self.in_place else (*_STORE_OPTIONS, "dtype")
            self.reading = {name: reading[name] for name in taken if name in reading}
            if "store" in reading and self.in_place:
                raise InputError(
                    f"{only} is a matrix already, which every command reads as it is. To copy it "
                    "to a store all the same, add --table."
                )
            # Whether rows and columns are different things is a question for any matrix.
            if unused := sorted(set(reading) - {*taken, "overwrite", "bipartite"}):
                option = "--" + unused[0].replace("_", "-")
                raise InputError(f"{only} is a matrix already, so {option} does not apply to it.")

    @property
    def is_ingested(self) -> bool:
        """Whether opening it takes a sort, before which its shape may be unknown."""
        return not (self.in_place or self.table)

    def load(self) -> Operator:
        if self.table:
            return as_operator(read_table(self.source, **self.reading))
        if self.in_place:
            return as_operator(read_file(Location.of(self.source), **self.reading))
        return (read_mtx if self.format == "mtx" else read_edgelist)(self.source, **self.reading)

    def first_rows(self) -> FirstRows | None:
        """The start of a file of rows. None if it cannot be read, which `load` will explain."""
        if self.format == "rows":
            options = self._edge_options()
            with suppress(InputError):
                return first_rows(find_files(self.source, encoding=options.encoding), options)
        return None

    def _edge_options(self) -> EdgeOptions:
        known = EdgeOptions.__annotations__
        return EdgeOptions(**{name: self.reading[name] for name in self.reading if name in known})

    def plan(self, k: int | str | None, solver: Solver | None, needs: Needs) -> dict[str, str]:
        """What `needs` would take of an input that is not ingested. Refuses what cannot fit."""
        A = self.load()
        stages = require_needs(needs(A))
        if "solve" not in stages:
            return A.facts() | current_plan().facts() | stages
        require_rank(k, A)
        count = k if isinstance(k, int) else min(CANDIDATES, *A.shape)
        return A.facts() | estimate(A, count, solver or BlockKrylov()).facts() | stages

    def ingest_plan(self, k: int | str | None, needs: Needs | None) -> dict[str, str]:
        """What an ingest would take, and `needs` too if the shape is known before it."""
        options = self._edge_options()
        files = find_files(self.source, encoding=options.encoding)
        is_mtx = self.format == "mtx"
        earlier = None
        if self.reading.get("append") and is_store(place := Location.of(self.reading["store"])):
            require_appendable(earlier := Store(place))
        if is_mtx:
            recipe = mtx_recipe(files[0], options.dtype)
        else:
            recipe = edge_recipe(files, options, earlier=earlier)
        store_bytes = recipe.store_bytes + (earlier.nbytes if earlier else 0)
        require_space(recipe.scratch_bytes, "This ingest")
        if self.reading.get("store") is not None:
            require_space(store_bytes, "The store", Location.of(self.reading["store"]))
        input_bytes = sum(file.size or 0 for file in files)
        facts = {
            "input": f"{format_size(input_bytes)}, about {recipe.records:,} records",
            "passes": "1 over the input",
            **current_plan().facts(),
            "scratch": f"about {format_size(recipe.scratch_bytes)} in {scratch_place()}",
            "store": f"about {format_size(store_bytes)}",
        }
        if needs is not None and all(recipe.shape):
            return facts | require_needs(needs(_blank_matrix(recipe.shape, recipe.dtype)))
        if k is not None:
            facts["solve"] = "depends on the number of nodes: ingest first, then plan on the store"
        return facts


def require_rank(k: object, A: Operator) -> None:
    if isinstance(k, int) and k > (most := min(A.shape)):
        shape = "{:,} x {:,}".format(*A.shape)
        raise InputError(f"-k {k} is too many for a {shape} matrix. Choose at most {most}.")


def least_matrix(k: object) -> Operator:
    """The smallest matrix that has rank `k`. What does not fit for it fits for none."""
    return _blank_matrix((k, k) if isinstance(k, int) else (1, 1), np.dtype(np.float32))


def _blank_matrix(shape: tuple[int, int], dtype: np.dtype[Any]) -> Operator:
    return Operator(Source(shape, dtype, Traits()))
