"""Tuning and solving the R-loss from its statistics, without touching the data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh

from streamsvd.engine import Array, InputError

from ..data.clusters import spread_of_sums
from ..data.rows import Level, show
from ..splines.bases import EffectBasis
from .ladder import THESIS_INTERVALS, Ladder, Rung

THESIS_PENALTIES = np.arange(1, 101) * 0.005
# A second interval adds only an odd function, so it leaves a hump's bias as it was.
_INTERVALS_FOR_HUMP = 3
# Finer splines widen a surface's intervals along every axis. From this many rows, its bias needs
# them all the same.
_SURFACE_DOUBLED_FROM = 50_000
_RIDGE = 1e-10
# GCV charges 2 for a coefficient. A curve's rungs differ by only one or two, so at that price one
# fit in three would climb on noise alone, and its intervals would be both wide and off centre.
_CURVE_PENALTY, _SURFACE_PENALTY = 4, 2
# Noise that is measured from clusters or weights is less sure, so a coefficient then costs more.
_GROUPED_SURCHARGE = 1
# A bend that is missed costs coverage, and a false one only some width.
_BEND_PENALTY = 2


@dataclass(frozen=True)
class SieveFit:
    """Coefficients of shape `basis.shape`, and the bread of their sandwich.

    `unidentified` scales the bread into the variance that the numerical ridge would otherwise hide.
    `Surface` describes `exposure`.
    """

    basis: EffectBasis
    coefficients: Array
    bread: Array
    unidentified: Array
    exposure: Array

    def covariance(self, filling: Array) -> Array:
        return np.asarray(self.bread @ (filling + np.diag(self.unidentified)) @ self.bread)


@dataclass(frozen=True)
class Tuning:
    """The fit that predicts best, the one for intervals, and any finer one for slopes.

    `short` means the ladder ran out.
    """

    chosen: SieveFit
    undersmoothed: SieveFit
    rho: float
    short: bool
    for_slopes: SieveFit | None = None


class Pilot(NamedTuple):
    """The lowest rung's fit, whose errors measure the noise of the rungs up to `top`. It is written
    in a `basis` that contains those.
    """

    top: Rung
    basis: EffectBasis
    coefficients: Array


@dataclass(frozen=True)
class Loss:
    """On the fine basis: `gram` is of (d, r), and `penalty` is Q, if a penalty needs it.

    A single curve, or rows with weights or clusters, also have `noise`: the covariance of the sum
    of d e, for the errors of a pilot fit. If there is a `top`, it is on that rung's span, and no
    higher rung is chosen. `is_grouped` says that it was measured from groups of rows.
    """

    ladder: Ladder
    count: int
    gram: Array
    penalty: Array | None
    noise: Array | None = None
    is_grouped: bool = False
    top: Rung | None = None

    @property
    def lacks_dose(self) -> bool:
        """Whether the nuisances leave nothing of a numeric dose.

        A sum of covariates is such a dose, although an additive fit leaves much of its square.
        """
        fine = self.ladder.fine
        return fine.dose.degree > 0 and self._leaves_nothing(fine.line)

    def require_reference(self, reference: Level, label: str) -> None:
        """A reference with its own coefficient needs rows that could have had another dose."""
        fine, values = self.ladder.fine, self.ladder.fine.dose.own_values
        if (value := fine.dose.matching(reference)) not in values:
            return
        slot = values.index(value) - len(values)
        if self._leaves_nothing(fine.at_every_x(np.eye(fine.dose.size)[slot])):
            raise InputError(
                f"The covariates determine which rows{label} have the reference, "
                f"{fine.dose.name!r} = {show(reference)}, so no effect against it can be told from "
                "theirs. Fit only the other rows, with a reference that they cover."
            )

    def _leaves_nothing(self, coefficients: Array) -> bool:
        return bool(coefficients @ self.gram[:-1, :-1] @ coefficients < 1e-10 * self.count)

    def tune(self, rho: float, undersmooth: bool) -> Tuning:
        """Choose a rung by GCV, and climb above it so that the bias falls below the noise.

        A curve doubles its intervals: a smaller step only moves the knots, and may fit worse.
        """
        rungs, bases = list(self.ladder.bases), self.ladder.bases
        best = rungs[self._best()]
        chosen = finer = bases[best]
        doubles = chosen.modifiers.size == 1 or self.count >= _SURFACE_DOUBLED_FROM
        wanted = best[0] * (2 if doubles else 1.5)
        if undersmooth and len(rungs) > 1:
            across, along = (
                bases[next((rung for rung in rungs if rung[0] >= max(wanted, least)), rungs[-1])]
                for least in self._least_intervals(best)
            )
            finer = EffectBasis(across.modifiers, along.dose)
        fits = {basis: self._fitted(basis, rho) for basis in {chosen, finer}}
        short = undersmooth and self.ladder.tuned and rungs[-1][0] < wanted
        return Tuning(fits[chosen], fits[finer], rho, short)

    def pilot(self) -> Pilot | None:
        """For the rungs up to the one that wins as if the rows were independent and alike; None if
        that is the lowest.
        """
        rungs, best = list(self.ladder.bases), self._best()
        if not best:
            return None
        fit, span = self.coarsest(), self.ladder.spans[rungs[best]]
        coefficients = span.refinement(fit.basis) @ fit.coefficients.ravel()
        return Pilot(rungs[best], span, coefficients.reshape(span.shape))

    def coarsest(self) -> SieveFit:
        return self._limit(next(iter(self.ladder.bases.values())))

    def with_noise(self, pilot: Pilot, scores: Array, sizes: Array) -> "Loss":
        """From the `pilot`'s sums of d e in groups of clusters, and the groups' weights."""
        return replace(self, noise=spread_of_sums(scores, sizes), is_grouped=True, top=pilot.top)

    def with_slopes(self, tuning: Tuning) -> Tuning:
        """With a fit on the next rung, since a derivative shows more of the basis's bias."""
        size = tuning.undersmoothed.basis.dose.size
        finer = next((b for b in self.ladder.bases.values() if b.dose.size > size), None)
        return replace(tuning, for_slopes=self._fitted(finer, tuning.rho)) if finer else tuning

    def tune_as_thesis(self, rho: float | None, undersmooth: bool) -> Tuning:
        """Sizes and penalty by GCV. Undersmoothing (scenario B) adds a function to each axis."""
        bases = self.ladder.bases
        penalties = THESIS_PENALTIES if rho is None else np.array([rho])
        rungs = [rung for rung in bases if len(bases) == 1 or max(rung) < THESIS_INTERVALS[-1]]
        scores = np.array([self._penalised_scores(bases[rung], penalties) for rung in rungs])
        row, column = np.unravel_index(scores.argmin(), scores.shape)
        best, rho = rungs[row], float(penalties[column])
        higher = (best[0] + 1, best[1] + 1) if undersmooth and len(bases) > 1 else best
        fits = {rung: self._penalised(bases[rung], rho, True) for rung in {best, higher}}
        return Tuning(fits[best], fits[higher], rho, False)

    def _best(self) -> int:
        rungs, bases = list(self.ladder.bases), self.ladder.bases
        if len(rungs) == 1:
            return 0
        top = self.top or rungs[-1]
        price = _CURVE_PENALTY if self.ladder.fine.modifiers.size == 1 else _SURFACE_PENALTY
        price += _GROUPED_SURCHARGE * self.is_grouped
        scores = [self._score(bases[rung], price) if rung <= top else np.inf for rung in rungs]
        # The top rung is kept for undersmoothing, unless it wins by more than uneven noise could.
        scores[-1] *= 1 + (10 + bases[rungs[-1]].size) / self.count
        return int(np.argmin(scores))

    def _least_intervals(self, best: Rung) -> tuple[int, int]:
        """Of the modifiers and of the dose. Where a straight line will do, there is no hump."""
        if best[0] > 1:
            return _INTERVALS_FOR_HUMP, best[0] + 2
        basis = self.ladder.bases[best]
        bent = self._score(basis, _BEND_PENALTY)
        across, along = (
            _INTERVALS_FOR_HUMP if self._score(straight, _BEND_PENALTY) > bent else 2
            for straight in (
                replace(basis, modifiers=basis.modifiers.straightened()),
                replace(basis, dose=basis.dose.straightened()),
            )
        )
        # Clusters and weights can drown a shape, so a line must also do for the rows as they are.
        is_doubtful = self.is_grouped and basis.modifiers.size == 1 and along < _INTERVALS_FOR_HUMP
        if is_doubtful and replace(self, noise=None)._best():
            along = _INTERVALS_FOR_HUMP + 1
        return across, along

    def _fitted(self, basis: EffectBasis, rho: float) -> SieveFit:
        return self._penalised(basis, rho, False) if rho else self._limit(basis)

    def _on(self, basis: EffectBasis) -> tuple[Array, Array]:
        lift = self.ladder.fine.refinement(basis).T
        partly = lift @ self.gram[:-1]
        return lift @ partly[:, :-1].T, partly[:, -1]

    def _gcv(self, explained: Array, df: Array | int) -> Array:
        return np.asarray((self.gram[-1, -1] - explained) / (1 - df / self.count) ** 2)

    def _score(self, basis: EffectBasis, price: float) -> float:
        """GCV; or where the `noise` is known, the loss with this `price` on each coefficient."""
        gram, cross = self._on(basis)
        factor = cho_factor(gram + np.diag(_ridge(gram)))
        explained = cho_solve(factor, cross) @ cross
        if self.noise is None:
            return float(self._gcv(explained, len(gram)))
        span = self.ladder.spans[self.top] if self.top else self.ladder.fine
        lift = span.refinement(basis).T
        by_chance = np.trace(cho_solve(factor, lift @ (lift @ self.noise).T))
        return float(self.gram[-1, -1] - explained + price * by_chance)

    def _limit(self, basis: EffectBasis) -> SieveFit:
        gram, cross = self._on(basis)
        ridge = _ridge(gram)
        factor = cho_factor(gram + np.diag(ridge), overwrite_a=True)
        solved = cho_solve(factor, cross)
        noise = max(self.gram[-1, -1] - solved @ cross, 0) / self.count
        bread = cho_solve(factor, np.eye(len(gram), order="F"), overwrite_b=True)
        exposure = noise * self.count * bread
        return SieveFit(basis, solved.reshape(basis.shape), bread, noise * ridge, exposure)

    def _whole(self, basis: EffectBasis) -> tuple[Array, Array, Array, Array]:
        """R, c and Q with psi's first function restored, and the matrix that restores it."""
        assert self.penalty is not None
        gram, cross = self._on(basis)
        across, along = basis.shape
        restore = np.kron(np.eye(across), np.vstack([-np.ones(along), np.eye(along)]))
        lift = self.ladder.fine.refinement(basis, first=0).T
        penalty = lift @ (lift @ self.penalty).T
        penalty += np.diag(_ridge(penalty))
        return restore @ gram @ restore.T, restore @ cross, penalty, restore

    def _penalised_scores(self, basis: EffectBasis, penalties: Array) -> Array:
        gram, cross, penalty, _ = self._whole(basis)
        values, vectors = eigh(gram, penalty)
        values = np.maximum(values, 0)
        shifted = values + penalties[:, None]
        explained = (2 / shifted - values / shifted**2) @ (vectors.T @ cross) ** 2
        return self._gcv(explained, (values / shifted).sum(axis=1))

    def _penalised(self, basis: EffectBasis, rho: float, as_published: bool) -> SieveFit:
        gram, cross, penalty, restore = self._whole(basis)
        values, vectors = eigh(gram + rho * penalty)
        values = np.maximum(values, 1e-15 * values[-1])
        vectors, cross = restore.T @ vectors, vectors.T @ cross
        # The penalty only shrinks, by 1 + rho. The thesis leaves that in, and its Algorithm 6
        # inverts on the largest K - k_x eigenvalues alone.
        inverses = (1 if as_published else 1 + rho) / values
        solved = vectors @ (inverses * cross)
        if as_published:
            inverses[: basis.shape[0]] = 0
        bread = (vectors * inverses) @ vectors.T
        gram, cross = self._on(basis)
        loss = max(self.gram[-1, -1] - solved @ (2 * cross - gram @ solved), 0)
        exposure = loss * bread @ gram @ bread
        return SieveFit(basis, solved.reshape(basis.shape), bread, np.zeros(basis.size), exposure)


def _ridge(gram: Array) -> Array:
    """Relative to each function's own scale, which a long tail makes very uneven."""
    diagonal = np.diag(gram)
    return np.asarray(_RIDGE * np.maximum(diagonal, 1e-10 * diagonal.max()) + 1e-300)
