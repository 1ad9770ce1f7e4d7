"""From a file to a symmetric matrix with its ids. Peers build a SciPy matrix in memory.

streamsvd also writes the matrix to disk, with checksums. The clock starts after the imports.
"""

import gzip
import os
import shutil
import time
from functools import partial

import numpy as np

from bench import graphs
from bench.harness import DATA

TITLE = "G1 from a file to a matrix with its ids"
FILES = {
    "integer text": "G1.txt",
    "gzip": "G1.txt.gz",
    "text ids": "G1-names.txt",
    "Parquet": "G1.parquet",
}


def prepare():
    import polars as pl

    source = graphs.text_file("G1")
    for case, name in FILES.items():
        unfinished = DATA / f"{name}.partial"
        if (DATA / name).exists():
            continue
        if case == "gzip":
            with open(source, "rb") as text, gzip.open(unfinished, "wb", 1) as packed:
                shutil.copyfileobj(text, packed)
        elif case == "Parquet":
            polars_frame(source).write_parquet(unfinished)
        else:
            names = polars_frame(source).select(
                pl.format("user_{}", end).alias(end) for end in "ab"
            )
            names.write_csv(unfinished, include_header=False, separator="\t")
        os.replace(unfinished, DATA / name)


def polars_frame(path):
    import polars as pl

    if path.suffix == ".parquet":
        return pl.read_parquet(path)
    kind = pl.Categorical if "names" in path.name else pl.Int32
    return pl.read_csv(path, has_header=False, separator="\t", schema={"a": kind, "b": kind})


def with_streamsvd(path, memory_limit=None):
    import streamsvd as ss

    with ss.config(memory_limit=memory_limit):
        return ss.read_edgelist(path)


def with_polars(path):
    frame = polars_frame(path)
    return matrix_of(*(frame[end].to_physical().to_numpy() for end in "ab"))


def with_duckdb(path, memory_limit="8GB"):
    import duckdb

    settings = {"memory_limit": memory_limit, "preserve_insertion_order": False}
    database = duckdb.connect(config=settings | {"temp_directory": str(DATA / "duckdb.tmp")})
    database.execute("SET enable_progress_bar = false")
    kind = "VARCHAR" if "names" in path.name else "INTEGER"
    options = f"auto_detect=false, header=false, delim='\t', columns={{a: '{kind}', b: '{kind}'}}"
    edges = f"'{path}'" if path.suffix == ".parquet" else f"read_csv('{path}', {options})"
    if kind == "VARCHAR":
        database.execute(
            f"""CREATE TABLE edges AS FROM {edges};
            CREATE TABLE ids AS SELECT id, (row_number() OVER () - 1)::INTEGER AS position
            FROM (SELECT a AS id FROM edges UNION SELECT b FROM edges)"""
        )
        edges = """(SELECT x.position AS a, y.position AS b
            FROM edges JOIN ids x ON a = x.id JOIN ids y ON b = y.id)"""
    columns = database.sql(f"SELECT a, b FROM {edges}").fetchnumpy()
    return matrix_of(columns["a"], columns["b"])


def matrix_of(first, second):
    """Number small integer ids through a table, which is the fastest way in memory."""
    seen = np.zeros(max(first.max(), second.max()) + 1, bool)
    seen[first] = seen[second] = True
    if not seen.all():
        positions = np.cumsum(seen, dtype=np.int32) - 1
        first, second = positions[first], positions[second]
    return graphs.adjacency((first, second), int(seen.sum()))


def timed(read, cases=tuple(FILES)):
    rows, sample = [], DATA / "ingest-names.txt"
    sample.write_text("x\ty\ny\tz\n")
    read(sample)
    for case in cases:
        start = time.perf_counter()
        entries = read(DATA / FILES[case]).nnz
        rows.append({"case": case, "seconds": time.perf_counter() - start, "entries": entries})
    return rows


CONTENDERS = {
    "streamsvd": partial(timed, with_streamsvd),
    "streamsvd, 1 GB limit": partial(timed, partial(with_streamsvd, memory_limit="1GB")),
    "Polars + SciPy": partial(timed, with_polars),
    "DuckDB + SciPy": partial(timed, with_duckdb),
    "DuckDB limited to 600 MB + SciPy": partial(
        timed, partial(with_duckdb, memory_limit="600MB"), ["text ids"]
    ),
}
