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

from .features import Features, Scaling

# Up to here, forming the covariance matrix takes less time than the passes of a solver.
_FEW_FEATURES = 1024
_SMALL_PRODUCT = 2e8
# With gaps, sampling error dwarfs this.
_GAPPY_TOLERANCE = 1e-4
_IMPUTED_TOLERANCE = 1e-3


class Spectrum(NamedTuple):
    """Eigenvalues, their vectors ``(features, k)``, and unit scores if they came for free."""

    values: Array
    vectors: Panel
    converged: bool | None = True
    unit_scores: Panel | None = None


@dataclass
class Decomposition:
    """One PCA problem, which may be solved for several numbers of components."""

    A: Operator
    features: Features
    scaling: Scaling
    tol: float | None
    solver: Solver | None
    seed: int
    _formed: Array | None = None

    @property
    def _options(self) -> dict[str, Any]:
        return {"solver": self.solver, "rng": self.seed}

    def ordinary(self, k: int) -> Spectrum:
        """PCA of complete data."""
        Y, freedom = self.scaling.complete(self.A), self.A.shape[0] - 1
        if self._forms_matrix(k):
            found = _leading(self._gram(Y) / freedom, k)
            # Squaring must not have cost the last component its digits.
            rounding = np.finfo(self._product_dtype).eps * found.values[0]
            if rounding <= 10 * engine.default_tolerance(Y.dtype) * found.values[-1]:
                return found
        result = engine.svd(Y, k, tol=self.tol, **self._options)
        values = result.s.astype(np.float64) ** 2 / freedom
        return Spectrum(values, result.right, result.converged, result.left)

    def with_gaps(self, k: int) -> Spectrum:
        """The largest eigenvalues, with each feature's observed variance on the diagonal."""
        Q = self._estimate(k, self._shrunken_rates(), self.features.n_samples - 1, self._variances)
        if isinstance(Q, np.ndarray):
            return _leading(Q, k)
        tol = _GAPPY_TOLERANCE if self.tol is None else self.tol
        result = engine.eigh(Q, k, which="largest", tol=tol, **self._options)
        return Spectrum(result.values.astype(np.float64), result.vectors, result.converged)

    def as_published(self, k: int) -> Spectrum:
        """Algorithm 4: one rate, a zero diagonal, and the eigenvalues of largest magnitude."""
        counts, n = self.features.moments.counts, self.A.shape[0]
        rates = np.full(len(counts), counts.mean() / n)
        Q = self._estimate(k, rates, n, np.zeros(len(counts)), may_form=False)
        result = engine.eigh(Q, k, tol=self.tol, **self._options)
        return Spectrum(result.values.astype(np.float64), result.vectors, result.converged)

    def with_imputed_diagonal(self, k: int) -> Spectrum:
        """HeteroPCA: the diagonal is that of the rank-k fit itself."""
        n_features = int(np.count_nonzero(self.features.moments.counts))
        if (n_features - k) ** 2 < n_features + k:
            raise InputError(
                f"The covariances of {n_features} features cannot fix both {k} components and the "
                "diagonal. Ask for fewer components, or use diagonal='observed'."
            )
        zeros = np.zeros(self.A.shape[1])
        Q = self._estimate(k, self._shrunken_rates(), self.features.n_samples - 1, zeros)
        tol = _IMPUTED_TOLERANCE if self.tol is None else self.tol
        return _impute_diagonal(engine.as_operator(Q), k, tol, self.seed)

    @property
    def _variances(self) -> Array:
        return np.asarray(self.features.variances(1) / self.scaling.scales**2)

    def _shrunken_rates(self) -> Array:
        """Each feature's observed share, shrunk to their mean as far as chance explains them."""
        counts, n = self.features.moments.counts, self.features.n_samples
        rates = counts[counts > 0] / n
        mean, chance = rates.mean(), rates.mean() * (1 - rates.mean()) / n
        trust = 1 - chance / rates.var() if rates.var() > chance else 0
        return np.where(counts > 0, mean + trust * (counts / n - mean), 1)

    def _estimate(
        self, k: int, rates: Array, divisor: int, diagonal: Array, may_form: bool = True
    ) -> Any:
        """``Y'Y / (divisor rate_j rate_l)`` with `diagonal`, as an array or else an operator."""
        A, scaling, weights = self.A, self.scaling, 1 / (rates * np.sqrt(divisor))
        if may_form and self._forms_matrix(k):
            matrix = self._gram(scaling.filled(A)) * np.outer(weights, weights)
            np.fill_diagonal(matrix, diagonal)
            return matrix
        counts, means, squares = self.features.moments
        weighted = Scaling(scaling.means, scaling.scales / weights, scaling.spreads)
        Y = weighted.complete(A) if self.features.complete else weighted.filled(A)
        own = (squares + counts * (means - scaling.means) ** 2) / weighted.scales**2
        return Y.gram_operator().add_diagonal(diagonal - own)

    def _forms_matrix(self, k: int) -> bool:
        (n, d), plan = self.A.shape, engine.current_plan()
        few = d <= n and d <= max(_FEW_FEATURES, 8 * k)
        fits = 64 * plan.workers * d * d <= min(plan.free_bytes, plan.result_bytes)
        return self.A.traits.reads_cells and self.solver is None and few and fits

    @property
    def _product_dtype(self) -> np.dtype[Any]:
        small = self.A.shape[0] * self.A.shape[1] ** 2 < _SMALL_PRODUCT
        return np.dtype(np.float64) if small else self.A.dtype

    def _gram(self, Y: Operator) -> Array:
        """``Y'Y`` in one pass, the first time."""
        dtype = self._product_dtype
        if self._formed is None:
            self._formed = _gram_matrix(Y, dtype)
            if not np.isfinite(self._formed).all():
                raise InputError(f"The values are too large to square in {dtype}. Rescale them.")
        return self._formed


def _gram_matrix(Y: Operator, dtype: np.dtype[Any]) -> Array:
    """In tall blocks, since each costs ``features ** 2`` to add."""

    def square(window: Array) -> Array:
        block = window.astype(dtype, copy=False)
        return np.asarray(block.T @ block, np.float64)

    least_rows = max(4 * Y.shape[1], 1024)
    return np.asarray(Y.sweep_rows("covariance", square, least_rows=least_rows).total)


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
        "components, or raise tol.",
        ConvergenceWarning,
    )
    return Spectrum(values, vectors, converged=False)
