"""Algorithm 1 beside block Krylov: the distance d2 to the exact eigenvectors, pass for pass."""

import warnings

import numpy as np

import streamsvd as ss

SIZE, PASSES, RUNS = 2000, (3, 4, 6, 8), 5


def block_model(rng):
    same = np.equal.outer(*[np.arange(SIZE) % 2] * 2)
    upper = np.triu(rng.random((SIZE, SIZE)) < np.where(same, 0.8, 0.3) * 4 / SIZE**0.5)
    matrix = (upper | upper.T).astype(float)
    values, vectors = np.linalg.eigh(matrix)
    return matrix, vectors[:, np.argsort(-abs(values))[:2]]


def slow_spectrum(rng):
    basis = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    matrix = basis * np.arange(1, SIZE + 1) ** -0.5 @ basis.T
    return (matrix + matrix.T) / 2, basis[:, :10]


def median_error(matrix, exact, **options):
    found = (ss.eigh(matrix, exact.shape[1], tol=0, rng=run, **options) for run in range(RUNS))
    return f"{np.median([ss.d2(result.eigenvectors, exact) for result in found]):.1g}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", ss.ConvergenceWarning)
    print(f"| matrix | solver | columns | {' | '.join(f'{count} passes' for count in PASSES)} |")
    for name, make, sketches, width in [
        ("two blocks, k = 2", block_model, 8, 12),
        ("values j^-1/2, k = 10", slow_spectrum, 4, 20),
    ]:
        case = make(np.random.default_rng(0))
        thesis = [median_error(*case, solver=ss.RsRSVD(n - 1, sketches, width)) for n in PASSES]
        krylov = [median_error(*case, solver=ss.BlockKrylov(width), max_passes=n) for n in PASSES]
        print(f"| {name} | Algorithm 1 | {sketches * width} | {' | '.join(thesis)} |")
        print(f"| | block Krylov | {width} | {' | '.join(krylov)} |")
