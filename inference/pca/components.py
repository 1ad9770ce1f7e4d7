"""The leading eigenvectors of the covariance matrix, or of what estimates it despite gaps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    Array,
    ConvergenceWarning,
    InputError,
    MemoryArray,
    Operator,
    Panel,
    Solver,
)

from .estimates import Estimate, products_over
from .features import Features, Scaling
from .narrow import NARROW

# Up to here, forming the covariance matrix takes less time than the passes of a solver.
_FEW_FEATURES = 1024
# With fewer multiplications than this, float64 costs no time that anyone would notice.
_SMALL_PRODUCT = 2e8
# With gaps, sampling error dwarfs this.
_GAPPY_TOLERANCE = 1e-4
# The diagonal settles slowly, and each step is a pass.
_IMPUTED_TOLERANCE = 1e-3


class Spectrum(NamedTuple):
    """Eigenvalues, their vectors ``(features, k)``, and unit scores if they came for free."""

    values: Array
    vectors: Panel
    converged: bool | None = True
    unit_scores: Panel | None = None


@dataclass
class Decomposition:
    """One PCA problem, which may be solved for several numbers of components.

    With gaps, the covariance matrix comes from `estimate`. `formed` is the complete data's, if a
    solve has needed it.
    """

    A: Operator
    features: Features
    scaling: Scaling
    tol: float | None
    solver: Solver | None
    seed: int
    estimate: Estimate | None = None
    formed: Array | None = None

    @property
    def _options(self) -> dict[str, Any]:
        return {"solver": self.solver, "rng": self.seed}

    def ordinary(self, k: int) -> Spectrum:
        """PCA of data that is complete, but for empty samples and features."""
        Y, freedom = self._standardised, self.features.n_samples - 1
        if self._forms_matrix(k):
            found = _leading(self._covariance(), k)
            # Squaring must not have cost the last component its digits.
            rounding = np.finfo(self._product_dtype).eps * found.values[0]
            if rounding <= 10 * engine.default_tolerance(Y.dtype) * found.values[-1]:
                return found
        result = engine.svd(Y, k, tol=self.tol, **self._options)
        values = result.s.astype(np.float64) ** 2 / freedom
        return Spectrum(values, result.right, result.converged, result.left)

    def with_gaps(self, k: int) -> Spectrum:
        """The largest eigenvalues of the estimate."""
        assert self.estimate is not None
        Q = self.estimate.covariance
        if isinstance(Q, np.ndarray) and self.solver is None:
            return _leading(Q, k)
        tol = _GAPPY_TOLERANCE if self.tol is None else self.tol
        result = engine.eigh(Q, k, which="largest", tol=tol, **self._options)
        return Spectrum(result.values.astype(np.float64), result.vectors, result.converged)

    def as_published(self, k: int) -> Spectrum:
        """Algorithm 4: one rate, a zero diagonal, and the eigenvalues of largest magnitude."""
        counts, n = self.features.moments.counts, self.A.shape[0]
        divisors = np.full(len(counts), counts.mean() / np.sqrt(n))
        Q = products_over(self.A, self.features, self.scaling, divisors, np.zeros(len(counts)))
        result = engine.eigh(Q, k, tol=self.tol, **self._options)
        return Spectrum(result.values.astype(np.float64), result.vectors, result.converged)

    def with_imputed_diagonal(self, k: int) -> Spectrum:
        """HeteroPCA: the diagonal is that of the rank-k fit itself."""
        if self.estimate is not None:
            Q = engine.as_operator(self.estimate.covariance).add_diagonal(-self.estimate.diagonal)
        elif self._forms_matrix(k):
            Q = engine.as_operator(self._covariance() * (1 - np.eye(self.A.shape[1])))
        else:
            divisors = np.full(self.A.shape[1], np.sqrt(self.features.n_samples - 1))
            Q = products_over(self.A, self.features, self.scaling, divisors, 0 * divisors)
        tol = _IMPUTED_TOLERANCE if self.tol is None else self.tol
        return _impute_diagonal(Q, k, tol, self.seed)

    @property
    def _standardised(self) -> Operator:
        scaling = self.scaling
        return scaling.complete(self.A) if self.features.complete else scaling.filled(self.A)

    def _forms_matrix(self, k: int) -> bool:
        n, d = self.A.shape
        few = d <= n and d <= max(_FEW_FEATURES, 8 * k)
        # A float64 sum of products, and the float32 product of one block.
        fits = d <= NARROW or engine.current_plan().holds_sums(12 * d * d)
        return self.A.traits.reads_cells and self.solver is None and few and fits

    @property
    def _product_dtype(self) -> np.dtype[Any]:
        small = self.A.shape[0] * self.A.shape[1] ** 2 < _SMALL_PRODUCT
        return np.dtype(np.float64) if small else self.A.dtype

    def _covariance(self) -> Array:
        """That of complete data, in one pass, the first time."""
        dtype, Y = self._product_dtype, self._standardised
        if self.formed is None:
            self.formed = _gram_matrix(Y, dtype) / (self.features.n_samples - 1)
            if not np.isfinite(self.formed).all():
                raise InputError(f"The values are too large to square in {dtype}. Rescale them.")
        return self.formed


def loading_signs(vectors: Panel) -> Array:
    """The sign of each largest loading, as in scikit-learn, unless only rounding decides it."""
    high, low = engine.reduce_rows("signs", engine.column_extremes, vectors, combine=np.maximum)
    tied = np.isclose(high, low, rtol=1e-6, atol=0)
    return np.where(tied, engine.leading_signs(vectors) if tied.any() else 1, np.sign(high - low))


def _gram_matrix(Y: Operator, dtype: np.dtype[Any]) -> Array:
    """In tall blocks, since each costs ``features ** 2`` to add."""

    def square(window: Array) -> Array:
        block = window.astype(dtype, copy=False)
        return np.asarray(np.matmul(block.T, block, out=engine.pool.empty((size, size), dtype)))

    def add_to(total: Array, part: Array) -> Array:
        total = total.astype(np.float64, copy=False)
        return np.asarray(np.add(total, part, out=total))

    size = Y.shape[1]
    swept = Y.sweep_rows("covariance", square, combine=add_to, least_rows=max(4 * size, 1024))
    return np.array(swept.total, np.float64)


def _leading(matrix: Array, k: int) -> Spectrum:
    from scipy.linalg import eigh as dense_eigh

    size = len(matrix)
    some = {"subset_by_index": [size - k, size - 1]} if 8 * k < size else {"driver": "evd"}
    values, vectors = dense_eigh(matrix, check_finite=False, **some)
    return Spectrum(values[::-1][:k], MemoryArray(np.ascontiguousarray(vectors[:, ::-1][:, :k])))


def _impute_diagonal(hollow: Operator, k: int, tol: float, seed: int) -> Spectrum:
    """Subspace iteration, since an operator that changes between passes spoils a Krylov basis."""
    size, dtype = hollow.shape[0], hollow.dtype
    product, diagonal = engine.gaussian(size, min(k + 10, size), dtype, seed), np.zeros(size)

    def with_diagonal(product: Panel, block: Panel) -> Panel:
        return engine.map_rows(
            "diagonal", np.add, product, engine.scale_rows(block, MemoryArray(diagonal))
        )

    for step in range(engine.MAX_PASSES):
        block, _ = engine.orthonormalise(product, seed)
        bare = engine.materialise("product", hollow.apply(block))
        projected = engine.cross([block], with_diagonal(bare, block))
        values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        values, rotation = values[::-1][:k], rotation[:, ::-1][:, :k]
        (vectors,) = engine.combine_columns([block], rotation)
        if step:
            explained = np.maximum(values, 0)
            diagonal = engine.load(
                engine.map_rows("diagonal", lambda u, by=explained: u**2 @ by, vectors)
            )
        product = with_diagonal(bare, block)
        (misfit,) = engine.combine_columns(
            [product, vectors], np.vstack([rotation, -np.diag(values)])
        )
        allowed = np.maximum(tol * np.abs(values), 100 * np.finfo(dtype).eps * np.abs(values).max())
        if step > 1 and (engine.column_norms(misfit) <= allowed).all():
            return Spectrum(values, vectors)
    engine.warn(
        f"The imputed diagonal was still changing after {engine.MAX_PASSES} steps. Ask for fewer "
        "components, or raise `tol`.",
        ConvergenceWarning,
    )
    return Spectrum(values, vectors, converged=False)
