"""A whole PCA fit: describe the features, choose the decomposition, and learn the noise."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
    TieWarning,
)

from ..lowrank.observed import unobserved_ids
from .clipping import Bounds
from .components import Decomposition, Spectrum, loading_signs
from .estimates import Estimate, GapModel, estimate_by_rates
from .features import Features, describe
from .narrow import NARROW, estimate_by_em, from_complete_rows, is_affordable
from .overlap import Overlap, find_overlap
from .scores import Latent
from .wide import estimate_by_factors

# Components in the first solve for a share of the variance. They fit one block of the solver.
_FIRST_GUESS = 14
# A smaller tol is for the eigenvectors alone, since sampling error dwarfs these.
_EM_TOLERANCE, _FACTOR_TOLERANCE = 1e-4, 1e-3
# With this much data and independent gaps, EM's many passes would add little to observed shares.
_MANY_ENTRIES, _MANY_TOGETHER = 3e7, 1000


@dataclass(frozen=True)
class Settings:
    """The parameters of `PCA`, checked."""

    n_components: Any
    method: str
    diagonal: str
    standardize: bool
    clip: float | None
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
        if self.clip is not None:
            real = isinstance(self.clip, int | float | np.number) and self.clip is not True
            if not (real and self.clip > 0) or self.method == "hollow":
                raise InputError(
                    "clip must be a positive number of standard deviations, with "
                    f"method='centered', not {self.clip!r} with method={self.method!r}."
                )
        k = self.n_components
        whole = isinstance(k, int | np.integer) and not isinstance(k, bool) and k >= 1
        if not (whole or k is None or (isinstance(k, float | np.floating) and 0 < k < 1)):
            raise InputError(
                f"n_components must be a positive integer, a share between 0 and 1, or None, "
                f"not {k!r}."
            )
        if self.diagonal == "imputed" and (self.method == "hollow" or self.solver or not whole):
            raise InputError(
                "diagonal='imputed' needs method='centered' and a whole `n_components`, and has "
                "its own solver."
            )

    def require_shape(self, samples: int, features: int) -> None:
        """Refuse more components than these numbers of samples and features can support."""
        if not isinstance(k := self.n_components, int | np.integer):
            return
        require_components(k, samples, features)
        if self.diagonal == "imputed" and (features - k) ** 2 < features + k:
            raise InputError(
                f"The covariances of {features} features cannot fix both {k} components and the "
                "diagonal. Ask for fewer components, or use diagonal='observed'."
            )


@dataclass(frozen=True)
class Fit:
    """`scores` are those of the data, if the solve gave them.

    `latent` is the model that the components make. It fills gaps unless there is a `gap_model`.
    Both describe the data after clipping to `bounds`.
    """

    features: Features
    latent: Latent
    gap_model: GapModel | None
    bounds: Bounds | None
    eigenvalues: Array
    ratios: Array
    scores: Panel | None
    unobserved: tuple[Array, Array, Array]
    n_passes: int
    converged: bool | None


def fit(A: Operator, settings: Settings) -> Fit:
    with engine.job("pca") as running:
        first_pass = running.passes
        settings.require_shape(*A.shape)
        features = describe(A, settings.absent == "missing")
        n_features = int(np.count_nonzero(features.moments.counts))
        if features.n_samples < 2:
            raise InputError(
                f"PCA needs two samples with entries, not {features.n_samples} sample."
            )
        settings.require_shape(features.n_samples, n_features)
        scaling, bounds, estimate = features.scaling(settings.standardize), None, None
        if settings.clip is not None:
            A = _clipped(A, bounds := Bounds.of(features, settings.clip))
            features = describe(A, settings.absent == "missing")
            scaling = features.scaling(False)._replace(scales=scaling.scales)
        overlap = None if features.only_empty_lines else find_overlap(A, features)
        unobserved = _report_unobserved(A, features, overlap)
        if settings.method == "hollow":
            total = float(np.sum((scaling.spreads**2 + scaling.means**2) / scaling.scales**2))
            scaling = scaling._replace(means=np.zeros(A.shape[1]))
        elif overlap is None:
            total = float(np.sum(features.variances(1) / scaling.scales**2))
        else:
            estimate = _estimate(A, features, overlap, scaling.scales, settings)
            scaling, total = estimate.scaling, float(estimate.diagonal.sum())
        problem = Decomposition(
            A, features, scaling, settings.tol, settings.solver, settings.seed, estimate
        )
        most = min(features.n_samples, n_features)
        found = _spectrum(_chosen(problem, settings), settings.n_components, most, total)

        variances = np.maximum(found.values, 0)
        vectors, scores = _signed(found, features, settings.solver is None)
        gap_model = estimate.gap_model if estimate else None
        if problem.formed is not None and A.shape[1] <= NARROW:
            gap_model = from_complete_rows(problem.formed, features)
        if overlap is None or gap_model is not None:
            left = most - len(variances)
            noise = max(total - variances.sum(), 0) / left if left else 0.0
            latent = Latent(vectors, variances, noise, scaling)
        else:
            latent = Latent(vectors, variances, total / n_features / 2, scaling)
            latent = latent.with_learned_noise(A, features)
        passes = running.passes - first_pass
    converged = found.converged and (estimate is None or estimate.converged)
    models, ratios = (latent, gap_model, bounds), variances / (total or 1)
    return Fit(features, *models, found.values, ratios, scores, unobserved, passes, converged)


def _clipped(A: Operator, bounds: Bounds) -> Operator:
    """Sparse data is copied, as products straight from tiles are several times faster."""
    A = bounds.clipped(A)
    if A.traits.dense:
        return A
    return Operator(engine.sparse_copy(A.source), A.row_labels, A.col_labels)


def _signed(found: Spectrum, features: Features, with_scores: bool) -> tuple[Panel, Panel | None]:
    """The vectors with scikit-learn's signs, and the scores to match if the solve gave them."""
    signs = loading_signs(found.vectors)
    # A solver leaves traces of its random start in features that have no entries.
    vectors = engine.scale_rows(found.vectors, MemoryArray(np.sign(features.moments.counts)))
    (vectors,) = engine.combine_columns([vectors], np.diag(signs))
    if found.unit_scores is None or not with_scores:
        return vectors, None
    lengths = signs * np.sqrt(np.maximum(found.values, 0) * (features.n_samples - 1))
    return vectors, engine.lazy(lambda rows: rows * lengths.astype(rows.dtype), found.unit_scores)


