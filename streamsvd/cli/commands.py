"""The commands ``ingest``, ``info`` and ``svd``."""

import math
from typing import Any

import click
import numpy as np

from streamsvd.cli.common import (
    Rank,
    inputs_argument,
    load_input,
    overwrite_option,
    runtime_options,
    solving_options,
)
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs
from streamsvd.cli.reading import reading_options, table_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.errors import InputError
from streamsvd.opening import open as open_path
from streamsvd.operators.base import Operator
from streamsvd.runtime.location import Location
from streamsvd.runtime.needs import Need
from streamsvd.runtime.settings import format_size
from streamsvd.solvers import api
from streamsvd.solvers.costs import solve_need, vectors_need
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.results import SVDResult, read_result
from streamsvd.storage.group import ESTIMATORS, Store
from streamsvd.storage.manifest import is_store
from streamsvd.storage.placing import require_writable
from streamsvd.storage.tiles import KIND


@explained_command(
    topic="Stores",
    short_help="Convert text to a store, which later commands open at once.",
    common="--directed --bipartite --source --target --weight --table --append --overwrite",
    examples={
        "Store an undirected graph": "edges.txt graph.zarr",
        "Add more edges to it": "new-edges.txt graph.zarr --append",
        "Store ratings, with users as rows and films as columns": "ratings.csv ratings.zarr "
        "--bipartite --source user --target film --weight rating",
    },
)
@inputs_argument
@click.argument("store")
@overwrite_option
@click.option("--append", is_flag=True, help="Add these edges to those that STORE has.")
@reading_options
@runtime_options
def ingest(inputs: tuple[str, ...], store: str, append: bool, **reading: Any) -> None:
    """Sort edge lists or a Matrix Market file into a store, or with --table copy rows there.

    A store that was made from the same files and options is reused. With --append, the store
    becomes what one ingest of its edges and the new ones would give. The command info prints the
    store's full report.
    """
    if append and reading["overwrite"]:
        raise InputError("--append keeps the store's edges, so it cannot go with --overwrite.")
    if append:
        reading["append"] = True
    if reading.get("table"):
        A, is_reused = _copy_table(inputs, store, **reading), False
    else:
        replaces = append or reading["overwrite"]
        check_outputs({"store": store}, None, replaces, *inputs, require=_require_store_place)
        is_reused = is_store(Location.of(store)) and not replaces
        A = load_input(inputs, store=store, **reading)
    found: dict[str, str] = {
        name: f"{A.report[name]:,}" for name in ("lines", "records") if name in A.report
    }
    found["store"] = f"{format_size(Store(Location.of(store)).nbytes)}, for {A.dtype.name}"
    if is_reused:
        found["store"] += "; reused, as it was made from the same files and options"
    read = what_was_read(inputs, A)
    if append:  # the counts are those of the whole store
        read["read"] += f", after what {store} held"
    summarise(read, found, {} if is_reused else {"store": store}, keep_with=None)


def _copy_table(inputs: tuple[str, ...], store: str, overwrite: bool, **reading: Any) -> Operator:
    def needs(A: Operator) -> list[Need]:
        return [Need("store", written=A.dtype.itemsize * math.prod(A.shape), output=store)]

    check_outputs({"store": store}, None, overwrite, *inputs, require=require_writable)
    A = load_input(inputs, needs=needs, **reading)
    A.to_zarr(store, overwrite=overwrite)
    return A


def _require_store_place(place: Location, replaces: bool) -> None:
    if replaces or not is_store(place):  # or else it is only read
        require_writable(place, True)


@explained_command(
    topic="Stores",
    short_help="Say what a store, a saved result or a table holds.",
    common="--verify --table --key",
    examples={
        "Describe a store, and check that no file of it is damaged": "graph.zarr --verify",
        "List a table's columns of numbers and of text": "survey.csv --table",
    },
)
@click.argument("path", metavar="STORE")
@click.option("--verify", is_flag=True, help="Read every file, and check its checksum.")
@table_options
@runtime_options
def info(path: str, verify: bool, **reading: Any) -> None:
    """Describe a store, a saved result or model, an array, or with --table a file of rows."""
    location = Location.of(path)
    if not verify and not is_store(location):
        as_table: dict[str, Any] = reading | {"table": True}
        facts = _describe(load_input(path, **as_table) if reading else open_path(path))
    else:
        facts = _describe_store(Store(location), verify)
    summarise(what_was_read([path]), facts, {}, keep_with=None)


