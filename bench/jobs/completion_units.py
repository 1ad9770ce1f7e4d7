"""Tables with gaps and mixed units, against scikit-learn's IterativeImputer.

A tenth of the cells are hidden, or for block gaps a third of the columns in 90% of the rows. The
error is the RMSE on them in each column's standard deviations, as a mean over three draws. The
peer is given standardised columns, which helps it most where gaps come in blocks.
"""

import time
import warnings

import numpy as np
import pandas as pd
from sklearn import datasets

from bench.harness import PUBLIC_DATA
from bench.jobs.recommend_public import prepare as prepare

TITLE = "Completion of tables with gaps"
DRAWS = range(3)
FILES = {
    "un98": "un98/un98.csv",
    "gapminder": "gapminder/gapminder.csv.gz",
    "bfi": "bfi/bfi.csv",
    "bwght, set aside": "bwght/bwght.csv",
    "jobs2, set aside": "jobs2/jobs.csv",
}


def simulated(n_rows, n_cols):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(n_rows, 4)) @ rng.normal(size=(4, n_cols))
    return rng.normal(signal, 0.5) * 10 ** rng.uniform(-2, 4, n_cols)


def tables():
    for name, path in FILES.items():
        frame = pd.read_csv(PUBLIC_DATA / path).drop(columns="rownames", errors="ignore")
        yield name, frame.select_dtypes("number").to_numpy(float), False
    yield "breast cancer, block gaps", datasets.load_breast_cancer().data, True
    yield "simulated, block gaps", simulated(2000, 20), True


def hidden_cells(X, in_blocks, seed):
    rng = np.random.default_rng(seed)
    if in_blocks:
        return np.outer(rng.random(len(X)) < 0.9, np.arange(X.shape[1]) < X.shape[1] // 3)
    return (rng.random(X.shape) < 0.1) & ~np.isnan(X)


def ours(G):
    from streamsvd.inference import MatrixCompletion

    return MatrixCompletion(random_state=0).fit(G).predict(*np.indices(G.shape))


def iterative_imputer(G):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    means, deviations = np.nanmean(G, axis=0), np.nanstd(G, axis=0)
    filled = IterativeImputer(random_state=0).fit_transform((G - means) / deviations)
    return filled * deviations + means


def on_each(impute):
    def measured(X, hidden):
        start = time.perf_counter()
        errors = (impute(np.where(hidden, np.nan, X)) - X) / np.nanstd(X, axis=0)
        return time.perf_counter() - start, np.sqrt(np.mean(errors[hidden] ** 2))

    def cases():
        warnings.simplefilter("ignore")  # of empty rows, and of the peer's early stop
        for name, X, in_blocks in tables():
            draws = [measured(X, hidden_cells(X, in_blocks, seed)) for seed in DRAWS]
            seconds, errors = np.transpose(draws)
            yield {"case": name, "seconds": seconds.min(), "error": errors.mean()}

    return lambda: list(cases())


CONTENDERS = {"streamsvd": on_each(ours), "IterativeImputer": on_each(iterative_imputer)}
