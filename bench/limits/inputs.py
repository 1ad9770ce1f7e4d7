"""Generated inputs. Each function writes one to `path`, at the sizes that it is given."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import streamsvd as ss
from bench.ratings import Ratings
from bench.thesis import pce_designs

_FACTORS = 4


def edges(path, nodes, edges):
    ss.datasets.BlockModel(nodes, edges).write(path)


def ratings(path, users, items, ratings):
    columns = Ratings(users, items, ratings).whole()
    pyarrow.csv.write_csv(pa.table(columns, ["user", "item", "rating"]), path)


def matrix(path, rows, columns):
    np.save(path, _low_rank(rows, columns))


def table(path, rows, columns, gaps=0.0):
    values = _low_rank(rows, columns).astype(float).round(3)
    missing = np.random.default_rng(1).random(values.shape) < gaps
    arrays = [pa.array(column, mask=mask) for column, mask in zip(values.T, missing.T, strict=True)]
    pyarrow.csv.write_csv(pa.table(arrays, [f"x{at}" for at in range(columns)]), path)


def gappy_table(path, rows, columns):
    table(path, rows, columns, gaps=0.3)


def notes(path, rows, letters):
    text = [f"note {row} ".ljust(letters, "x") for row in range(rows)]
    pyarrow.csv.write_csv(pa.table({"x": np.arange(rows) % 7, "note": text}), path)


def doses(path, rows, covariates):
    rng = np.random.default_rng(0)
    frame = _covariates(rng, rows, 0, covariates)
    frame["t"] = 0.3 * frame.x0 + 0.7 * rng.random(rows)
    frame["y"] = frame.x1 + (1 + frame.x0) * np.sin(3 * frame.t) + rng.normal(0, 0.3, rows)
    frame.to_parquet(path)


def trial(path, rows, covariates):
    rng = np.random.default_rng(0)
    frame = pce_designs.draw("111", rows, rng)
    frame.assign(x0=rng.random(rows)).join(_covariates(rng, rows, 4, covariates)).to_parquet(path)


def tangled(path, rows, covariates):
    """For both estimators: confounding by a rule, an index and a product, which they must seek."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(covariates, rows)), rng.normal(size=(3, rows))
    hidden = 2 * ((x[0] > 0) & (x[1] > 0)) + np.sin(x.sum(axis=0) / covariates**0.5) + x[2] * x[3]
    frame = pd.DataFrame(x.T).add_prefix("x")
    frame["z"] = (rng.logistic(size=rows) < hidden / 2) * 1
    frame["t"], frame["m"] = hidden + noise[0], frame.z + hidden + noise[1]
    frame["y"] = (frame.t + frame.m) / 2 + hidden + noise[2]
    frame.to_parquet(path)


def _covariates(rng, rows, first, stop):
    return pd.DataFrame({f"x{at}": rng.random(rows) for at in range(first, stop)}, range(rows))


def _low_rank(rows, columns):
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal((size, _FACTORS), np.float32) for size in (rows, columns))
    return left @ right.T + rng.standard_normal((rows, columns), np.float32)
