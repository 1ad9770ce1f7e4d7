"""Generated tables for the causal jobs: Parquet files of a million rows each."""

import numpy as np

from bench.harness import DATA

FILE_ROWS = 1_000_000


def parquet_files(name, millions):
    return [str(DATA / name / f"{index:03}.parquet") for index in range(millions)]


def write_parquet(name, millions, draw):
    """Write the files that are missing, from ``draw(rows, rng)``, with float32 numbers."""
    (DATA / name).mkdir(exist_ok=True)
    unfinished = DATA / name / "unfinished"
    for index, path in enumerate(parquet_files(name, millions)):
        if not (DATA / path).exists():
            rows = draw(FILE_ROWS, np.random.default_rng(index))
            rows = rows.astype(dict.fromkeys(rows.select_dtypes(float), np.float32))
            rows.to_parquet(unfinished, use_dictionary=list(rows.select_dtypes(int)))
            unfinished.rename(path)