@engine.stage("Estimating covariances")
def _estimate(
    A: Operator, features: Features, overlap: Overlap, scales: Array, settings: Settings
) -> Estimate:
    """The covariance despite gaps. Neither the memory limit nor `n_components` has a say in it."""
    n, varying, tol = features.n_samples, features.varying, settings.tol or 0
    entries = features.moments.counts.sum()
    ample = entries > _MANY_ENTRIES and overlap.together.min() > _MANY_TOGETHER
    wide, found = varying.sum() > NARROW, None
    if wide and ample and overlap.looks_independent(n):
        found = estimate_by_rates(A, features)
    elif wide:
        # A few factors beat a full covariance matrix, but many fill gaps worse than it does.
        only_few, factor_tol = is_affordable(features), max(tol, _FACTOR_TOLERANCE)
        found = estimate_by_factors(A, features, overlap.groups, factor_tol, only_few)
    if found is None:
        found = estimate_by_em(A, features, max(tol, _EM_TOLERANCE))
    if not found.converged:
        engine.warn(
            "The estimate of the covariance was still changing when its steps ran out. Drop the "
            "features that have the fewest entries, or raise `tol`.",
            ConvergenceWarning,
        )
    if settings.standardize and settings.clip is None:
        # The rows that hold a feature may be more alike, or less, than all the rows.
        spreads = found.scaling.scales * np.sqrt(found.diagonal * (n - 1) / n)
        scales = np.where(varying, spreads, 1)
    return found.rescaled(scales)


def _chosen(problem: Decomposition, settings: Settings) -> Callable[[int], Spectrum]:
    if settings.method == "hollow":
        return problem.as_published
    if settings.diagonal == "imputed":
        return problem.with_imputed_diagonal
    return problem.ordinary if problem.estimate is None else problem.with_gaps


def _spectrum(
    solve: Callable[[int], Spectrum], wanted: float | None, most: int, total: float
) -> Spectrum:
    if wanted is None or wanted >= 1:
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


def require_components(k: Any, samples: int, features: int) -> None:
    if k > min(samples, features):
        raise InputError(
            f"n_components={k} is more than {samples:,} sample(s) with entries in {features:,} "
            f"feature(s) can support. Choose at most {min(samples, features)}."
        )


def _report_unobserved(
    A: Operator, features: Features, overlap: Overlap | None
) -> tuple[Array, Array, Array]:
    """The ids of samples and of features without entries, and of features never seen together."""
    no_pairs = np.empty((0, 2), A.col_labels.dtype)
    if features.row_counts is None:
        return np.empty(0, A.row_labels.dtype), no_pairs[:, 0], no_pairs
    samples = unobserved_ids(A.row_labels, features.row_counts)
    columns = unobserved_ids(A.col_labels, MemoryArray(features.moments.counts))
    if len(samples) or len(columns):
        engine.warn(
            f"{len(samples):,} sample(s) and {len(columns):,} feature(s) have no observed entry, "
            "and get zero scores or loadings. See `unobserved_samples_` and "
            "`unobserved_features_`.",
        )
    if overlap is None:
        return samples, columns, no_pairs
    places = overlap.unobserved_pairs(features.moments.counts > 0)
    pairs = engine.take_rows(A.col_labels, places.ravel()).reshape(-1, 2)
    if len(pairs):
        first, second = pairs[0].tolist()
        engine.warn(
            f"Some features, such as {first!r} and {second!r}, are never observed together. They "
            "get only the covariance that other features imply. See `unobserved_pairs_`.",
        )
    return samples, columns, pairs
