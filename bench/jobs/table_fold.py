"""One pass over a table: the cross-products of its columns."""

import numpy as np

from bench.harness import DATA, best_of

TITLE = "Cross-products of 4 columns under a 1 GB limit: Parquet in one row group, and CSV"
NAMES = list("abcd")
FILES = {
    "100 million rows of Parquet": (DATA / "one-row-group.parquet", 100_000_000),
    "5 million rows of CSV": (DATA / "rows.csv", 5_000_000),
}


def prepare():
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    for path, n_rows in FILES.values():
        if not path.exists():
            rng, unfinished = np.random.default_rng(0), path.with_suffix(".partial")
            part = pa.table({name: rng.random(1_000_000, np.float32) for name in NAMES})
            table = pa.concat_tables([part] * (n_rows // len(part)))
            if path.suffix == ".csv":
                pyarrow.csv.write_csv(table, unfinished)
            else:  # pyarrow's own writer stops a row group at 2^26 rows
                import polars as pl

                frame = pl.from_arrow(table)
                frame.write_parquet(unfinished, row_group_size=n_rows, compression="snappy")
                assert pq.read_metadata(unfinished).num_row_groups == 1
            unfinished.rename(path)


def cases(first_square):
    rows = []
    for case, (path, n_rows) in FILES.items():
        seconds, total = best_of(2, lambda path=path: first_square(path))
        assert abs(total / n_rows - 1 / 3) < 1e-2
        rows.append({"case": case, "seconds": seconds, "rows_a_second": n_rows / seconds})
    return rows


def ours():
    import streamsvd as ss

    def products(block, start):
        return np.array([block[a] @ block[b] for a in NAMES for b in NAMES if a <= b])

    with ss.config(memory_limit="1GB"):
        return cases(lambda path: ss.read_table(path).fold_rows("cross", products, NAMES)[0])


def duck():
    import duckdb

    connection = duckdb.connect()  # under a 1 GB limit it cannot read this row group
    sums = ", ".join(f"sum({a}::DOUBLE * {b})" for a in NAMES for b in NAMES if a <= b)
    return cases(lambda path: connection.sql(f"SELECT {sums} FROM '{path}'").fetchall()[0][0])


CONTENDERS = {"streamsvd": ours, "DuckDB, no limit": duck}
