"""PCA of complete data in memory, against scikit-learn's fastest solver for each case.

We are held to a subspace error of 1e-3. scikit-learn's settings were the fastest that came near
it, among ``covariance_eigh``, ``arpack`` with looser tolerances and ``randomized`` with more
iterations. In two float32 cases it misses that error a little, and keeps the faster setting.
"""

import numpy as np
import scipy.sparse as sp

from bench.harness import DATA, best_of

TITLE = "PCA of complete data in memory, to subspace error 1e-3"


def dense(rows, columns, dtype):
    """Gaussian rows about a mean, with singular values falling as j^-1/2."""
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    mixing = (turn / np.arange(1, columns + 1) ** 0.5).T.astype(dtype)
    return rng.standard_normal((rows, columns), dtype) @ mixing + rng.random(columns, dtype)


def sparse(rows, columns, a_row, dtype):
    """log1p of word counts, from 30 topics of unequal weight."""
    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 1, columns) * rng.lognormal(0, 1, (30, columns))
    shares = 1 / np.arange(3, 33)
    topics = rng.choice(30, (rows, 2), p=shares / shares.sum())
    words = np.empty((rows, 2, a_row // 2), np.int32)
    for topic, weight in enumerate(weights):
        size = (np.count_nonzero(topics == topic), a_row // 2)
        words[topics == topic] = rng.choice(columns, size, p=weight / weight.sum())
    offsets = np.arange(rows + 1, dtype=np.int32) * a_row
    counts = sp.csr_array((np.ones(words.size, dtype), words.ravel(), offsets), (rows, columns))
    counts.sum_duplicates()
    return counts.log1p()


EIGH, ARPACK = {"svd_solver": "covariance_eigh"}, {"svd_solver": "arpack"}
# Name: (data, components, scikit-learn's settings).
CASES = {
    "dense 300,000 x 200 float64": (lambda: dense(300_000, 200, np.float64), 10, EIGH),
    "dense 100,000 x 1,000 float32": (lambda: dense(100_000, 1000, np.float32), 20, EIGH),
    "dense 20,000 x 4,000 float32": (
        lambda: dense(20_000, 4000, np.float32),
        20,
        ARPACK | {"tol": 0.03},
    ),
    "sparse 200,000 x 20,000 float32": (
        lambda: sparse(200_000, 20_000, 100, np.float32),
        20,
        ARPACK | {"tol": 0.02},
    ),
    "sparse 100,000 x 30,000 float64": (
        lambda: sparse(100_000, 30_000, 100, np.float64),
        10,
        ARPACK | {"tol": 0.03},
    ),
}


def file(case, ending):
    return DATA / f"pca-{'-'.join(case.replace(',', '').split())}{ending}"


def read(case):
    return sp.load_npz(file(case, ".npz")) if "sparse" in case else np.load(file(case, ".npy"))


def prepare():
    from sklearn.decomposition import PCA

    for case, (make, k, _) in CASES.items():
        if not file(case, "-exact.npy").exists():
            X = make()
            if sp.issparse(X):
                sp.save_npz(file(case, ".npz"), X, compressed=False)
            else:
                np.save(file(case, ".npy"), X)
            exact = PCA(k, svd_solver="arpack", random_state=0).fit(X.astype(np.float64))
            np.save(file(case, "-exact.npy"), exact.components_)


def measure(estimator_for):
    from streamsvd import d2

    rows = []
    for case, settings in CASES.items():
        X, estimator = read(case), estimator_for(*settings[1:])
        seconds, _ = best_of(3, lambda X=X, estimator=estimator: estimator.fit(X))
        error = d2(estimator.components_.T.astype(np.float64), np.load(file(case, "-exact.npy")).T)
        rows.append({"case": case, "seconds": seconds, "error": error})
    return rows


def ours():
    from streamsvd.inference import PCA

    return measure(lambda k, _: PCA(k, tol=1e-4, random_state=0))


def scikit_learn():
    from sklearn.decomposition import PCA

    return measure(lambda k, settings: PCA(k, random_state=0, **settings))


CONTENDERS = {"streamsvd": ours, "scikit-learn": scikit_learn}
TARGETS = {"scikit-learn": "2 on sparse, 1 on dense"}
