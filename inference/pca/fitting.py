"""A whole PCA fit: describe the features, choose the decomposition, and learn the noise."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError, MemoryArray, Operator, Panel, Solver, TieWarning

from ..lowrank.observed import unobserved_ids
from .components import Decomposition, Spectrum
from .features import Features, Scaling, describe
from .scores import Latent

_FIRST_GUESS = 14


@dataclass(frozen=True)
class Settings:
    """The parameters of `PCA`, checked."""

    n_components: Any
    method: str
    diagonal: str
    standardize: bool
    absent: str
    tol: float | None
    solver: Solver | None
    seed: int

    def __post_init__(self) -> None:
        engine.require_choice("method", self.method, ("centered", "hollow"))
        engine.require_choice("diagonal", self.diagonal, ("observed", "imputed"))
        engine.require_choice("absent", self.absent, ("zero", "missing"))
        if self.tol is not None:
            engine.require_between("tol", self.tol, 0, 1)
        k = self.n_components
        whole = isinstance(k, int | np.integer) and not isinstance(k, bool) and k >= 1
        if not (whole or k is None or (isinstance(k, float | np.floating) and 0 < k < 1)):
            raise InputError(
                f"n_components must be a positive integer, a share between 0 and 1, or None, "
                f"not {k!r}."
            )
        if self.diagonal == "imputed" and (self.method == "hollow" or self.solver or not whole):
            raise InputError(
                "diagonal='imputed' needs method='centered' and a whole n_components, and has its "
                "own solver."
            )


@dataclass(frozen=True)
class Fit:
    """`scores` are those of the data, if the solve gave them."""

    features: Features
    latent: Latent
    eigenvalues: Array
    ratios: Array
    scores: Panel | None
    unobserved: tuple[Array, Array]
    n_passes: int
    converged: bool | None


def fit(A: Operator, settings: Settings) -> Fit:
    with engine.job("pca") as running:
        first_pass = running.passes
        if isinstance(settings.n_components, int | np.integer):
            _require_components(settings.n_components, *A.shape)
        features = describe(A, settings.absent == "missing")
        n_features = int(np.count_nonzero(features.moments.counts))
        if features.n_samples < 2:
            raise InputError(
                f"PCA needs two samples with entries, not {features.n_samples} sample."
            )
        unobserved = _report_unobserved(A, features)
        scaling, total = _scaling(features, settings)
        problem = Decomposition(A, features, scaling, settings.tol, settings.solver, settings.seed)
        found = _spectrum(
            _chosen(problem, settings), settings, features.n_samples, n_features, total
        )

        signs, variances = _signs(found.vectors), np.maximum(found.values, 0)
        (vectors,) = engine.combine_columns([found.vectors], np.diag(signs))
        scores, most = None, min(features.n_samples, n_features)
        if found.unit_scores is not None and settings.solver is None:
            lengths = signs * np.sqrt(variances * (A.shape[0] - 1))
            scores = engine.lazy(lambda rows: rows * lengths.astype(rows.dtype), found.unit_scores)
        if features.complete:
            left = most - len(variances)
            noise = max(total - variances.sum(), 0) / left if left else 0.0
            latent = Latent(vectors, variances, noise, scaling)
        else:
            latent = Latent(vectors, variances, total / n_features / 2, scaling)
            latent = latent.with_learned_noise(A, features)
        # With gaps, negative eigenvalues let the positive ones add up to more than the total.
        ratios = variances / (max(total, variances.sum()) or 1)
        passes = running.passes - first_pass
    return Fit(features, latent, found.values, ratios, scores, unobserved, passes, found.converged)


def _chosen(problem: Decomposition, settings: Settings) -> Callable[[int], Spectrum]:
    if settings.method == "hollow":
        return problem.as_published
    if settings.diagonal == "imputed":
        return problem.with_imputed_diagonal
    return problem.ordinary if problem.features.complete else problem.with_gaps


def _spectrum(
    solve: Callable[[int], Spectrum], settings: Settings, samples: int, features: int, total: float
) -> Spectrum:
    wanted, most = settings.n_components, min(samples, features)
    if wanted is None or wanted >= 1:
        _require_components(wanted or most, samples, features)
        return solve(int(wanted or most))
    count = min(_FIRST_GUESS, most)
    while True:
        with warnings.catch_warnings(action="ignore", category=TieWarning):
            found = solve(count)
        k = int(np.count_nonzero(np.cumsum(np.maximum(found.values, 0)) <= wanted * total)) + 1
        if k <= count or count == most:
            scores = found.unit_scores and engine.take_columns(found.unit_scores, slice(0, k))
            vectors = engine.take_columns(found.vectors, slice(0, k))
            return Spectrum(found.values[:k], vectors, found.converged, scores)
        count = min(3 * count, most)


def _signs(vectors: Panel) -> Array:
    """The sign of each largest loading, as in scikit-learn, unless only rounding decides it."""
    high, low = engine.reduce_rows("signs", engine.column_extremes, vectors, combine=np.maximum)
    tied = np.isclose(high, low, rtol=1e-6, atol=0)
    return np.where(tied, engine.leading_signs(vectors) if tied.any() else 1, np.sign(high - low))


def _require_components(k: Any, samples: int, features: int) -> None:
    if k > min(samples, features):
        raise InputError(
            f"n_components={k} is more than {samples:,} sample(s) with entries in {features:,} "
            f"feature(s) can support. Choose at most {min(samples, features)}."
        )


def _scaling(features: Features, settings: Settings) -> tuple[Scaling, float]:
    """How features are standardised, and their total variance after that."""
    means, spreads = features.moments.means, np.sqrt(features.variances(0))
    scales = np.where(spreads > 0, spreads, 1) if settings.standardize else np.ones(len(means))
    if settings.method == "hollow":
        total = np.sum((spreads**2 + means**2) / scales**2)
        return Scaling(np.zeros(len(means)), scales, spreads), float(total)
    return Scaling(means, scales, spreads), float(np.sum(features.variances(1) / scales**2))


def _report_unobserved(A: Operator, features: Features) -> tuple[Array, Array]:
    if features.row_counts is None:
        return np.empty(0, A.row_labels.dtype), np.empty(0, A.col_labels.dtype)
    samples = unobserved_ids(A.row_labels, features.row_counts)
    columns = unobserved_ids(A.col_labels, MemoryArray(features.moments.counts))
    if len(samples) or len(columns):
        engine.warn(
            f"{len(samples):,} sample(s) and {len(columns):,} feature(s) have no observed entry, "
            "and get zero scores or loadings. See unobserved_samples_ and unobserved_features_.",
        )
    return samples, columns