def _describe_store(store: Store, verify: bool) -> dict[str, str]:
    if verify:
        store.verify()
    facts = {"kind": store.kind, "format version": str(store.version)}
    facts["size"] = format_size(store.nbytes)
    if store.kind in (KIND, "svd", "eigh"):
        facts |= _describe(open_path(store.location))
    elif store.kind in ESTIMATORS:
        name = ESTIMATORS[store.kind]
        facts["kind"] = f"a fitted {name}, which {name}.load opens in Python"
        facts |= dict(store.attributes.get("summary", ()))
    else:
        facts |= {name: " x ".join(map("{:,}".format, store[name].shape)) for name in store}
    return facts | ({"verified": "every file is sound"} if verify else {})


@explained_command(
    topic="Matrices, tables and ratings",
    short_help="Find the largest singular values and vectors of any matrix.",
    common="-k --output --table --directed --bipartite --memory-limit --overwrite",
    groups={"Solver": "--start"},
    examples={
        "Save a graph's ten largest values and their vectors": "edges.txt -k 10 -o factors.zarr",
        "Let a table's numeric columns choose how many": "answers.csv -k auto --table",
    },
)
@inputs_argument
@click.option(
    "-k",
    type=Rank("auto", "elbow"),
    required=True,
    help="How many values. auto keeps those above the noise.",
)
@click.option(
    "-o", "--output", metavar="NAME", help="Write them, as a .zarr store or a .parquet folder."
)
@click.option(
    "--tol",
    type=float,
    help="The relative residual to reach. [default: 1e-4 for float32, else 1e-8]",
)
@click.option(
    "--max-passes",
    type=click.IntRange(1),
    help="Stop after this many passes. [default: the work of 1,000]",
)
@click.option(
    "--start", metavar="NAME", help="An earlier output, to start from and take signs from."
)
@reading_options
@solving_options
def svd(
    inputs: tuple[str, ...],
    k: Any,
    output: str | None,
    overwrite: bool,
    tol: float | None,
    max_passes: int | None,
    start: str | None,
    solver: Solver | None,
    seed: int,
    **reading: Any,
) -> None:
    """Find the largest singular values of a matrix, with their vectors.

    INPUT is a store, edge lists, a Matrix Market file, a Zarr array, a .npy or an HDF5 file;
    or with --table, CSV or Parquet files whose numeric columns are the matrix.
    """
    outputs = {"values and vectors": output}
    check_outputs(outputs, None, overwrite, *inputs, start, require=_require_result_output)
    earlier = None if start is None else read_result(start)

    def needs(A: Operator) -> list[Need]:
        return [solve_need(A, k, solver), vectors_need(A, k, output)]

    A = load_input(inputs, needs=needs, **reading)
    result = api.svd(A, k, tol=tol, solver=solver, max_passes=max_passes, rng=seed, start=earlier)
    if output is not None:
        as_zarr = Location.of(output).url.lower().endswith(".zarr")
        (result.to_zarr if as_zarr else result.to_parquet)(output, overwrite=overwrite)
    facts = {"singular values": "  ".join(f"{value:.6g}" for value in result.s) or "none"}
    facts["converged"] = result.facts()["converged"]
    if result.residuals is not None:
        facts["largest residual"] = f"{np.max(result.residuals, initial=0):.1e}"
    summarise(what_was_read(inputs, A), facts, outputs, result.n_passes, "-o NAME.zarr")


def _require_result_output(target: Location, overwrite: bool) -> None:
    if target.url.lower().endswith(".zarr"):
        require_writable(target, overwrite, "svd")
    elif target.url.lower().endswith(".parquet"):
        SVDResult.require_parquet_place(target, overwrite)
    else:
        raise InputError(f"The name {target} must end in .zarr or .parquet.")


def _describe(opened: Any) -> dict[str, str]:
    facts: dict[str, str] = opened.facts()
    for name, value in getattr(opened, "report", {}).items():
        if isinstance(value, dict):
            value = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in value.items())
        elif isinstance(value, list):
            value = ", ".join(map(str, value)) or "none"
        facts[name.replace("_", " ")] = f"{value:,}" if type(value) is int else str(value)
    return facts
