"""NumPy input against in-memory tools, each at the cheapest setting found that is accurate."""

import numpy as np

from bench import graphs
from bench.harness import DATA, best_of

TITLE = "Dense float32 in RAM: 20 singular vectors to a subspace error of 5e-3"
TARGETS = {"scikit-learn randomized_svd": 1, "SciPy PROPACK": 1, "A'A and LAPACK": 1}
SHAPES = [(40_000, 4_000), (4_000, 40_000), (100_000, 1_000), (500_000, 200)]
K = 20


def prepare():
    pass


def cases(solve, repeats=2):
    """`solve` gives the vectors of the short side. The spectrum falls as j^-1/2."""
    rows = []
    for shape in SHAPES:
        rng, short = np.random.default_rng(0), min(shape)
        A = rng.random(shape, np.float32)
        A -= 0.5
        tall = A if shape[0] > shape[1] else A.T
        tall *= np.arange(1, short + 1, dtype=np.float32) ** -0.5
        seconds, vectors = best_of(repeats, lambda A=A: solve(A))
        error = graphs.subspace_error(vectors, exact(shape, tall))
        rows.append({"case": "{:,} x {:,}".format(*shape), "seconds": seconds, "error": error})
    return rows


def exact(shape, tall):
    file = DATA / "dense-{}x{}-exact.npy".format(*shape)
    if not file.exists():
        np.save(file, leading((tall.T @ tall).astype(float)))
    return np.load(file)


def leading(gram):
    from scipy.linalg import eigh

    return eigh(gram, subset_by_index=(len(gram) - K, len(gram) - 1))[1]


def short_side(U, _, Vt):
    return min(U, Vt.T, key=len)


def ours():
    import streamsvd as ss

    return cases(lambda A: short_side(*ss.svd(A, K, tol=2e-3, rng=0)))


def scikit_learn():
    from sklearn.utils.extmath import randomized_svd

    options = {"n_oversamples": 28, "n_iter": 6, "random_state": 0}
    return cases(lambda A: short_side(*randomized_svd(A, K, **options)), repeats=1)


def propack():
    from scipy.sparse.linalg import svds

    def solve(A):
        tall = A if A.shape[0] > A.shape[1] else A.T  # the other way round it is less accurate
        return short_side(*svds(tall, K, tol=3e-2, solver="propack", rng=0))

    return cases(solve, repeats=1)


def through_gram():
    def solve(A):
        tall = A if A.shape[0] > A.shape[1] else A.T
        vectors = leading(tall.T @ tall)
        tall @ vectors  # the other side's vectors are part of the job
        return vectors

    return cases(solve, repeats=1)


CONTENDERS = {
    "streamsvd": ours,
    "scikit-learn randomized_svd": scikit_learn,
    "SciPy PROPACK": propack,
    "A'A and LAPACK": through_gram,
}
