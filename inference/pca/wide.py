"""The covariance of many features with gaps, from a factor model that is fitted by variational EM.

A standardised entry is ``z_i' w_j + b_j`` plus noise of a variance for each feature. The rows' and
the features' regressions alternate, and each side's prior is learned, which silences the factors
that the data does not need. The estimate is the covariance that this model expects of the rows.
"""

import warnings
from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Operator, Output, Panel

from ..lowrank.moments import outer_rows, unpack
from ..lowrank.regressions import TermLayout, solve
from .estimates import Estimate
from .features import Features, Scaling
from .scores import Latent

# Doubled until the weakest factor is noise, since a sweep costs the square of the rank.
_RANKS = (12, 24, 48, 96)
# Multiplications in a sweep, beyond which the rank stops growing once it is at least 24.
_AFFORDABLE = 2e10
# Sweeps after which a rank is judged, and after which the chosen one is given up on.
_EARLY_SWEEPS, _MOST_SWEEPS = 6, 200
# Each feature's noise is drawn towards the others' as if by this many entries.
_POOLED_ENTRIES = 4
# Keeps the weight of a feature finite when the factors fit it exactly.
_LEAST_NOISE = 1e-8
# A prior precision that holds a coefficient at zero.
_PINNED = 1e12


class _Regressions(NamedTuple):
    """The rows' or the features' coefficients, with an offset last, and their packed covariances.

    `centre`, `spread` and `doubt` are the mean and covariance of the `means`, and the mean of the
    covariances, over those that have entries.
    """

    means: Panel
    covariances: Panel
    noise: Panel
    centre: Array
    spread: Array
    doubt: Array
    pooled_noise: float


def estimate_by_factors(
    A: Operator, features: Features, groups: Array, tol: float, only_few: bool
) -> Estimate | None:
    """Two passes for each sweep. The result does not depend on a seed or on the memory limit.

    With `only_few`, it is None if the fewest factors that are tried do not suffice.
    """
    scaling, varying = features.scaling(standardize=True), features.varying
    (n, d), entries = (features.n_samples, int(varying.sum())), features.moments.counts.sum()
    most = max(min(n - 1, d // 2), 1)
    for rank in _RANKS:
        fit = _Alternation(A, features, groups, min(rank, most))
        for _ in range(_EARLY_SWEEPS):
            fit.sweep()
        dear = (entries + 4 * (n + d) * rank) * (2 * rank) ** 2 > _AFFORDABLE and rank > _RANKS[0]
        # Marchenko and Pastur's edge. A factor of mere noise is soon shrunk to far below it.
        edge = fit.pooled_noise * (np.sqrt(n) + np.sqrt(d)) ** 2 / entries
        if rank >= most or dear or fit.explained.min() < edge / 3:
            break
        if only_few:
            return None
    converged = any(fit.sweep() <= tol for _ in range(_MOST_SWEEPS))
    return _expected_covariance(A, features, fit.latent(scaling))._replace(converged=converged)


class _Alternation:
    """Each factor belongs to one of the `groups`, so that none is correlated with another."""

    def __init__(self, A: Operator, features: Features, groups: Array, rank: int) -> None:
        scaling, self.rank = features.scaling(standardize=True), rank
        self.Y, self.varying = scaling.observed(A), MemoryArray(features.varying)
        self.layout, self.groups = TermLayout(rank + 1, np.float64), MemoryArray(groups)
        self.layout.require_room("PCA with gaps")
        # Dividing by the root of each count keeps well-observed features from taking every factor.
        counts = features.moments.counts
        roots = np.sqrt(counts.clip(1))
        with warnings.catch_warnings(action="ignore"):
            start = engine.svd(scaling.filled(A) / roots, rank, tol=0.01, max_passes=40, rng=0)
        peaks = engine.reduce_rows("owners", _peaks, start.right, self.groups, combine=_higher)
        # Gaps weaken every factor by this much, and one that starts too weak is silenced for good.
        rate = counts[counts > 0].mean() / features.n_samples
        self.owners, strengths = peaks[1], start.s.astype(np.float64) / np.sqrt(rate)
        self.allowed = np.eye(rank + 1, dtype=bool)
        self.allowed[:rank, :rank] = self.owners == self.owners[:, None]
        means = engine.lazy(lambda rows: np.pad(rows * strengths, [(0, 0), (0, 1)]), start.right)
        size = int(features.varying.sum()) or 1
        self.prior = np.diag(np.append(strengths**2 / size + _LEAST_NOISE, 1))
        self.noise: Panel = MemoryArray(np.full(A.shape[1], 0.5))
        self.terms = self._feature_terms(means, None)
        self.row_centre, self.row_prior = np.zeros(rank), np.eye(rank)
        self.pooled_noise, self.explained = 0.5, np.zeros(rank)

    def sweep(self) -> float:
        """Fit the rows and then the features. Returns the relative change in what is explained."""
        layout, rank = self.layout, self.rank
        precision = np.diag(np.full(rank + 1, _PINNED))  # rows have no offset of their own
        precision[:rank, :rank] = np.linalg.inv(self.row_prior)
        ones = engine.lazy(np.ones_like, engine.cast(engine.Positions(self.Y.shape[0]), float))
        rows = _regress(self.Y, layout, self.terms, ones, precision, np.append(self.row_centre, 0))
        self.row_centre = rows.centre[:rank]
        self.row_prior = ((rows.spread + rows.doubt) * self.allowed)[:rank, :rank]

        def row_terms(means: Array, covariances: Array) -> Array:
            return layout.terms(means, covariances, np.ones(len(means)), offsets=True)

        terms = engine.lazy(row_terms, rows.means, rows.covariances, out=layout.output)
        self.features = found = _regress(
            self.Y.T, layout, terms, self.noise, np.linalg.inv(self.prior), 0.0, self.pooled_noise
        )
        fitted = (found.spread + np.outer(found.centre, found.centre)) * self.allowed
        self.prior = fitted + found.doubt * self.allowed
        self.prior[rank], self.prior[:, rank] = np.eye(rank + 1)[[rank, rank]]
        self.noise = found.noise
        self.terms = self._feature_terms(found.means, found.covariances)

        root = np.linalg.cholesky(self.row_prior)
        explained = np.linalg.eigvalsh(root.T @ fitted[:rank, :rank] @ root)
        change = np.abs(explained - self.explained).sum()
        change += abs(found.pooled_noise - self.pooled_noise)
        self.explained, self.pooled_noise = explained, found.pooled_noise
        return float(change / (explained.sum() + found.pooled_noise))

    def latent(self, scaling: Scaling) -> Latent:
        """The model in units in which the factors and the noise all have unit variance."""
        rank, centre, prior, found = self.rank, self.row_centre, self.row_prior, self.features
        root, owners = np.linalg.cholesky(prior), self.owners

        def loadings(means: Array, groups: Array, varying: Array) -> Array:
            return np.asarray(_owned(means, groups, varying, owners)[:, :rank] @ root)

        def shifts_and_noise(
            means: Array, groups: Array, varying: Array, covariances: Array, noise: Array
        ) -> Array:
            # What is not known of a feature's loadings adds to its noise.
            own = groups[:, None] == owners
            doubt = unpack(covariances)[:, :rank, :rank] * own[:, None] * own[:, :, None]
            shifts = _owned(means, groups, varying, owners) @ np.append(centre, 1)
            return np.column_stack([shifts, noise + np.einsum("jab,ab->j", doubt, prior)])

        inputs = found.means, self.groups, self.varying
        parts = engine.lazy(shifts_and_noise, *inputs, found.covariances, found.noise)
        shifts, noise = engine.load(engine.materialise("noise", parts)).T
        means, scales, spreads = scaling
        units = Scaling(means + shifts * scales, scales * np.sqrt(noise), spreads)
        vectors = engine.scale_rows(engine.lazy(loadings, *inputs), MemoryArray(noise**-0.5))
        return Latent(engine.materialise("loadings", vectors), np.ones(rank), 1.0, units)

    def _feature_terms(self, means: Panel, covariances: Panel | None) -> Panel:
        layout, owners = self.layout, self.owners
        first, second = np.tril_indices(layout.size)

        def terms(rows: Array, groups: Array, varying: Array, noise: Array, *doubt: Array) -> Array:
            own = _owned(np.ones(rows.shape), groups, varying, owners)
            packed = doubt[0] * own.take(first, 1) * own.take(second, 1) if doubt else None
            return layout.terms(rows * own, packed, varying / noise, offsets=True)

        inputs = [means, self.groups, self.varying, self.noise, *filter(None, [covariances])]
        return engine.lazy(terms, *inputs, out=layout.output)


def _regress(
    Y: Operator,
    layout: TermLayout,
    terms: Panel,
    noise: Panel,
    precision: Array,
    centre: Array | float,
    pooled_noise: float = 1.0,
) -> _Regressions:
    """Every row's regression on its entries, in one pass."""

    def finish(sums: Array, data: dict[str, Array], *outputs: Array) -> object:
        means, covariances, new_noise = outputs
        counts, misfits = layout.counts(sums), np.empty(len(sums))
        for part in layout.slices(len(sums)):
            found = solve(layout.equations(sums[part]), data["noise"][part], precision, centre)
            means[part], covariances[part], misfits[part] = found
        pooled = (misfits + _POOLED_ENTRIES * pooled_noise) / (counts + _POOLED_ENTRIES)
        new_noise[:] = np.maximum(pooled, _LEAST_NOISE)
        # Rows without entries, and constant features, would only slow the learning of the priors.
        live = (layout.equations(sums).squares > 1e-6) * 1.0
        moments = live @ means, means.T * live @ means, live @ covariances
        return live.sum(), *moments, live @ misfits, live @ counts

    outputs = [Output(width, np.float64) for width in (layout.size, layout.packed, None)]
    fold = layout.fold("factors", terms)._replace(rows={"noise": noise})
    panels, totals = Y.fold(fold._replace(finish=finish, outputs=outputs))
    count, sums, squares, doubt, misfit, entries = totals
    mean = sums / count
    spread, doubt = squares / count - np.outer(mean, mean), unpack(doubt[None])[0] / count
    return _Regressions(panels[0], panels[1], panels[2], mean, spread, doubt, misfit / entries)


def _owned(means: Array, groups: Array, varying: Array, owners: Array) -> Array:
    """Coefficients, with zeros for the factors of other groups and for constant features."""
    own = np.column_stack([groups[:, None] == owners, np.ones(len(groups), bool)])
    return np.asarray(means * (own & varying[:, None]))


def _peaks(vectors: Array, groups: Array) -> tuple[Array, Array]:
    return np.abs(vectors).max(axis=0), groups[np.abs(vectors).argmax(axis=0)]


def _higher(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    return np.maximum(first[0], second[0]), np.where(second[0] > first[0], second[1], first[1])


def _expected_covariance(A: Operator, features: Features, latent: Latent) -> Estimate:
    """The covariance of the imputed rows, plus that of the gaps about their imputed values.

    The second is ``sum_i M_i (W C_i W' + I) M_i``, where `M` marks a row's gaps and `C` is the
    covariance of its factors. Its diagonal is exact. The rest is its projection ``F C^-1 F'``,
    with ``F_j = sum_i M_ij C_i w_j`` and ``C = sum_i C_i``, which errs by less than the noise.
    """
    W, n, rank = latent.vectors, features.n_samples, len(latent.variances)
    layout, Y = TermLayout(rank, np.float64), latent.scaling.observed(A)
    z, doubt = latent.posteriors(A)

    def over_gaps(packed: Panel) -> tuple[Panel, Array]:
        """Each feature's loadings times the sum of the matrices of the rows that lack it."""

        def terms(matrices: Array) -> Array:
            zeros = np.zeros((len(matrices), rank))
            return layout.terms(zeros, matrices, np.ones(len(matrices)), offsets=False)

        def finish(sums: Array, data: dict[str, Array], out: Array) -> None:
            for part in layout.slices(len(sums)):
                lacking = unpack(total - sums[part, : layout.packed])
                out[part] = np.einsum("jab,jb->ja", lacking, data["W"][part])

        total = engine.reduce_rows("factors", lambda rows: rows.sum(axis=0), packed)
        fold = layout.fold("factors", engine.lazy(terms, packed, out=layout.output))
        fold = fold._replace(rows={"W": W}, finish=finish, outputs=[Output(rank, np.float64)])
        return Y.T.fold(fold).panels[0], unpack(total[None])[0]

    def row_products(first: Panel, second: Panel) -> Array:
        dots = engine.lazy(lambda a, b: np.einsum("ij,ij->i", a, b), first, second)
        return engine.load(engine.materialise("variances", dots))

    assert features.row_counts is not None
    F, C = over_gaps(engine.scale_rows(doubt, engine.lazy(np.sign, features.row_counts)))
    (root,) = engine.combine_columns([F], np.linalg.inv(np.linalg.cholesky(C)).T)
    imputed, _ = over_gaps(engine.lazy(outer_rows, z, out=Output(layout.packed, np.float64)))
    counts, means, squares = features.moments
    seen = (squares + counts * (means - latent.scaling.means) ** 2) / latent.scaling.scales**2
    unsure = row_products(F, W) + (n - counts) * features.varying
    Q = latent.completed(A, z).gram_operator().add_low_rank(root, root)
    Q = Q.add_diagonal(unsure - row_products(root, root)) / (n - 1)
    diagonal = (seen + row_products(imputed, W) + unsure) / (n - 1)
    return Estimate(Q, diagonal, latent.scaling, latent)
